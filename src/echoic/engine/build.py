"""Puts an engine together from `LLM`'s arguments."""

import logging
import warnings
import weakref
from functools import cached_property, partial
from pathlib import Path

from echoic.backends.choice import Placement, place
from echoic.backends.loading import BackendPlan, LoadedBackend
from echoic.cache import KvCache
from echoic.cache.events import EventLog
from echoic.cache.offload.host import HostTier
from echoic.cache.offload.tier import Tier
from echoic.config import (
    MAX_POSITIONS,
    DraftTargetDecodingConfig,
    KvCacheConfig,
    NGramDecodingConfig,
    with_memory_fraction,
)
from echoic.engine.arguments import EngineArgs, choose_dtype
from echoic.engine.core import Engine
from echoic.engine.decoding.drafters import DRAFT_STEP_TOKENS, Drafter, ModelDrafter, NGramDrafter
from echoic.engine.decoding.speculation import Speculator
from echoic.engine.input_processor import InputProcessor
from echoic.engine.loop import EngineLoop
from echoic.engine.multimodal.encoder_runner import EncoderRunner
from echoic.engine.offloader import Offloader
from echoic.engine.scheduling.scheduler import Scheduler
from echoic.engine.scheduling.token_budget import TokenBudget
from echoic.errors import ConfigError
from echoic.graph.attention import AttentionKind, PageLayout
from echoic.graph.ops import RunningEncoder
from echoic.inputs.tokenizer import Tokenizer
from echoic.models.loader import Model
from echoic.settings.identity import digest, spell

logger = logging.getLogger("echoic")

DEFAULT_MAX_BATCH_SIZE = 256
DEFAULT_UNCHUNKED_TOKENS = 8192
_MOST_PADDING_TOKENS, _MOST_DRAFT_POSITIONS = 1024, 32_768
_DRAFT_MEMORY_FRACTION = 0.25


class Assembly:
    """A running engine, and the facts about it that outlast its shutdown."""

    def __init__(self, args: EngineArgs) -> None:
        self.placement = place(args.device, args.backend)
        _warn_of_meaningless(args, self.placement)
        self.model = model = Model(args.model, args.revision, args.load_format == "dummy")
        config, kv = model.config, args.kv_cache_config
        kinds = model.attention_kinds(kv.max_attention_window or (), kv.sink_token_length or 0)
        self.layout = PageLayout(
            kinds, kv.tokens_per_block, crosses=model.source_encoder is not None
        )
        if kv.cross_kv_cache_fraction and not self.layout.crosses:
            raise ConfigError("cross_kv_cache_fraction applies only to encoder-decoder models")
        max_seq_len = _max_seq_len(args.max_seq_len, config.max_positions, kinds)
        tokenizer = None if args.skip_tokenizer_init else _load_tokenizer(model, args)
        end_ids = _end_ids(model, tokenizer)
        processor = model.load_processor()

        self.dtype = choose_dtype(args.dtype, model.checkpoint.dtype, args.quantization)
        backend = self._load_backend(model, self.layout, kv, args)
        encoder = _add_encoder(model, backend)
        model.check_all_used()
        speculator = self._make_speculator(args, backend)
        batch_size = args.max_batch_size or DEFAULT_MAX_BATCH_SIZE
        usual_rows = backend.most_step_tokens + batch_size
        self.page_count = backend.open_pool(
            args.max_num_tokens
            or (usual_rows if args.enable_chunked_prefill else DEFAULT_UNCHUNKED_TOKENS)
        )
        self.kernels, self.threads, self.cost = backend.kernels, backend.threads, backend.cost
        self.pool_fraction = self.page_count * self.cost.page_bytes / backend.memory
        self.backend = weakref.ref(backend)
        self._numerics, self._quantization = backend.numerics, args.quantization
        cache = KvCache(
            self.layout,
            self.page_count,
            reuse=kv.enable_block_reuse,
            partial_reuse=kv.enable_partial_reuse,
            cross_fraction=kv.cross_kv_cache_fraction or 1.0,
        )
        self.input_processor = InputProcessor(
            tokenizer=tokenizer,
            processor=processor,
            vocab_size=config.vocab_size,
            end_ids=end_ids,
            max_seq_len=max_seq_len,
            source_reader=model.load_source_reader(),
            capacity_beside=partial(cache.capacity, MAX_POSITIONS),
            unchunked_limit=None
            if args.enable_chunked_prefill
            else args.max_num_tokens or DEFAULT_UNCHUNKED_TOKENS,
        )
        scheduler = Scheduler(cache, args.scheduler_config, batch_size)
        token_budget = TokenBudget(
            args.max_num_tokens or self.input_processor.unchunked_limit,
            backend.multiplies_per_second / self.cost.multiplies,
            backend.most_step_tokens,
        )
        self.events = None
        if kv.event_buffer_max_size:
            self.events = EventLog(cache, kv.event_buffer_max_size, max_seq_len)
        offloader = self._open_tiers(kv, backend, scheduler)
        reuse = kv.enable_block_reuse
        encoder_runner = (
            EncoderRunner(encoder, backend, offloader, reuse=reuse) if encoder else None
        )
        self.loop = EngineLoop(
            Engine(backend, scheduler, token_budget, encoder_runner, speculator, offloader)
        )

    def _load_backend(
        self,
        model: Model,
        layout: PageLayout,
        cache: KvCacheConfig,
        args: EngineArgs,
        beside: LoadedBackend | None = None,
    ) -> LoadedBackend:
        plan = BackendPlan(
            forward=model.forward,
            layout=layout,
            kv_heads=model.config.kv_heads,
            head_size=model.config.head_size,
            dtype=self.dtype,
            cache=cache,
            device=self.placement.device,
            quantization=args.quantization,
            attention=args.attn_backend,
            threads=args.num_threads,
        )
        return self.placement.load(plan, beside)

    def _open_tiers(
        self, kv: KvCacheConfig, backend: LoadedBackend, scheduler: Scheduler
    ) -> Offloader | None:
        if not kv.enable_block_reuse:
            return None
        tiers: list[Tier] = []
        namespace, layout, page_bytes = b"", self.layout, self.cost.page_bytes
        if kv.host_cache_size and (memory := backend.host_memory(kv.host_cache_size)):
            if len(memory) < layout.pages_per_full_block * page_bytes:
                raise ConfigError(
                    f"host_cache_size={kv.host_cache_size} bytes cannot hold one block of "
                    f"{layout.pages_per_full_block * page_bytes}"
                )
            tiers.append(HostTier(memory, page_bytes))
        if kv.disk_cache_path is not None and kv.disk_cache_size != 0:
            from echoic.cache.offload.disk import DiskTier

            tiers.append(DiskTier(Path(kv.disk_cache_path), kv.disk_cache_size))
            pages = layout.block, layout.layers_per_page, page_bytes, backend.page_layout
            namespace = spell((self.fingerprint, *pages)).encode()
        if not tiers:
            return None
        return Offloader(tiers, namespace, scheduler, backend, kv.secondary_offload_min_priority)

    def _make_speculator(self, args: EngineArgs, target: LoadedBackend) -> Speculator | None:
        if not (wanted := args.speculative_config):
            return None
        drafter: Drafter = (
            NGramDrafter(wanted.max_matching_ngram_size)
            if isinstance(wanted, NGramDecodingConfig)
            else self._load_drafter(wanted, args, target)
        )
        return Speculator(drafter, wanted.max_draft_len)

    def _load_drafter(
        self, wanted: DraftTargetDecodingConfig, args: EngineArgs, target: LoadedBackend
    ) -> ModelDrafter:
        """It runs on the target's threads, with its windows, and has a small pool of its own."""
        model = Model(wanted.speculative_model, None, args.load_format == "dummy")
        config, kv = model.config, args.kv_cache_config
        if model.source_encoder or model.tower or self.layout.crosses:
            raise ConfigError(
                "a draft model must be a text decoder, and cannot draft for an encoder-decoder; "
                "use NGramDecodingConfig"
            )
        if abs(config.vocab_size - self.model.config.vocab_size) > _MOST_PADDING_TOKENS:
            raise ConfigError(
                f"the draft model has {config.vocab_size} tokens and the target "
                f"{self.model.config.vocab_size}; they must share a tokenizer"
            )
        window = [max(kv.max_attention_window)] if kv.max_attention_window else []
        kinds = model.attention_kinds(window, kv.sink_token_length or 0)
        layout = PageLayout(kinds, kv.tokens_per_block)
        pool = with_memory_fraction(
            kv.replace(max_tokens=min(kv.max_tokens or MAX_POSITIONS, _MOST_DRAFT_POSITIONS)),
            min(kv.memory_fraction or 1, _DRAFT_MEMORY_FRACTION),
        )
        backend = self._load_backend(model, layout, pool, args, target)
        model.check_all_used()
        max_positions = MAX_POSITIONS if kv.sink_token_length else config.max_positions
        cache = KvCache(layout, backend.open_pool(DRAFT_STEP_TOKENS))
        return ModelDrafter(
            backend, cache, config.vocab_size, max_positions, shares=kv.enable_block_reuse
        )

    @cached_property
    def fingerprint(self) -> str:
        model = self.model
        parts = (
            model.checkpoint.digest(),
            model.family_name,
            model.config,
            model.tower,
            model.source_encoder,
            self.input_processor.processor,
            self.dtype,
            self._quantization,
            self.layout.layers,
            self._numerics,
        )
        logger.debug("the fingerprint is of %s", spell(parts))
        return digest(*parts).hex()


def _warn_of_meaningless(args: EngineArgs, placement: Placement) -> None:
    given = {
        "cpu": {
            "attn_backend": args.attn_backend != "auto",
            "host_cache_size": bool(args.kv_cache_config.host_cache_size),
        },
        "torch": {"num_threads": args.num_threads is not None},
    }
    for name, is_given in given[placement.backend].items():
        if is_given:
            warnings.warn(f"{name} means nothing on the {placement.backend} back end", stacklevel=4)


def _add_encoder(model: Model, backend: LoadedBackend) -> RunningEncoder | None:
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
        and not model.files.find("tokenizer.json", optional=True)
    ):
        return None
    return model.load_tokenizer(args.tokenizer)


def _end_ids(model: Model, tokenizer: Tokenizer | None) -> frozenset[int]:
    own = tokenizer.eos_token_id if tokenizer else None
    if own is None or own >= model.config.vocab_size:
        return model.end_ids
    return model.end_ids | {own}


def _max_seq_len(wanted: int | None, max_positions: int, kinds: list[AttentionKind]) -> int:
    if wanted is None:
        return max_positions
    # With sinks, a window keeps all distances within those that the model was trained on.
    endless = any(kind.sinks for kind in kinds) and all(
        kind.reach is not None and kind.reach <= max_positions for kind in kinds
    )
    if wanted > max_positions and not endless:
        raise ConfigError(
            f"max_seq_len={wanted} exceeds the model's context of {max_positions};"
            " going past it needs sink_token_length, and a max_attention_window within the context"
            " on every layer"
        )
    return wanted
