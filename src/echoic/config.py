"""Settings of the KV cache and the scheduler."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from echoic.errors import ArgumentError, ConfigError
from echoic.settings.validation import (
    Settings,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    check_type,
)

BLOCK_SIZES = (16, 32, 64, 128)
MAX_DRAFT_LENGTH = 64
MAX_POSITIONS = 2**30 - 1
MEMORY_FRACTION_NAMES = ("free_gpu_memory_fraction", "free_memory_fraction")


class CapacitySchedulerPolicy(StrEnum):
    """When to admit a request: if it can finish, if it can start, or between batches."""

    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"
    MAX_UTILIZATION = "MAX_UTILIZATION"
    STATIC_BATCH = "STATIC_BATCH"


class ContextChunkingPolicy(StrEnum):
    """How prompts share a step's tokens.

    Half for the oldest and the rest for the shortest; all for the oldest first; or evenly.
    """

    SHORTEST_FIRST = "SHORTEST_FIRST"
    FIRST_COME_FIRST_SERVED = "FIRST_COME_FIRST_SERVED"
    EQUAL_PROGRESS = "EQUAL_PROGRESS"


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig(Settings):
    """Which requests run, and how they share a step. No setting changes an output."""

    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    context_chunking_policy: ContextChunkingPolicy = ContextChunkingPolicy.SHORTEST_FIRST

    def __post_init__(self) -> None:
        for name, policies in (
            ("capacity_scheduler_policy", list(CapacitySchedulerPolicy)),
            ("context_chunking_policy", list(ContextChunkingPolicy)),
        ):
            value = getattr(self, name) or policies[0]
            self._set(name, check_choice(name, str(value).upper(), policies))


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig(Settings):
    """The pool's size, its windows and sinks, and the tiers behind it."""

    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    tokens_per_block: int = 32
    max_tokens: int | None = None
    free_gpu_memory_fraction: float | None = None
    free_memory_fraction: float | None = None
    max_attention_window: Sequence[int] | None = None
    sink_token_length: int | None = None
    cross_kv_cache_fraction: float | None = None
    dtype: str = "auto"
    host_cache_size: int | None = None
    disk_cache_path: str | os.PathLike[str] | None = None
    disk_cache_size: int | None = None
    secondary_offload_min_priority: int | None = None
    event_buffer_max_size: int = 0

    def __post_init__(self) -> None:
        check_flag("enable_block_reuse", self.enable_block_reuse)
        check_flag("enable_partial_reuse", self.enable_partial_reuse)
        block = check_choice("tokens_per_block", self.tokens_per_block, BLOCK_SIZES)
        self._set("tokens_per_block", block)
        if self.max_tokens is not None:
            self._set("max_tokens", check_integer("KvCacheConfig.max_tokens", self.max_tokens, 1))
        fractions = {
            check_number(name, getattr(self, name), 0, 1, above=True)
            for name in MEMORY_FRACTION_NAMES
            if getattr(self, name) is not None
        }
        if len(fractions) > 1:
            raise ConfigError(
                "free_gpu_memory_fraction and free_memory_fraction are one setting; give only one"
            )
        if self.cross_kv_cache_fraction is not None:
            check_number("cross_kv_cache_fraction", self.cross_kv_cache_fraction, 0, 1, above=True)
        self._check_window()
        check_choice("KvCacheConfig.dtype", self.dtype, ["auto", "int8"])
        self._check_tiers()

    @property
    def memory_fraction(self) -> float | None:
        """The fraction that was given, under either of its names."""
        return self.free_gpu_memory_fraction or self.free_memory_fraction

    def _check_tiers(self) -> None:
        for name, most in (
            ("host_cache_size", 2**62),
            ("disk_cache_size", 2**62),
            ("secondary_offload_min_priority", 100),
            ("event_buffer_max_size", 2**31),
        ):
            if getattr(self, name) is not None:
                self._set(name, check_integer(name, getattr(self, name), 0, most))
        if (
            not isinstance(self.disk_cache_path, str | os.PathLike | None)
            or self.disk_cache_path == ""
        ):
            raise ArgumentError(f"disk_cache_path must be a folder, not {self.disk_cache_path!r}")
        if self.disk_cache_size and self.disk_cache_path is None:
            raise ConfigError("disk_cache_size needs disk_cache_path")

    def _check_window(self) -> None:
        windows: tuple[int, ...] = ()
        if self.max_attention_window is not None:
            name = "max_attention_window"
            if not isinstance(self.max_attention_window, tuple):
                check_type(name, self.max_attention_window, list, "a list of window sizes")
            windows = tuple(
                check_integer(name, size, 1, MAX_POSITIONS) for size in self.max_attention_window
            )
            if not windows:
                raise ConfigError(f"{name} is an empty list; use None for no window")
            self._set(name, windows)
        if self.sink_token_length is None:
            return
        sinks = check_integer("sink_token_length", self.sink_token_length, 0)
        self._set("sink_token_length", sinks)
        if sinks and not windows:
            raise ConfigError("sink_token_length needs max_attention_window")
        # One slot beside the sinks is the position's own, which would leave it no recent context.
        if sinks and sinks >= min(windows) - 1:
            raise ConfigError(
                f"sink_token_length={sinks} fills the max_attention_window of {min(windows)}; "
                "the window must exceed the sinks by at least 2"
            )


def with_memory_fraction(cache: KvCacheConfig, fraction: float) -> KvCacheConfig:
    """In place of the one that it has, under whichever name."""
    return cache.replace(**dict.fromkeys(MEMORY_FRACTION_NAMES, fraction))


@dataclass(frozen=True, kw_only=True)
class NGramDecodingConfig(Settings):
    """Speculation that guesses a repeat of earlier text."""

    max_draft_len: int = 10
    max_matching_ngram_size: int = 6

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            self._set(name, check_integer(name, getattr(self, name), 1, MAX_DRAFT_LENGTH))


@dataclass(frozen=True, kw_only=True)
class DraftTargetDecodingConfig(Settings):
    """Speculation by a smaller model with the same tokenizer."""

    speculative_model: str | os.PathLike[str] = ""
    max_draft_len: int = 4

    def __post_init__(self) -> None:
        if not self.speculative_model or not isinstance(self.speculative_model, str | os.PathLike):
            raise ArgumentError("speculative_model must be a Hub id or a folder")
        length = check_integer("max_draft_len", self.max_draft_len, 1, MAX_DRAFT_LENGTH)
        self._set("max_draft_len", length)


@dataclass(frozen=True, kw_only=True)
class MTPDecodingConfig(Settings):
    """Speculation by the checkpoint's own head for multi-token prediction."""

    max_draft_len: int = 3

    def __post_init__(self) -> None:
        length = check_integer("max_draft_len", self.max_draft_len, 1, MAX_DRAFT_LENGTH)
        self._set("max_draft_len", length)


@dataclass(frozen=True, kw_only=True)
class AutoDecodingConfig(Settings):
    """Speculation by the checkpoint's own head if it has one, and otherwise by n-grams."""

    max_draft_len: int | None = None

    def __post_init__(self) -> None:
        if self.max_draft_len is not None:
            length = check_integer("max_draft_len", self.max_draft_len, 1, MAX_DRAFT_LENGTH)
            self._set("max_draft_len", length)


SpeculativeConfig = (
    NGramDecodingConfig | DraftTargetDecodingConfig | MTPDecodingConfig | AutoDecodingConfig
)
_DECODING_TYPES: dict[str, type[SpeculativeConfig]] = {
    "NGram": NGramDecodingConfig,
    "DraftTarget": DraftTargetDecodingConfig,
    "MTP": MTPDecodingConfig,
    "AUTO": AutoDecodingConfig,
    "Auto": AutoDecodingConfig,
}


def read_speculative_config(value: object) -> SpeculativeConfig | None:
    """From a config, or from a dict of its fields and its `decoding_type`."""
    if isinstance(value, SpeculativeConfig | None):
        return value
    if not isinstance(value, Mapping):
        raise ArgumentError(
            "speculative_config must be an NGramDecodingConfig or a DraftTargetDecodingConfig "
            "or an MTPDecodingConfig or an AutoDecodingConfig"
        )
    fields = dict(value)
    name = "decoding_type" if "decoding_type" in fields else "decoding_type (--speculate)"
    kind = check_choice(name, fields.pop("decoding_type", None), list(_DECODING_TYPES))
    return _DECODING_TYPES[kind].coerce("speculative_config", fields)
