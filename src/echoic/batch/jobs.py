"""Requests as the rows of a batch job."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from queue import SimpleQueue
from typing import Any, Protocol

from echoic.errors import ConfigError, EngineError, RequestError
from echoic.llm import LLM, client_of
from echoic.lora import LoRARequest
from echoic.outputs import CompletionOutput, RequestOutput
from echoic.sampling_params import SamplingParams

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
_CHAT_KEYS = ("tools", "chat_template_kwargs")
_PYTHON_ONLY = ("logits_processor", "return_generation_logits", "return_context_logits")
KEYS = {
    *_PROMPT_KEYS,
    *_CHAT_KEYS,
    "id",
    "cache_salt",
    "kv_cache_retention_config",
    "multi_modal_data",
    "mm_processor_kwargs",
    *SamplingParams.__dataclass_fields__,
}
_MOST_IN_FLIGHT = 512

Job = tuple[int, dict[str, Any] | str]
"""A row's place, and its fields or what is wrong with it."""
Outcome = tuple[int, dict[str, Any]]


class JobRunner(Protocol):
    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]: ...


@dataclass(frozen=True)
class Submitter:
    """Starts requests from their fields, with the command's flags as defaults."""

    llm: LLM
    params: SamplingParams
    raw: bool = False
    system: str | None = None
    salt: str | None = None
    media: dict[str, list[Any]] = field(default_factory=dict)
    processor_options: dict[str, Any] | None = None
    lora: LoRARequest | None = None

    def submit(self, fields: dict[str, Any], *, streaming: bool = False) -> RequestOutput:
        keys = [key for key in _PROMPT_KEYS if fields.get(key) is not None]
        if len(keys) != 1:
            raise RequestError(f"a request needs exactly one of {', '.join(_PROMPT_KEYS)}")
        if named := [key for key in _PYTHON_ONLY if fields.get(key)]:
            raise RequestError(f"{named[0]} works only in the Python API")
        own = {key: v for key, v in fields.items() if key in SamplingParams.__dataclass_fields__}
        chat = {key: fields[key] for key in _CHAT_KEYS if fields.get(key)}
        key, value = keys[0], fields[keys[0]]
        media = fields.get("multi_modal_data") or self.media
        if key == "messages" and media:
            raise RequestError("with messages, pictures go in their content parts")
        raw = self.raw or self.llm.is_encoder_decoder  # Those have no chat template.
        if key == "prompt" and not raw and value != "":
            key, value = "messages", [user_message(value, media)]
            if self.llm.tokenizer and not self.llm.tokenizer.chat_templates:
                raise RequestError("the model has no chat template; use --raw")
        if key == "messages":
            if self.system is not None and isinstance(value, list):
                value = [{"role": "system", "content": self.system}, *value]
            prompt = self.llm.chat_prompt(value, **chat)
            own["add_special_tokens"] = False
        elif chat or self.system is not None:
            raise RequestError(f"{next(iter(chat), '--system')} needs the chat template")
        else:
            prompt = {key: value, "multi_modal_data": media}
        return self.llm.generate_async(
            prompt
            | {"mm_processor_kwargs": fields.get("mm_processor_kwargs", self.processor_options)},
            self.params.replace(**own),
            streaming=streaming,
            lora_request=self.lora,
            kv_cache_retention_config=fields.get("kv_cache_retention_config"),
            cache_salt=self.salt if fields.get("cache_salt") is None else fields["cache_salt"],
        )

    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """Yields each as it ends. A bad job fails alone."""
        check_generates(self.llm, self.lora)
        done: SimpleQueue[RequestOutput] = SimpleQueue()
        places: dict[int, int] = {}

        def collect(leave: int) -> Iterator[Outcome]:
            while len(places) > leave or not done.empty():
                output = done.get()
                if isinstance(output.error, EngineError):
                    raise output.error
                described = {"error": str(output.error)} if output.error else _describe(output)
                yield places.pop(output.request_id), described

        for place, fields in jobs:
            try:
                if isinstance(fields, str):
                    raise RequestError(fields)
                output = self.submit(fields)
            except (RequestError, ConfigError) as error:
                yield place, {"error": str(error)}
                continue
            places[output.request_id] = place
            output.add_done_callback(done.put)
            yield from collect(leave=_MOST_IN_FLIGHT)
        yield from collect(leave=0)


def check_generates(llm: LLM, lora: LoRARequest | None) -> None:
    """Finds at the start what would fail every request."""
    client_of(llm).info.check_task("generate")
    if lora:
        client_of(llm).load_adapter(lora)


def user_message(text: Any, media: Any) -> dict[str, Any]:
    """The pictures come first, so that another question about them hits the cache."""
    if not media:
        return {"role": "user", "content": text}
    if not isinstance(media, dict):
        raise RequestError("multi_modal_data must be a dict")
    parts = [
        {"type": kind, kind: source}
        for kind, sources in media.items()
        for source in (sources if isinstance(sources, list) else [sources])
    ]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _describe(output: RequestOutput) -> dict[str, Any]:
    choices = [_describe_choice(choice) for choice in output.outputs]
    described = choices[0] | {
        "prompt_tokens": len(output.prompt_token_ids),
        "cached_tokens": output.cached_tokens,
    }
    if output.seed is not None:
        described["seed"] = output.seed
    return described | ({"outputs": choices} if len(choices) > 1 else {})


def _describe_choice(choice: CompletionOutput) -> dict[str, Any]:
    fields = asdict(choice)
    described = {key: fields[key] for key in ("text", "token_ids", "finish_reason", "stop_reason")}
    for key in ("cumulative_logprob", "logprobs", "prompt_logprobs"):
        if fields[key] is not None:
            described[key] = fields[key]
    return described


def without_nulls(value: Any) -> Any:
    """In a table, null is how a row leaves out a field that another has."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
