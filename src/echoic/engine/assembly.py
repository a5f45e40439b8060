"""Puts an engine together from `LLM`'s arguments."""

import hashlib
import os
import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

from echoic.attention import AttentionKind, PageLayout
from echoic.backends.cpu import CpuBackend
from echoic.cache import KvCache
from echoic.cache.events import EventLog
from echoic.config import (
    MAX_POSITIONS,
    DraftTargetDecodingConfig,
    KvCacheConfig,
    NGramDecodingConfig,
    SchedulerConfig,
    SpeculativeConfig,
    read_speculative_config,
)
from echoic.engine.core import Engine
from echoic.engine.drafters import Drafter, ModelDrafter, NGramDrafter
from echoic.engine.encoding import Encoding
from echoic.engine.intake import Intake
from echoic.engine.loop import EngineLoop
from echoic.engine.offloading import Offloading
from echoic.engine.pacing import Pacer
from echoic.engine.scheduler import Scheduler
from echoic.engine.speculation import Speculator
from echoic.errors import ArgumentError, ConfigError
from echoic.inputs.tokenizer import Tokenizer
from echoic.models.loader import Model
from echoic.ops import DType, Encoder, Quantization
from echoic.validation import (
    Settings,
    check_choice,
    check_flag,
    check_integer,
    check_type,
)

DEFAULT_MAX_BATCH_SIZE = 256
DEFAULT_UNCHUNKED_TOKENS = 8192
_MOST_PADDING_TOKENS, _MOST_DRAFT_POSITIONS = 1024, 32_768
_GUESSED_MULTIPLIES_PER_THREAD = 25e9  # A second. The pacer corrects it after one step.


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

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise ArgumentError(f"model must be a Hub id or a folder, not {self.model!r}")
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
        for name, unbuilt in (("device", "cuda"), ("backend", "torch")):
            if check_choice(name, getattr(self, name), ["auto", "cpu", unbuilt]) == unbuilt:
                raise ConfigError(f"{name}={unbuilt!r} is not supported yet")
        if (
            check_choice("attn_backend", self.attn_backend, ["auto", "TRITON", "FLASHINFER"])
            != "auto"
        ):
            warnings.warn("attn_backend means nothing on the CPU back end", stacklevel=4)
        for name, most in (
            ("num_threads", 1024),
            ("max_batch_size", MAX_POSITIONS),
            ("max_seq_len", MAX_POSITIONS),
            ("max_num_tokens", MAX_POSITIONS),
        ):
            if getattr(self, name) is not None:
                self._set(name, check_integer(name, getattr(self, name), 1, most))
        self._set("kv_cache_config", KvCacheConfig.coerce("kv_cache_config", self.kv_cache_config))
        self._set(
            "scheduler_config", SchedulerConfig.coerce("scheduler_config", self.scheduler_config)
        )


class Assembly:
    """A running engine, and the facts about it that outlast its shutdown."""

    def __init__(self, args: EngineArgs) -> None:
        self.model = model = Model(args.model, args.revision, args.load_format == "dummy")
        config, kv = model.config, args.kv_cache_config
        kinds = model.attention_kinds(kv.max_attention_window or (), kv.sink_token_length or 0)
        self.layout = PageLayout(
            kinds, kv.tokens_per_block, crosses=model.source_encoder is not None
        )
        if kv.cross_kv_cache_fraction and not self.layout.crosses:
            raise ConfigError("cross_kv_cache_fraction applies only to encoder-decoder models")
        max_seq_len = _max_seq_len(args.max_seq_len, config.context, kinds)
        tokenizer = None if args.skip_tokenizer_init else _load_tokenizer(model, args)
        end_ids = _end_ids(model, tokenizer)
        processor = model.load_processor()

        self.dtype: DType = model.checkpoint.dtype
        if args.dtype != "auto":
            self.dtype = check_choice("dtype", args.dtype, get_args(DType))
        elif args.quantization and self.dtype == "float32":
            self.dtype = "bfloat16"  # For the cache: full precision would only cost time.
        backend = CpuBackend(
            model.forward,
            self.layout,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            dtype=self.dtype,
            quantization=args.quantization,
            cache=kv,
            threads=args.num_threads,
        )
        encoder = _add_encoder(model, backend)
        model.check_all_used()
        self.kernels, self.threads, self.cost = backend.kernels, backend.threads, backend.cost
        self.page_count = backend.page_count
        self._numerics, self._quantization = backend.numerics, args.quantization
        cache = KvCache(
            self.layout,
            backend.page_count,
            reuse=kv.enable_block_reuse,
            partial_reuse=kv.enable_partial_reuse,
            cross_fraction=kv.cross_kv_cache_fraction or 1.0,
        )
        self.intake = Intake(
            tokenizer=tokenizer,
            processor=processor,
            vocabulary=config.vocabulary,
            end_ids=end_ids,
            max_seq_len=max_seq_len,
            source_reader=model.load_source_reader(),
            capacity_beside=partial(cache.capacity, MAX_POSITIONS),
            unchunked_limit=None
            if args.enable_chunked_prefill
            else args.max_num_tokens or DEFAULT_UNCHUNKED_TOKENS,
        )
        scheduler = Scheduler(
            cache, args.scheduler_config, args.max_batch_size or DEFAULT_MAX_BATCH_SIZE
        )
        rate = _GUESSED_MULTIPLIES_PER_THREAD * self.threads / self.cost.multiplies
        pacer = Pacer(args.max_num_tokens or self.intake.unchunked_limit, rate)
        speculator = None
        if wanted := args.speculative_config:
            drafter: Drafter = (
                NGramDrafter(wanted.max_matching_ngram_size)
                if isinstance(wanted, NGramDecodingConfig)
                else self._load_drafter(wanted, args, backend)
            )
            speculator = Speculator(drafter, wanted.max_draft_len)
        self.events = None
        if kv.event_buffer_max_size:
            self.events = EventLog(cache, kv.event_buffer_max_size, max_seq_len)
        offloading = self._open_tiers(kv, backend, scheduler)
        reuse = kv.enable_block_reuse
        encoding = Encoding(encoder, backend, offloading, reuse=reuse) if encoder else None
        self.loop = EngineLoop(Engine(backend, scheduler, pacer, encoding, speculator, offloading))

    def _open_tiers(
        self, kv: KvCacheConfig, backend: CpuBackend, scheduler: Scheduler
    ) -> Offloading | None:
        if kv.host_cache_size:
            warnings.warn("host_cache_size means nothing on a CPU", stacklevel=4)
        if kv.disk_cache_path is None or kv.disk_cache_size == 0 or not kv.enable_block_reuse:
            return None
        from echoic.cache.disk import DiskTier

        layout = self.layout
        pages = layout.block, layout.layers_per_page, self.cost.page_bytes, backend.page_layout
        tier = DiskTier(Path(kv.disk_cache_path), kv.disk_cache_size)
        namespace = repr((self.fingerprint, *pages)).encode()
        return Offloading([tier], namespace, scheduler, backend, kv.secondary_offload_min_priority)

    def _load_drafter(
        self, wanted: DraftTargetDecodingConfig, args: EngineArgs, target: CpuBackend
    ) -> ModelDrafter:
        """It runs on the target's threads, with its windows, and a pool for as many positions."""
        model = Model(wanted.speculative_model, None, args.load_format == "dummy")
        config, kv = model.config, args.kv_cache_config
        if model.source_encoder or model.tower or self.layout.crosses:
            raise ConfigError(
                "a draft model must be a text decoder, and cannot draft for an encoder-decoder; "
                "use NGramDecodingConfig"
            )
        if abs(config.vocabulary - self.intake.vocabulary) > _MOST_PADDING_TOKENS:
            raise ConfigError(
                f"the draft model has {config.vocabulary} tokens and the target "
                f"{self.intake.vocabulary}; they must share a tokenizer"
            )
        window = [max(kv.max_attention_window)] if kv.max_attention_window else []
        kinds = model.attention_kinds(window, kv.sink_token_length or 0)
        layout = PageLayout(kinds, kv.tokens_per_block)
        positions = self.page_count // self.layout.pages_per_full_block * layout.block
        backend = CpuBackend(
            model.forward,
            layout,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            dtype=self.dtype,
            quantization=args.quantization,
            cache=kv.replace(
                max_tokens=min(positions, _MOST_DRAFT_POSITIONS),
                free_memory_fraction=None,
                free_gpu_memory_fraction=None,
            ),
            threads=target.threads,
            device=target.device,
        )
        model.check_all_used()
        context = MAX_POSITIONS if kv.sink_token_length else config.context
        cache = KvCache(layout, backend.page_count)
        return ModelDrafter(
            backend, cache, config.vocabulary, context, shares=kv.enable_block_reuse
        )

    @cached_property
    def fingerprint(self) -> str:
        model = self.model
        parts = (
            model.checkpoint.digest(),
            model.family.__name__,
            model.config,
            model.tower,
            model.source_encoder,
            self.intake.processor,
            self.dtype,
            self._quantization,
            self.layout.layers,
            self._numerics,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _add_encoder(model: Model, backend: CpuBackend) -> Encoder | None:
    part = model.tower or model.source_encoder
    if part is None:
        return None
    encoder = backend.add_encoder(
        lambda ops: part.forward(ops, model.checkpoint), part.heads, part.head_size
    )
    if source := model.source_encoder:
        backend.add_cross_writer(lambda ops: source.write_keys(ops, model.checkpoint))
    return encoder


def _load_tokenizer(model: Model, args: EngineArgs) -> Tokenizer | None:
    # Random weights are often loaded from a lone config.json.
    if (
        args.load_format == "dummy"
        and args.tokenizer is None
        and not model.files.find("tokenizer.json")
    ):
        return None
    return model.load_tokenizer(args.tokenizer)


def _end_ids(model: Model, tokenizer: Tokenizer | None) -> frozenset[int]:
    own = tokenizer.eos_token_id if tokenizer else None
    if own is None or own >= model.config.vocabulary:
        return model.end_ids
    return model.end_ids | {own}


def _max_seq_len(wanted: int | None, context: int, kinds: list[AttentionKind]) -> int:
    if wanted is None:
        return context
    # With sinks, a window keeps all distances within those that the model was trained on.
    endless = any(kind.sinks for kind in kinds) and all(
        kind.reach is not None and kind.reach <= context for kind in kinds
    )
    if wanted > context and not endless:
        raise ConfigError(
            f"max_seq_len={wanted} exceeds the model's context of {context}; going past it needs "
            "sink_token_length, and a max_attention_window within the context on every layer"
        )
    return wanted
