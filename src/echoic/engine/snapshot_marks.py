"""Where the next request is likely to part from a prompt, so that a state is worth keeping there.

Marks are hints: a wrong one costs only time. They come from the tokens alone, so every way to send
a conversation gets them.
"""

from collections.abc import Collection, Sequence

from echoic.inputs.media import MediaPrompt

_ROLE_TOKENS = 12  # At most about so many lie between one message's end and the next one's text.
_REWRITTEN_TOKENS = 16


def snapshot_marks(
    prompt: Sequence[int], end_ids: Collection[int], media: MediaPrompt | None
) -> frozenset[int]:
    """After the system text, before the last message, around pictures, and near the end."""
    turns = [place for place, token in enumerate(prompt, 1) if token in end_ids]
    marks = {turn + ahead for turn in turns[:1] + turns[-2:] for ahead in (0, _ROLE_TOKENS)}
    marks |= {media.tiles[0].start, media.tiles[-1].end} if media else set()
    last = len(prompt) - 1
    return frozenset(mark for mark in (*marks, last, last - _REWRITTEN_TOKENS) if mark <= last)
