"""One call's list of prompts: making its requests, and waiting for them, in the caller's thread."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from echoic.engine.input_processor import InputProcessor
from echoic.engine.request import Request, RequestSpec
from echoic.errors import ArgumentError, ConfigError, RequestError
from echoic.graph.adapters import Adapter
from echoic.inputs.prompts import Prompt
from echoic.outputs import RequestOutput
from echoic.retention import KvCacheRetentionConfig
from echoic.sampling_params import SamplingParams
from echoic.settings.patience import check_wanted
from echoic.settings.validation import check_flag

if TYPE_CHECKING:
    from echoic.chat.tools import ToolUse

Params = SamplingParams | Sequence[SamplingParams | None] | None
Retentions = KvCacheRetentionConfig | Mapping[str, Any] | Sequence[Any] | None
Salts = str | Sequence[str | None] | None


def prepare_requests(
    input_processor: InputProcessor,
    make_request: Callable[[str | None, RequestSpec], Request],
    prompts: Sequence[Prompt],
    params: Params,
    salts: Salts,
    retentions: Retentions,
    *,
    streaming: bool,
    tool_use: "ToolUse | Sequence[ToolUse] | None" = None,
    adapters: Adapter | Sequence[Adapter | None] | None = None,
    limit: Callable[[RequestSpec], RequestSpec] = lambda spec: spec,
    **overrides: Any,
) -> list[Request]:
    """`overrides` are sampling fields that win over the caller's. `limit` may refuse or shorten
    each request, before it takes memory."""
    check_flag("streaming", streaming)
    each_params = _one_each("sampling_params", params, len(prompts))
    each_salt = _one_each("cache_salt", salts, len(prompts))
    each_retention = _one_each("kv_cache_retention_config", retentions, len(prompts))
    each_use = _one_each("tool_use", tool_use, len(prompts))
    each_adapter = _one_each("lora_request", adapters, len(prompts))
    # The caller may change the originals.
    copies: dict[int, tuple[SamplingParams, SamplingParams]] = {}
    requests = []
    for number, (prompt, own, salt, retention, use, adapter) in enumerate(
        zip(prompts, each_params, each_salt, each_retention, each_use, each_adapter, strict=True)
    ):
        check_wanted()
        with naming_input(number if len(prompts) > 1 else None):
            if id(own) not in copies:
                given = SamplingParams.coerce("sampling_params", own).replace(**overrides)
                check = input_processor.check_grammar
                copies[id(own)] = given, use.constrain(given, check) if use else given
            given, constrained = copies[id(own)]
            text, spec = input_processor.accept(prompt, constrained, salt, streaming)
            spec = limit(replace(spec, adapter=adapter) if adapter else spec)
            if retention is not None:
                wishes = KvCacheRetentionConfig.coerce("kv_cache_retention_config", retention)
                spec = replace(spec, retention=wishes.for_prompt(len(spec.prompt)))
        requests.append(make_request(text, _as_chat(spec, use, text or "", given) if use else spec))
        for choice in requests[-1].output.outputs if use else ():
            choice._parse = use.parser(text or "", given)
    return requests


def _as_chat(spec: RequestSpec, use: "ToolUse", prompt: str, given: SamplingParams) -> RequestSpec:
    has_own_ends = given.ignore_eos or given.end_id is not None
    return replace(
        spec,
        decode=use.decode if spec.decode and given.skip_special_tokens else spec.decode,
        end_ids=spec.end_ids if has_own_ends else spec.end_ids | use.end_ids,
        answer_start=use.answer_start(prompt, given),
    )


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ArgumentError(f"{name} has {len(value)} entries for {count} prompts")
    return value


@contextmanager
def naming_input(number: int | None) -> Iterator[None]:
    try:
        yield
    except (RequestError, ConfigError) as error:
        if number is not None:
            error.args = (f"input {number}: {error}",)
        raise


def wait_for_all(outputs: list[RequestOutput], show_progress: bool) -> None:
    """The first error is raised only once all have ended, and carries every result."""
    done: SimpleQueue[RequestOutput] = SimpleQueue()
    try:
        for output in outputs:
            output._refuse_deadlock()
            output.add_done_callback(done.put)
        turns: Any = range(len(outputs))
        if show_progress and os.isatty(2):
            from tqdm import tqdm

            turns = tqdm(turns, desc="Requests", leave=False)
        for _ in turns:
            done.get()
    except BaseException:
        for output in outputs:
            output.abort()
        raise
    for number, output in enumerate(outputs):
        if isinstance(output.error, RequestError):
            output.error.outputs = outputs
        with naming_input(number if len(outputs) > 1 else None):
            output.result()
