"""All that is random or depends on the clock in a reply."""

import hashlib
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from echoic.outputs import RequestOutput
from echoic.serve.response_store import StoredResponse

Tokens = dict[tuple[int, int], list[int]]
"""By the number of the prompt and the index of the choice."""


@dataclass
class ReplayState:
    """One go at a request. Another with the same `secret` and `created` sends the same events."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    created: int = field(default_factory=lambda: int(time.time()))
    known: Tokens = field(default_factory=dict)
    """What earlier ones generated, which this one checks in bulk."""
    outputs: list[RequestOutput] = field(default_factory=list)
    stored: list[StoredResponse] = field(default_factory=list)
    """For the store of the ingress."""

    @property
    def seed(self) -> int:
        """For a request that gives none."""
        return int.from_bytes(self.secret[:6])

    def id_of(self, *place: int) -> str:
        """The reply's own, or that of a block of one of its choices."""
        return hashlib.sha256(self.secret + repr(place).encode()).hexdigest()[:24]


REPLAY_STATE: ContextVar[ReplayState | None] = ContextVar("attempt", default=None)
"""Set by a cluster's replica. Otherwise each request makes its own."""
