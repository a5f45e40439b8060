"""The token budget of a step."""

from echoic.engine.scheduling.sequence import Sequence

# While others decode, a step is a pause in their streams. Otherwise it only delays newcomers.
_SHARED_SECONDS, _LONE_SECONDS = 0.5, 2.0
_FEWEST_SHARED, _FEWEST_LONE = 8, 64
_EFFICIENT_TOKENS = 512  # A larger step is no faster, so no newcomer should wait longer for one.


class TokenBudget:
    """The user's `max_num_tokens`, or else as many tokens as take about half a second."""

    def __init__(self, max_num_tokens: int | None, tokens_per_second: float, most: int) -> None:
        self._fixed = max_num_tokens
        self._most = most
        self._rate = tokens_per_second
        self.shares_cores = False
        """With another engine, whose streams a step would pause too."""

    def budget(self, running: list[Sequence]) -> int:
        if self._fixed is not None:
            return self._fixed
        if self.shares_cores or any(s.computed >= s.prompt_length for s in running):
            tokens = max(self._rate * _SHARED_SECONDS, len(running) + _FEWEST_SHARED)
        else:
            efficient = min(self._rate * _LONE_SECONDS, _EFFICIENT_TOKENS)
            tokens = max(self._rate * _SHARED_SECONDS, efficient, len(running) + _FEWEST_LONE)
        return min(int(tokens), len(running) + self._most)

    def record(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        # A step of a few tokens waits for memory, and says little about a larger one.
        if prompt_tokens >= _FEWEST_SHARED and seconds > 0:
            rate = tokens / seconds
            if rate > self._rate or seconds > _SHARED_SECONDS:
                self._rate = rate
