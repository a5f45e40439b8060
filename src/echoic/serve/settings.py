"""What an operator can set, and the fixed limits on requests."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_JSON_DEPTH = 64
MAX_CHOICES = 128
MAX_SEQUENCES = 1024
"""In one request: its prompts times its choices."""
MAX_TEXTS = 2048
"""To embed or to rerank, in one request."""
MAX_STOP_STRINGS = 64
MAX_BUFFERED_BODIES = 8
"""The bodies of all open requests may add up to so many of the largest."""
MAX_MEDIA_BYTES = 20 << 20
MAX_REDIRECTS = 5
MEDIA_SECONDS = 10.0
STALL_SECONDS = 60.0
"""For which a client may neither send its body nor take the reply."""
HEARTBEAT_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str
    port: int
    api_key: str | None
    allowed_origins: Sequence[str]
    allowed_media_domains: Sequence[str]
    max_body_size: int
    max_images: int
    max_audio_seconds: float
    max_queue_size: int
    response_store_size: int
    drain_timeout: float
    log_requests: bool
