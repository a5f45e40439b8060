"""The errors that echoic raises."""

from collections.abc import Sequence
from typing import Any


class EchoicError(Exception):
    """The base of every error that echoic raises."""


class ConfigError(EchoicError, ValueError):
    """A setting is out of range, impossible or unsupported."""


class ArgumentError(ConfigError, TypeError):
    """An argument has an unknown name or the wrong type."""


class CheckpointError(ConfigError):
    """A model cannot be found, is damaged or is of an unsupported kind."""


class RequestError(EchoicError, ValueError):
    """One request is invalid or has failed. The engine and all other requests go on."""

    outputs: Sequence[Any] = ()
    """When raised for a list of requests that had begun: the `RequestOutput` of each."""


class PromptTooLongError(RequestError):
    """A prompt exceeds the context or the KV pool."""

    length: int | None = None
    limit: int | None = None
    """Both in tokens, where they are known."""

    @classmethod
    def past(cls, limit: int, length: int | None, cause: str) -> "PromptTooLongError":
        """With the sentence by which clients know this error, and start their fallbacks."""
        error = cls(f"{cause}. This model's maximum context length is {limit} tokens")
        error.length, error.limit = length, limit
        return error


class EngineError(EchoicError, RuntimeError):
    """The engine has been shut down or has failed."""


class ResultTimeoutError(EchoicError, TimeoutError):
    """A result was not ready in time. The request goes on."""
