"""What the ingress and a replica say to each other."""

from dataclasses import dataclass, field
from typing import Any

from starlette.types import Message

from echoic.serve.replay import ReplayState, Tokens
from echoic.serve.response_store import StoredResponse


@dataclass(frozen=True)
class Call:
    scope: dict[str, Any]
    body: bytes
    replay: ReplayState = field(default_factory=ReplayState)
    fingerprints: list[str] | None = None
    """Of the models that earlier attempts ran on."""


@dataclass(frozen=True)
class Greeting:
    """A replica's first message. It says no more if its fingerprints are not those asked for."""

    fingerprints: list[str]
    pool_tokens: int


@dataclass(frozen=True)
class Part:
    messages: list[Message]
    tokens: Tokens
    """Those that a stream has generated since the last part."""
    stored: list[StoredResponse] = field(default_factory=list)
