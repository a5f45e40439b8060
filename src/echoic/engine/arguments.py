"""The arguments of `LLM`."""

import os
from dataclasses import dataclass
from typing import Any, get_args

from echoic.config import (
    MAX_POSITIONS,
    KvCacheConfig,
    SchedulerConfig,
    SpeculativeConfig,
    read_speculative_config,
)
from echoic.errors import ArgumentError, ConfigError
from echoic.graph.weights import DType, Quantization
from echoic.settings.validation import Settings, check_choice, check_flag, check_integer, check_type


@dataclass(frozen=True, kw_only=True)
class EngineArgs(Settings):
    """The arguments of `LLM`, checked."""

    model: str | os.PathLike[str]
    tokenizer: Any
    revision: str | None
    skip_tokenizer_init: bool
    load_format: str
    dtype: str
    quantization: Quantization | None
    device: str
    backend: str
    attn_backend: str
    num_threads: int | None
    max_batch_size: int | None
    max_seq_len: int | None
    max_num_tokens: int | None
    enable_chunked_prefill: bool
    kv_cache_config: KvCacheConfig
    scheduler_config: SchedulerConfig
    speculative_config: SpeculativeConfig | None
    reply_format: str = "auto"
    tensor_parallel_size: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise ArgumentError(
                f"model must be a Hub id, a folder or a GGUF file, not {self.model!r}"
            )
        if self.revision is not None:
            check_type("revision", self.revision, str, "a string")
        check_flag("enable_chunked_prefill", self.enable_chunked_prefill)
        if (
            check_flag("skip_tokenizer_init", self.skip_tokenizer_init)
            and self.tokenizer is not None
        ):
            raise ConfigError("a tokenizer was given, but skip_tokenizer_init is set")
        check_choice("load_format", self.load_format, ["auto", "dummy"])
        self._set("dtype", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", self.dtype, ["auto", *get_args(DType)])
        check_choice("quantization", self.quantization, [None, *get_args(Quantization)])
        self._set("speculative_config", read_speculative_config(self.speculative_config))
        check_choice("device", self.device, ["auto", "cpu", "cuda"])
        check_choice("backend", self.backend, ["auto", "cpu", "torch"])
        check_choice("attn_backend", self.attn_backend, ["auto", "TRITON", "FLASHINFER"])
        if self.reply_format != "auto":
            from echoic.chat.formats import FORMATS

            check_choice("reply_format", self.reply_format, ["auto", *FORMATS])
        for name, most in (
            ("num_threads", 1024),
            ("max_batch_size", MAX_POSITIONS),
            ("max_seq_len", MAX_POSITIONS),
            ("max_num_tokens", MAX_POSITIONS),
        ):
            if getattr(self, name) is not None:
                self._set(name, check_integer(name, getattr(self, name), 1, most))
        ranks = 1 if self.tensor_parallel_size is None else self.tensor_parallel_size
        self._set("tensor_parallel_size", check_integer("tensor_parallel_size", ranks, 1, 64))
        self._set("kv_cache_config", KvCacheConfig.coerce("kv_cache_config", self.kv_cache_config))
        self._set(
            "scheduler_config", SchedulerConfig.coerce("scheduler_config", self.scheduler_config)
        )
