"""What becomes of each of TensorRT-LLM's names: it is honoured, it warns once, or it is refused.

`docs/from-tensorrt-llm.md` explains what differs.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from echoic.errors import ArgumentError, ConfigError


@dataclass(frozen=True)
class Honoured:
    renamed: str | None = None
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Ignored:
    """It cannot change a result."""

    reason: str


@dataclass(frozen=True)
class Refused:
    reason: str
    harmless: tuple[Any, ...] = ()
    """Values that ask for what echoic does anyway, as None does. They only warn."""


@dataclass(frozen=True)
class Replaced:
    """The name is honoured, but some values have no counterpart, and become the default."""

    values: tuple[Any, ...]
    reason: str


Rule = Honoured | Ignored | Refused | Replaced


def _each(names: str, rule: Rule = Honoured()) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _as_logit_bias(biases: Any) -> dict[int, float]:
    return {token: float(bias) for token, bias in enumerate(biases) if bias}


_ONLY_TENSORS = Refused("only tensor_parallel_size splits a model", (1,))
_ANY_LORA = Ignored("any request may bring an adapter, of any rank")
_NOT_SPLIT = Refused("prefill and decode run in one engine")
_TUNING = Ignored("it tunes a part that echoic does not have")
_TIMINGS = "RequestOutput.timings and cached_tokens, and get_stats(), are always there"
_SNAPSHOTS = "snapshots of a state are placed automatically, and cut no chunk"
_REPORT = Refused("use --json, and redirect the output")
_NO_DRAFTER = Refused("use NGramDecodingConfig, DraftTargetDecodingConfig or MTPDecodingConfig")

TABLE: dict[str, dict[str, Rule]] = {
    "LLM": {
        **_each("model tokenizer skip_tokenizer_init dtype revision load_format max_batch_size"),
        **_each("max_num_tokens max_seq_len enable_chunked_prefill kv_cache_config"),
        **_each("scheduler_config speculative_config tensor_parallel_size"),
        "attn_backend": Replaced(("TRTLLM", "VANILLA"), "echoic's own attention runs"),
        "backend": Replaced(("pytorch",), "the device decides"),
        "tokenizer_mode": Refused("the tokenizer's files decide", ("auto",)),
        "tokenizer_revision": Refused("give tokenizer= a folder with that revision"),
        "trust_remote_code": Ignored("a checkpoint's code is never run"),
        "model_kwargs": Refused("use dtype=, or edit config.json", ({},)),
        **_each("pipeline_parallel_size moe_expert_parallel_size", _ONLY_TENSORS),
        "max_input_len": Ignored("only max_seq_len limits a prompt"),
        "max_beam_width": Ignored("each request has its own best_of"),
        "stream_interval": Ignored("a stream has every step"),
        "guided_decoding_backend": Ignored("llguidance is always ready"),
        "cuda_graph_config": Ignored("on a GPU, decode steps always replay as graphs"),
        **_each("disable_overlap_scheduler torch_compile_config enable_autotuner", _TUNING),
        "print_iter_log": Ignored("get_stats() has each step's figures"),
        **_each("enable_lora lora_config", _ANY_LORA),
        **_each("enable_iter_perf_stats return_perf_metrics", Ignored(_TIMINGS)),
        "reasoning_parser": Ignored("reasoning is always set apart in a chat; see reply_format"),
        "cache_transceiver_config": _NOT_SPLIT,
        "kv_connector_config": Refused("the cache takes no plug-ins"),
        "generation_config": Refused(
            "only the server applies a checkpoint's sampling defaults", ("trtllm",)
        ),
    },
    "generate": {
        **_each("inputs sampling_params use_tqdm streaming cache_salt kv_cache_retention_config"),
        "lora_request": Honoured(),
        "prompt_adapter_request": Refused("of adapters, only LoRA is supported"),
        "disaggregated_params": _NOT_SPLIT,
        "scheduling_params": Refused("there are no ranks to choose from"),
        "conversation_params": Ignored("a conversation is found by its tokens"),
        "priority": Refused("requests start in their order of arrival", (0.5,)),
    },
    "a prompt": {
        **_each("prompt prompt_token_ids multi_modal_data mm_processor_kwargs"),
        "multi_modal_uuids": Ignored("media are known by their content"),
        **_each(
            "encoder_inputs encoder_input_token_ids decoder_input_token_ids",
            Refused("T5's prompt is its encoder's input, and Whisper's is its decoder's"),
        ),
    },
    "SamplingParams": {
        **_each("temperature top_k top_p min_p max_tokens min_tokens ignore_eos end_id n best_of"),
        **_each("use_beam_search length_penalty seed stop stop_token_ids bad bad_token_ids"),
        **_each("include_stop_str_in_output repetition_penalty presence_penalty frequency_penalty"),
        **_each("prompt_ignore_length no_repeat_ngram_size logprobs prompt_logprobs logprobs_mode"),
        **_each("return_context_logits return_generation_logits logits_processor detokenize"),
        **_each("add_special_tokens skip_special_tokens truncate_prompt_tokens guided_decoding"),
        "embedding_bias": Honoured("logit_bias", _as_logit_bias),
        "pad_id": Ignored("nothing is padded"),
        "early_stopping": Honoured(),
        "beam_search_diversity_rate": Refused("beams are ranked by logprob alone", (0,)),
        "beam_width_array": Refused("a request has one width"),
        **_each("top_p_decay top_p_min top_p_reset_ids", Refused("top_p does not decay")),
        **_each(
            "logprobs_simple_format prompt_logprobs_simple_format",
            Refused("logprobs are always dicts", (False,)),
        ),
        "return_perf_metrics": Ignored(_TIMINGS),
        **_each(
            "return_encoder_output return_routed_experts additional_model_outputs",
            Refused("a model's only output is its logits", (False,)),
        ),
        "exclude_input_from_output": Refused("the prompt is in prompt_token_ids", (True,)),
        "apply_batched_logits_processor": Refused("use logits_processor", (False,)),
        "spaces_between_special_tokens": Refused("tokenizer.json decides the spaces", (True,)),
        "lookahead_config": _NO_DRAFTER,
        "thinking_token_budget": Refused("use max_tokens, or a logits_processor"),
    },
    "KvCacheConfig": {
        **_each("enable_block_reuse tokens_per_block free_gpu_memory_fraction max_tokens dtype"),
        **_each("max_attention_window sink_token_length host_cache_size disk_cache_size"),
        **_each("disk_cache_path secondary_offload_min_priority cross_kv_cache_fraction"),
        **_each("enable_partial_reuse event_buffer_max_size"),
        "cold_tier_offload_min_priority": Honoured("secondary_offload_min_priority"),
        "max_gpu_total_bytes": Refused("use max_tokens or free_gpu_memory_fraction", (0,)),
        "copy_on_partial_reuse": Ignored("a partial block is always copied"),
        "kv_events_config": Refused("events are polled, with get_kv_cache_events()"),
        "kv_cache_event_hash_algo": Refused("events have one kind of hash", ("auto",)),
        "block_reuse_config": Ignored("blocks can be reused as soon as they are computed"),
        **_each(
            "mamba_ssm_cache_dtype mamba_ssm_stochastic_rounding mamba_ssm_philox_rounds",
            Ignored("recurrent states are always float32"),
        ),
        **_each("mamba_state_cache_interval mamba_state_config", Ignored(_SNAPSHOTS)),
        **_each(
            "mixed_precision_first_n mixed_precision_last_n",
            Refused("all positions have one precision, or reuse could change a bit", (0,)),
        ),
        **_each(
            "disk_prefetch_num_reqs use_kv_cache_manager_v2 use_uvm iteration_stats_interval "
            "attention_dp_events_gather_period_ms max_util_for_resume pool_ratio avg_seq_len "
            "enable_kv_pool_rebalance enable_swa_scratch_reuse fp8_context_mla_kv_len_cap "
            "disk_io_threads disk_write_through disk_keep_copy_after_restore "
            "disk_protected_copy_fraction host_cache_bind_to_gpu_numa_node",
            _TUNING,
        ),
    },
    "SchedulerConfig": {
        "capacity_scheduler_policy": Honoured(),
        "context_chunking_policy": Replaced(("FORCE_CHUNK",), _SNAPSHOTS),
        "waiting_queue_policy": Refused("requests start in their order of arrival", ("fcfs",)),
        "enable_prefix_aware_scheduling": Ignored("scheduling always allows for hits"),
        "use_python_scheduler": Ignored("there is one scheduler"),
        "dynamic_batch_config": _TUNING,
    },
    "GuidedDecodingParams": {
        **_each("json regex grammar json_object"),
        "structural_tag": Refused("use grammar, or tools in a chat"),
    },
    "NGramDecodingConfig": {
        **_each("max_draft_len max_matching_ngram_size"),
        **_each(
            "is_keep_all is_use_oldest is_public_pool",
            Ignored("a request drafts from its own latest match"),
        ),
    },
    "DraftTargetDecodingConfig": {
        **_each("max_draft_len speculative_model"),
        "speculative_model_dir": Honoured("speculative_model"),
    },
    "MTPDecodingConfig": {
        "max_draft_len": Honoured(),
        "num_nextn_predict_layers": Honoured("max_draft_len"),
        **_each("use_mtp_vanilla mtp_eagle_one_model", _TUNING),
        "use_relaxed_acceptance_for_thinking": Refused("a guess never changes a token", (False,)),
        **_each("relaxed_topk relaxed_delta", Ignored("only right guesses are accepted")),
    },
    "KvCacheRetentionConfig": {
        **_each("token_range_retention_configs decode_retention_priority decode_duration_ms"),
        **_each("transfer_mode directory", Ignored("disk_cache_path says where blocks go")),
    },
    "attributes": {
        **_each("generate generate_async get_stats get_stats_async get_kv_cache_capacity shutdown"),
        **_each("request_id prompt prompt_token_ids outputs finished context_logits cached_tokens"),
        **_each(
            "error result aresult abort aborted index text token_ids cumulative_logprob length"
        ),
        **_each("logprobs prompt_logprobs finish_reason stop_reason generation_logits text_diff"),
        **_each("token_ids_diff logprobs_diff"),
        **_each("get_kv_cache_events get_kv_cache_events_async"),
        **_each("decoding_iter avg_decoded_tokens_per_iter"),
        "preprocess": Refused("generate_async prepares its input in the caller's thread"),
        **_each("metrics_dict request_perf_metrics", Refused(_TIMINGS)),
        "disaggregated_params": _NOT_SPLIT,
    },
    "classes": {
        **_each("LLM SamplingParams RequestOutput CompletionOutput RequestError KvCacheConfig"),
        **_each("SchedulerConfig CapacitySchedulerPolicy ContextChunkingPolicy"),
        **_each("KvCacheRetentionConfig MTPDecodingConfig AutoDecodingConfig"),
        **_each("GuidedDecodingParams NGramDecodingConfig DraftTargetDecodingConfig"),
        **_each("CudaGraphConfig DynamicBatchConfig BlockReuseConfig TorchCompileConfig", _TUNING),
        "LoRARequest": Honoured(),
        "LoraConfig": _ANY_LORA,
        **_each("CacheTransceiverConfig DisaggregatedParams", _NOT_SPLIT),
        "PreprocessedInputs": Refused("generate_async takes the prompt itself"),
        **{
            f"{kind}DecodingConfig": _NO_DRAFTER
            for kind in _each("Eagle3 Eagle SA PARD DFlash DSpark UserProvided SaveHiddenStates")
        },
    },
    "routes": {
        **_each("/health /version /v1/models /metrics /prometheus/metrics /v1/completions"),
        **_each("/v1/chat/completions /v1/responses /v1/messages"),
        "/kv_cache_events": Honoured(),
        "/health_generate": Refused("/health fails when an engine has"),
        "/server_info": Refused("see /v1/models and /version"),
        **_each("/start_profile /stop_profile", Refused("there is no profiler")),
    },
    # A flag that is renamed to a path sets that argument of `LLM`, whose own rule then applies.
    "flags": {
        **_each("host port tokenizer served_model_name max_batch_size max_num_tokens max_seq_len"),
        **_each(
            "free_gpu_memory_fraction enable_chunked_prefill chat_template revision config set"
        ),
        **_each("dataset num_requests concurrency disable_kv_cache_reuse"),
        "extra_llm_api_options": Honoured("--config"),
        "enable_chunked_context": Honoured("--enable-chunked-prefill"),
        **_each(
            "kv_cache_free_gpu_memory_fraction kv_cache_free_gpu_mem_fraction",
            Honoured("--free-memory-fraction"),
        ),
        "tensor_parallel_size": Honoured(),
        **_each("tp tp_size", Honoured("tensor_parallel_size")),
        **_each("pp pp_size", Honoured("pipeline_parallel_size")),
        "ep_size": Honoured("moe_expert_parallel_size"),
        **{name: Honoured(name) for name in ("max_beam_width", "reasoning_parser")},
        "generation_config": Refused("the server always applies them", ("auto",)),
        "kv_cache_dtype": Honoured(),
        "scheduler_policy": Honoured("scheduler_config.capacity_scheduler_policy"),
        "trust_remote_code": Ignored("a checkpoint's code is never run"),
        "tool_parser": Ignored("the chat template tells the format; see --reply-format"),
        "log_level": Ignored("see --verbose"),
        "no_telemetry": Ignored("there is no telemetry"),
        "warmup": Ignored("bench always warms up"),
        "streaming": Ignored("bench always times the first token"),
        "eos_id": Refused("bench never stops early", ("-1",)),
        "beam_width": Refused("bench does not search", ("1",)),
        "modality": Refused("bench runs text"),
        **_each("model model_path", Refused("MODEL is the first argument")),
        **_each("report_json output_json request_json iteration_log", _REPORT),
    },
    "arguments": {
        **_each("disaggregated mm_embedding_serve", Refused("one process serves a whole model")),
        **_each("throughput latency", Refused("use bench MODEL, with --dataset for a workload")),
        "prepare-dataset": Refused("bench makes its own random prompts"),
        "gsm8k": Honoured(),
        **_each(
            "mmlu gpqa_diamond gpqa_main gpqa_extended cnn_dailymail json_mode mmmu longbench_v2",
            Refused("run lm-eval against echoic serve"),
        ),
    },
}
SWITCHES = ("trust_remote_code", "no_telemetry", "streaming")
"""The flags that take no value, among those that the commands do not have."""

_NOT_PLAIN = {
    owner: frozenset(name for name, rule in rules.items() if rule != Honoured())
    for owner, rules in TABLE.items()
}
_warned: set[tuple[str, str]] = set()


def find_rule(owner: str, name: str) -> Rule | None:
    return TABLE[owner].get(name)


def translate(owner: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are left once the rules are applied. Unknown ones stay."""
    if _NOT_PLAIN.get(owner, frozenset()).isdisjoint(given):
        return dict(given)
    kept: dict[str, Any] = {}
    for name, value in given.items():
        match rule := find_rule(owner, name):
            case Honoured(str(renamed)):
                if value is not None:
                    if given.get(renamed) is not None:
                        raise ConfigError(f"{name} and {renamed} are one setting; give only one")
                    kept[renamed] = rule.convert(value)
            case Refused(reason, harmless) if not _is_among(value, (None, *harmless)):
                raise ArgumentError(f"{name} is not supported: {reason}")
            case Ignored(reason) | Refused(reason):
                if value is not None:
                    _warn_once(owner, name, f"{name} has no effect: {reason}")
            case Replaced(values, reason) if _is_among(value, values):
                _warn_once(owner, name, f"{name}={value!r} has no effect: {reason}")
            case _:
                if kept.get(name) is None:
                    kept[name] = value
    return kept


def missing_attribute(owner: object, name: str) -> AttributeError:
    message = f"{type(owner).__name__!r} object has no attribute {name!r}"
    return AttributeError(message + _refusal("attributes", name), name=name, obj=owner)


def route_refusal(path: str) -> str:
    return _refusal("routes", path)


def _refusal(owner: str, name: str) -> str:
    rule = find_rule(owner, name)
    return f": {rule.reason}" if isinstance(rule, Refused) else ""


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    return isinstance(value, str | int | float | dict | None) and value in values


def _warn_once(owner: str, name: str, message: str) -> None:
    if (owner, name) not in _warned:
        _warned.add((owner, name))
        warnings.warn(message, stacklevel=4)
