"""Bounds what the sequences of one request hold, before any of them is made."""

from dataclasses import replace

from echoic.engine.client import RequestSpec
from echoic.errors import RequestError
from echoic.serve.settings import MAX_PROMPT_TOKENS

_USUAL_OUTPUT = 1024


class Quota:
    """Each prompt passes it in turn."""

    def __init__(self, prompts: int, choices: int, most_logprobs: int) -> None:
        self._prompts, self._choices, self._most_logprobs = prompts, choices, most_logprobs
        self._tokens = self._logprobs = 0

    def __call__(self, spec: RequestSpec) -> RequestSpec:
        """An output without `max_tokens` is cut to its share of the logprobs, if that is ample."""
        params, choices = spec.params, self._choices
        self._tokens += len(spec.prompt) * (params.best_of or params.n)
        if self._tokens > MAX_PROMPT_TOKENS:
            raise RequestError(
                f"the prompts' tokens times their choices are past the limit of "
                f"{MAX_PROMPT_TOKENS:,} in a request"
            )
        scored = 0
        if params.prompt_logprobs is not None:
            scored = (len(spec.prompt) - spec.first_scored) * choices * (params.prompt_logprobs + 1)
        each = 0 if params.logprobs is None else choices * (params.logprobs + 1)
        if each and params.max_tokens is None:
            share = (self._most_logprobs // self._prompts - scored) // each
            least = max(_USUAL_OUTPUT, params.min_tokens or 0)
            spec = replace(spec, max_tokens=min(spec.max_tokens, max(share, least)))
        self._logprobs += scored + each * spec.max_tokens
        if self._logprobs > self._most_logprobs:
            raise RequestError(
                f"sequences times tokens times logprobs come to at least {self._logprobs:,}, past "
                f"the limit of {self._most_logprobs:,} in a request; lower max_tokens, n or the "
                "logprobs, or raise --max-request-logprobs"
            )
        return spec
