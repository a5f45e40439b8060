"""What an engine needs beyond the usual, if its model embeds or reranks."""

import warnings
from dataclasses import replace

from echoic.config import AutoDecodingConfig, KvCacheConfig
from echoic.engine.arguments import EngineArgs
from echoic.engine.input_processor import InputProcessor
from echoic.engine.pooling.requests import Pooler
from echoic.errors import ConfigError
from echoic.inputs.passages import JUDGES_TASK
from echoic.inputs.tokenizer import Tokenizer
from echoic.loading.recipe import MODULES, Recipe, Task, read_length
from echoic.models.loader import Model
from echoic.models.qwen import Qwen3


def without_pool(args: EngineArgs) -> EngineArgs:
    """For a bidirectional model, which keeps no keys."""
    kv = args.kv_cache_config
    if kv.max_attention_window or kv.sink_token_length:
        raise ConfigError(f"{args.model} sees all of a text, so it takes no window and no sinks")
    unused = {
        "speculative_config": args.speculative_config not in (None, AutoDecodingConfig()),
        "KvCacheConfig.dtype": kv.dtype != "auto",
        "disk_cache_path": kv.disk_cache_path,
        "host_cache_size": kv.host_cache_size,
    }
    for name in filter(unused.get, unused):
        warnings.warn(f"{name} means nothing for {args.model}, which keeps no keys", stacklevel=4)
    least = KvCacheConfig(
        max_tokens=1,
        enable_block_reuse=kv.enable_block_reuse,
        event_buffer_max_size=kv.event_buffer_max_size,
    )
    return replace(args, kv_cache_config=least, speculative_config=None)


def trained_length(model: Model, wanted: int | None, most: int) -> int:
    """The user's `max_seq_len` may go past what an embedder's files state."""
    return wanted or min(most, (model.recipe and read_length(model.source.read_json)) or most)


def make_poolers(model: Model, inputs: InputProcessor, length: int) -> dict[Task, Pooler]:
    config, recipe = model.config, model.recipe
    if not config.is_bidirectional:
        length = min(length, inputs.pool_capacity, inputs.unchunked_limit or length)
    if recipe:
        width = (
            recipe.layers[-1].outputs if recipe.layers else config.hidden_size * len(recipe.modes)
        )
        whole = config.is_bidirectional
        pooler = Pooler(
            inputs=inputs, recipe=recipe, width=width, limit=length, is_bidirectional=whole
        )
        return {recipe.task: pooler}
    if may_judge(model) and inputs.tokenizer and not _has_other_prompt(model, inputs.tokenizer):
        yes, no = map(inputs.tokenizer.token_id, ("yes", "no"))
        if yes is not None and no is not None and max(yes, no) < config.vocab_size:
            judge = Recipe(task="rerank")
            return {
                "rerank": Pooler(
                    inputs=inputs, recipe=judge, width=1, limit=length, answers=(yes, no)
                )
            }
    return {}


def may_judge(model: Model) -> bool:
    """Nothing in its files tells Qwen3-Reranker from the chat model that it was tuned from."""
    return type(model.config) is Qwen3


def _has_other_prompt(model: Model, tokenizer: Tokenizer) -> bool:
    """A cross-encoder of sentence-transformers' has its prompt in its chat template."""
    is_cross_encoder = "LogitScore" in str(model.source.read_json(MODULES, fetch=False))
    return is_cross_encoder and JUDGES_TASK not in tokenizer.chat_templates.get("default", "")
