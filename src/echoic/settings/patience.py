"""Lets the work for a request end with the client that asked for it.

A thread cannot be stopped from outside, so long loops call `check_wanted`.
"""

from contextvars import ContextVar
from dataclasses import dataclass


class Abandoned(BaseException):
    """No `Exception`, so that nothing takes it for a fault of the input, and remembers that."""


@dataclass
class Patience:
    grammar_seconds: int
    """The processor time in which a grammar must compile."""
    is_over: bool = False


PATIENCE: ContextVar[Patience | None] = ContextVar("patience", default=None)
"""The server sets it for each request. A program's own calls have none, and take their time."""


def check_wanted() -> None:
    if (patience := PATIENCE.get()) and patience.is_over:
        raise Abandoned
