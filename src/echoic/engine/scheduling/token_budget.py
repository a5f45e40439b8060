"""The token budget of a step."""

from collections.abc import Collection
from math import inf
from time import monotonic

from echoic.engine.scheduling.sequence import Sequence

# While others decode, a step is a pause in their streams. Otherwise it only delays newcomers.
# A newcomer waits for the rest of one step and for its own, which should stay within a second.
_SHARED_SECONDS, _LONE_SECONDS = 0.4, 2.0
_QUIET_SECONDS = 2.0  # A client whose reply has just ended may well ask again.
_FEWEST_SHARED, _FEWEST_LONE = 8, 64
_EFFICIENT_TOKENS = 512  # A larger step is no faster, so no newcomer should wait longer for one.


class TokenBudget:
    """The user's `max_num_tokens`, or else as many tokens as take about half a second."""

    def __init__(self, max_num_tokens: int | None, tokens_per_second: float, most: int) -> None:
        self._fixed = max_num_tokens
        self._most = most
        self._rate = tokens_per_second
        self._last_decoding = -inf
        self.shares_cores = False
        """With another engine, whose streams a step would pause too."""

    def budget(self, running: Collection[Sequence]) -> int:
        if self._fixed is not None:
            return self._fixed
        tokens, fewest = self._rate * _SHARED_SECONDS, _FEWEST_LONE
        if self.shares_cores or any(s.computed >= s.prompt_length for s in running):
            self._last_decoding, fewest = monotonic(), _FEWEST_SHARED
        elif monotonic() - self._last_decoding > _QUIET_SECONDS:
            tokens = max(tokens, min(self._rate * _LONE_SECONDS, _EFFICIENT_TOKENS))
        tokens = max(tokens, len(running) + fewest)
        return min(int(tokens), len(running) + self._most)

    def record(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        # A step of a few tokens waits for memory, and says little about a larger one.
        if prompt_tokens >= _FEWEST_SHARED and seconds > 0:
            rate = tokens / seconds
            if rate > self._rate or seconds > _SHARED_SECONDS:
                self._rate = rate
