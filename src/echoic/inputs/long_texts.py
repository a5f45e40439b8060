"""Tokenizes texts in memory that follows the context, however long they are.

The tokenizer takes about 100 bytes for each byte that it is given at once.
"""

from echoic.errors import PromptTooLongError
from echoic.inputs.tokenizer import PIECE_CHARACTERS, Tokenizer, check_unicode
from echoic.settings.patience import check_wanted

_BYTES_PER_TOKEN = 6  # A text with more is rare, so it may be tokenized twice.
_NEAR_A_CUT = 256  # So many tokens beside a cut may differ from those of the whole text.
_LONGEST_TAIL = 1 << 20


def encode_within(
    tokenizer: Tokenizer, text: str, limit: int, special: bool, name: str = "the prompt"
) -> list[int]:
    """Refuses a text that is far past `limit`. One that is just past it gets its tokens."""
    hopeless = len(text) > 8 * limit and len(text) > tokenizer.longest_token * limit
    if hopeless or _counts_past(tokenizer, text, limit):
        cause = f"{name} has {len(text)} characters, far more than fit in {limit} tokens"
        raise PromptTooLongError.past(limit, None, cause)
    return tokenizer.encode(text, special)


def encode_end(tokenizer: Tokenizer, text: str, count: int, special: bool) -> list[int]:
    """The last `count` tokens of the whole text, from no more of it than decides them."""
    check_unicode(text)
    size = max(PIECE_CHARACTERS, _BYTES_PER_TOKEN * count)
    while size < len(text):
        if size > max(_LONGEST_TAIL, 2 * tokenizer.longest_token * (count + _NEAR_A_CUT)):
            raise PromptTooLongError(
                f"the prompt's last tokens depend on more than the limit of {size // 2:,} "
                "characters before its end, so it cannot be truncated"
            )
        # In a run such as digits, tokens depend on where it starts. Then two cuts disagree.
        tokens, others = (tokenizer.encode(text[cut:], special) for cut in (-size, -size - 1))
        if len(tokens) > count + _NEAR_A_CUT and tokens[-count:] == others[-count:]:
            return tokens[-count:]
        size *= 2
        check_wanted()
    return tokenizer.encode(text, special)[-count:]


def _counts_past(tokenizer: Tokenizer, text: str, limit: int) -> bool:
    check_unicode(text)
    if len(text.encode()) <= max(PIECE_CHARACTERS, _BYTES_PER_TOKEN * limit):
        return False
    count = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        check_wanted()
        count += len(tokenizer.encode(text[start : start + PIECE_CHARACTERS], False)) - _NEAR_A_CUT
        if count > limit:
            return True
    return False
