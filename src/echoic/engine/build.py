"""Puts an engine together from `LLM`'s arguments."""

import logging
import os
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

from echoic.backends.base import Backend, BackendPlan
from echoic.backends.choice import Placement, place
from echoic.cache import KvCache
from echoic.cache.events import EventLog
from echoic.cache.offload.host import HostTier
from echoic.cache.offload.offloader import Offloader
from echoic.cache.offload.tier import Tier
from echoic.config import (
    MAX_POSITIONS,
    AutoDecodingConfig,
    DraftTargetDecodingConfig,
    KvCacheConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    with_memory_fraction,
)
from echoic.engine.arguments import EngineArgs
from echoic.engine.client import EngineClient, ModelInfo
from echoic.engine.core import Engine
from echoic.engine.decoding.drafters import DRAFT_STEP_TOKENS, Drafter, ModelDrafter
from echoic.engine.decoding.mtp import HeadDrafter
from echoic.engine.decoding.ngrams import NGramDrafter
from echoic.engine.decoding.speculation import Speculator
from echoic.engine.input_processor import InputProcessor
from echoic.engine.model_sequence import ModelScheduler
from echoic.engine.multimodal.encoder_runner import EncoderRunner
from echoic.engine.pooling.setup import make_poolers, trained_length, without_pool
from echoic.engine.pooling.whole_texts import WholeTextRunner, WholeTextScheduler
from echoic.engine.runner import ModelRunner
from echoic.engine.saving import save, with_saved
from echoic.engine.scheduling.token_budget import TokenBudget
from echoic.errors import ConfigError
from echoic.graph.graph import ModelCost
from echoic.graph.storage import KV
from echoic.inputs.media import Processor
from echoic.models.bert import Bert
from echoic.models.loader import Model, ModelSpec
from echoic.settings.identity import digest, spell

logger = logging.getLogger("echoic")

DEFAULT_MAX_BATCH_SIZE = 256
DEFAULT_UNCHUNKED_TOKENS = 8192
_MOST_PADDING_TOKENS, _MOST_DRAFT_POSITIONS = 1024, 32_768
_DRAFT_MEMORY_FRACTION = 0.25
_LONGEST_AUTOMATIC_GUESS = 15


def build_engine(args: EngineArgs) -> EngineClient:
    """What the config alone can refuse is refused before a weight is downloaded."""
    placement = place(args.device, args.backend)
    load = placement.load_on(args.tensor_parallel_size)
    _warn_of_meaningless(args, placement)
    with_head = isinstance(args.speculative_config, MTPDecodingConfig)
    model = Model(
        args.model, args.revision, args.load_format == "dummy", args.max_seq_len, with_head
    )
    args = with_saved(args, model.source.saved)
    if model.config.is_bidirectional:
        args, with_head = without_pool(args), False
    kv, name = args.kv_cache_config, model.source.name
    spec = model.spec(kv.max_attention_window or (), kv.sink_token_length or 0)
    if kv.cross_kv_cache_fraction and not spec.crosses:
        raise ConfigError("cross_kv_cache_fraction applies only to encoder-decoder models")
    max_seq_len = _max_seq_len(args.max_seq_len, spec)
    text_length = trained_length(model, args.max_seq_len, max_seq_len)
    tokenizer = None if args.skip_tokenizer_init else model.load_tokenizer(args.tokenizer)
    end_ids, processor = model.end_ids(tokenizer), model.load_processor()

    if not model.source.is_downloaded:
        load.check_fit(name, *model.outline(args.dtype, args.quantization))
    if isinstance(args.speculative_config, AutoDecodingConfig) and model.take_head_if_present():
        spec, with_head = model.spec(kv.max_attention_window or (), kv.sink_token_length or 0), True
    graphs, dtype = model.graphs(), model.choose_dtype(args.dtype, args.quantization)
    processor = processor if model.vision_encoder else None
    scheme, all_graphs = model.checkpoint.scheme, list(graphs.values())
    load.check_fit(name, all_graphs, dtype, args.quantization, scheme)
    plan = BackendPlan(
        storage=spec.storage + spec.head_storage,
        crosses=spec.crosses,
        dtype=dtype,
        cache=kv,
        device=placement.device,
        quantization=args.quantization,
        attention=args.attn_backend,
        threads=args.num_threads,
        ranks=args.tensor_parallel_size,
    )
    backend = load(plan)
    programs = {name: backend.compile(graph, model.checkpoint) for name, graph in graphs.items()}
    cost = ModelCost.of(graphs["decoder"], backend.packed)
    drafter = _make_drafter(args, spec, backend)

    batch_size = args.max_batch_size or DEFAULT_MAX_BATCH_SIZE
    unchunked = (
        None if args.enable_chunked_prefill else args.max_num_tokens or DEFAULT_UNCHUNKED_TOKENS
    )
    fixed_budget, reuse = args.max_num_tokens or unchunked, kv.enable_block_reuse
    step_rows = fixed_budget or backend.most_step_tokens + batch_size
    page_count = backend.open_pool(0 if model.config.is_bidirectional else step_rows)
    kv_cache = KvCache(
        backend.layout,
        page_count,
        reuse=reuse,
        partial_reuse=kv.enable_partial_reuse,
        cross_fraction=kv.cross_kv_cache_fraction or 1.0,
    )
    inputs = InputProcessor(
        tokenizer=tokenizer,
        processor=processor,
        vocab_size=spec.vocab_size,
        end_ids=end_ids,
        max_seq_len=max_seq_len if model.generates() else text_length,
        source_reader=model.load_source_reader(),
        capacity_beside=partial(kv_cache.capacity, MAX_POSITIONS),
        unchunked_limit=unchunked,
        takes_snapshots=backend.layout.state_pages > 0,
    )
    rules = tuple(own.rule if isinstance(own, KV) else own for own in spec.storage)
    settings = dtype, args.quantization, rules, backend.numerics
    info = ModelInfo(
        name=name,
        inputs=inputs,
        dtype=dtype,
        weights=args.quantization or (dtype != "float32" and scheme) or dtype,
        kernels=backend.kernels,
        threads=backend.threads,
        cost=cost,
        layout=backend.layout,
        page_count=page_count,
        pool_fraction=page_count * backend.layout.page_bytes / backend.memory,
        sampling_defaults=model.generation_config,
        generation=model.generation,
        fingerprint=_fingerprint(model, processor, settings),
        generates=model.generates(),
        poolers=make_poolers(model, inputs, text_length),
    )
    events = (
        EventLog(kv_cache, kv.event_buffer_max_size, max_seq_len)
        if kv.event_buffer_max_size
        else None
    )
    offloader = _open_tiers(kv, kv_cache, backend, info.fingerprint, spec) if reuse else None
    kind = WholeTextScheduler if model.config.is_bidirectional else ModelScheduler
    scheduler = kind(kv_cache, args.scheduler_config, batch_size, offloader)
    drafter = HeadDrafter(backend, programs["drafter"], scheduler) if with_head else drafter
    wanted = args.speculative_config
    longest = MTPDecodingConfig.max_draft_len if with_head else _LONGEST_AUTOMATIC_GUESS
    speculator = (
        Speculator(drafter, wanted.max_draft_len or longest) if drafter and wanted else None
    )
    runner, encoder_runner = ModelRunner(backend, programs["decoder"], scheduler), None
    if isinstance(model.config, Bert) and model.recipe:
        runner = WholeTextRunner(backend, runner.program, scheduler, model.config, model.recipe)
    runner.head = programs.get("head")
    if encoder := graphs.get("encoder"):
        width = encoder.results["hidden"].width
        encoder_runner = EncoderRunner(programs, width, backend.layout, offloader, reuse=reuse)
    rate = backend.multiplies_per_second / cost.multiplies
    budget = TokenBudget(fixed_budget, rate, backend.most_step_tokens)
    engine = Engine(runner, budget, encoder_runner, speculator, offloader)
    saver = partial(save, model, all_graphs, args, tokenizer)
    return EngineClient(engine, info, events, model, graphs, saver)


def _fingerprint(
    model: Model, processor: Processor | None, settings: tuple[object, ...]
) -> Callable[[], str]:
    @lru_cache(1)
    def of(checkpoint: object) -> str:
        parts = *model.identity(processor), *settings
        logger.debug("the fingerprint is of %s", spell(parts))
        return digest(*parts).hex()

    return lambda: of(model.checkpoint)  # An update brings another.


def _open_tiers(
    kv: KvCacheConfig,
    kv_cache: KvCache,
    backend: Backend,
    fingerprint: Callable[[], str],
    spec: ModelSpec,
) -> Offloader | None:
    tiers: list[Tier] = []
    layout = backend.layout
    namespace = partial(os.urandom, 16)  # Host memory ends with the process, or with an update.
    if kv.host_cache_size and (memory := backend.host_memory(kv.host_cache_size)):
        if len(memory) < (block_bytes := layout.pages_per_full_block * layout.page_bytes):
            raise ConfigError(
                f"host_cache_size={kv.host_cache_size} bytes cannot hold one block of {block_bytes}"
            )
        tiers.append(HostTier(memory, layout.page_bytes))
    if kv.disk_cache_path is not None and kv.disk_cache_size != 0:
        from echoic.cache.offload.disk import DiskTier

        tiers.append(DiskTier(Path(kv.disk_cache_path), kv.disk_cache_size))
        page = layout.block, layout.kinds[0].layers_per_page, layout.page_bytes, backend.page_format
        namespace = partial(
            _disk_namespace, fingerprint, *page, *["head"] * bool(spec.head_storage)
        )
    if not tiers:
        return None
    return Offloader(tiers, namespace, kv_cache, backend, kv.secondary_offload_min_priority)


def _disk_namespace(fingerprint: Callable[[], str], *page: object) -> bytes:
    return digest(fingerprint(), *page)


def _make_drafter(args: EngineArgs, target: ModelSpec, backend: Backend) -> Drafter | None:
    """One that needs nothing of the target's pool. A draft model takes its memory before that."""
    if isinstance(wanted := args.speculative_config, DraftTargetDecodingConfig):
        return _load_drafter(wanted, args, target, backend)
    if isinstance(wanted, NGramDecodingConfig):
        return NGramDrafter(wanted.max_matching_ngram_size)
    if isinstance(wanted, AutoDecodingConfig):
        remembers = args.kv_cache_config.enable_block_reuse
        return NGramDrafter(NGramDecodingConfig.max_matching_ngram_size, remembers=remembers)
    return None


def _load_drafter(
    wanted: DraftTargetDecodingConfig, args: EngineArgs, target: ModelSpec, beside: Backend
) -> ModelDrafter:
    """It runs on the target's threads, with its windows, and has a small pool of its own."""
    model = Model(wanted.speculative_model, None, args.load_format == "dummy", args.max_seq_len)
    if not model.generates():
        raise ConfigError(f"the draft model {model.source.name} cannot generate")
    if model.encoder or target.crosses:
        raise ConfigError(
            "a draft model can neither be an encoder-decoder, nor draft for one; "
            "use NGramDecodingConfig"
        )
    kv = args.kv_cache_config
    window = [max(kv.max_attention_window)] if kv.max_attention_window else []
    spec = model.spec(window, kv.sink_token_length or 0)
    if abs(spec.vocab_size - target.vocab_size) > _MOST_PADDING_TOKENS:
        raise ConfigError(
            f"the draft model has {spec.vocab_size} tokens and the target {target.vocab_size}; "
            "they must share a tokenizer"
        )
    pool = with_memory_fraction(
        kv.replace(max_tokens=min(kv.max_tokens or MAX_POSITIONS, _MOST_DRAFT_POSITIONS)),
        min(kv.memory_fraction or 1, _DRAFT_MEMORY_FRACTION),
    )
    plan = beside.plan._replace(storage=spec.storage, cache=pool)
    if saved := model.source.saved:
        plan = plan._replace(dtype=saved.dtype, quantization=saved.quantization)
    backend = type(beside)(plan, beside)
    program = backend.compile(model.graphs()["decoder"], model.checkpoint)
    kv_cache = KvCache(backend.layout, backend.open_pool(DRAFT_STEP_TOKENS))
    positions = MAX_POSITIONS if kv.sink_token_length else spec.max_positions
    return ModelDrafter(
        backend, program, kv_cache, spec.vocab_size, positions, kv.enable_block_reuse
    )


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


def _max_seq_len(wanted: int | None, spec: ModelSpec) -> int:
    most, rules = spec.max_positions, [own.rule for own in spec.storage if isinstance(own, KV)]
    # With sinks, a window keeps all distances within those that the model was trained on.
    endless = any(rule.sinks for rule in rules) and all(0 < (r.reach or 0) <= most for r in rules)
    if wanted and wanted > most and not endless:
        raise ConfigError(
            f"max_seq_len={wanted} exceeds the model's context of {most}; going past it needs "
            "sink_token_length, and a max_attention_window within the context on every layer"
        )
    return wanted or most
