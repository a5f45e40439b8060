"""What an operator can set, and the fixed limits on requests."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 2_100_000
MAX_JSON_PARTS = 250_000
"""Objects, lists and keys, which take far more memory than a number does."""
MAX_MESSAGES = 16_384
MAX_CHOICES = 128
MAX_SEQUENCES = 1024
"""In one request: its prompts times its choices."""
MAX_PROMPT_TOKENS = 1 << 22
"""In one request, counted once for each choice."""
MAX_TEXTS = 2048
"""To embed or to rerank, in one request."""
MAX_STOP_STRINGS = 64
MAX_BUFFERED_BODIES = 8
"""The bodies of all open requests may add up to so many of the largest."""
MAX_MEDIA_BYTES = 20 << 20
MAX_REDIRECTS = 5
MEDIA_SECONDS = 10.0
STALL_SECONDS = 60.0
"""For which a client may neither send its request nor take the reply."""
HEARTBEAT_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    allowed_media_domains: Sequence[str] = ()
    max_body_size: int = 64 << 20
    max_images: int = 16
    max_audio_seconds: float = 7200
    max_queue_size: int = 512
    max_request_logprobs: int = 500_000
    max_grammar_seconds: int = 5
    response_store_size: int = 256 << 20
    drain_timeout: float = 120
    log_requests: bool = False
