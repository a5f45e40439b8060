"""Words' times, from where some heads of cross-attention look as each token is said."""

import unicodedata
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from echoic.graph.weights import Floats

_UNSPACED_LANGUAGES = ("zh", "ja", "th", "lo", "my", "yue", "km", "bo")
_MEDIAN_WIDTH = 7
_LONGEST_CHARACTER = 4  # In tokens of one byte each.

Decode = Callable[[list[int]], str]


def token_starts(probabilities: Floats) -> list[int]:
    """From `[token, head, position]`: each token's first position on the best rising path."""
    total = np.zeros(probabilities[:, 0].shape)
    for head in probabilities.transpose(1, 0, 2):
        scores = (head - head.mean(axis=0)) / np.maximum(head.std(axis=0), np.float32(1e-20))
        padded = np.pad(scores, ((0, 0), (_MEDIAN_WIDTH // 2,) * 2), "edge")
        total += np.sort(sliding_window_view(padded, _MEDIAN_WIDTH, 1))[..., _MEDIAN_WIDTH // 2]
    return _best_path(total)


def _best_path(gains: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping, a row at a time: a path enters a row, and then runs along it."""
    sums = np.cumsum(gains, axis=1)
    best, entries, diagonals = sums[0], [], []
    for row_sums, row_gains in zip(sums[1:], gains[1:], strict=True):
        shifted = np.concatenate([[-np.inf], best[:-1]])
        diagonals.append(shifted >= best)
        entries.append(np.maximum(shifted, best) - (row_sums - row_gains))
        best = np.maximum.accumulate(entries[-1]) + row_sums
    starts, last = [], gains.shape[1] - 1
    for entry, diagonal in zip(reversed(entries), reversed(diagonals), strict=True):
        starts.append(int(entry[: last + 1].argmax()))
        last = starts[-1] - int(diagonal[starts[-1]])
    return [0, *reversed(starts)]


def split_words(tokens: list[int], decode: Decode, language: str) -> list[tuple[range, range]]:
    """For each word, its tokens, and those among them that are spoken and not punctuation."""
    words: list[tuple[range, range]] = []
    for own, text in _whole_characters(tokens, decode):
        spoken = not all(unicodedata.category(c)[0] in "PZ" for c in text)
        unspaced = spoken and language in _UNSPACED_LANGUAGES
        # A word that is only an opening mark so far takes what follows.
        if not words or ((text[:1].isspace() or unspaced) and words[-1][1]):
            words.append((own, range(0)))
        whole, said = words[-1]
        if spoken:
            said = range(said.start if said else own.start, own.stop)
        words[-1] = range(whole.start, own.stop), said
    if len(words) > 1 and not words[-1][1]:
        words[-2:] = [(range(words[-2][0].start, len(tokens)), words[-2][1])]
    return [(whole, said or whole) for whole, said in words]


def _whole_characters(tokens: list[int], decode: Decode) -> Iterator[tuple[range, str]]:
    start = 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[start:end])
        if (
            not text.endswith("\ufffd")
            or end == len(tokens)
            or end - start > 4 * _LONGEST_CHARACTER
        ):
            yield range(start, end), text
            start = end
