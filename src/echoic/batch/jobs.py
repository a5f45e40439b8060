"""Requests as the rows of a batch job."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol

from echoic.batch.rows import (
    CHAT_KEYS,
    OWN_KEYS,
    PROMPT_KEYS,
    as_meant,
    is_openai_request,
    server_keys,
)
from echoic.errors import ConfigError, EngineError, RequestError
from echoic.llm import LLM, client_of
from echoic.lora import LoRARequest
from echoic.outputs import CompletionOutput, RequestOutput
from echoic.sampling_params import SamplingParams
from echoic.serve.spellings import respelled, with_own_neutrals

if TYPE_CHECKING:
    from echoic.batch.routes import Start
    from echoic.chat.tools import ToolUse

_PYTHON_ONLY = ("logits_processor", "return_generation_logits", "return_context_logits")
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
    flags: dict[str, Any] = field(default_factory=dict)
    """The sampling fields that the user set. OpenAI's rows get these, and not `params`."""

    def submit(self, fields: dict[str, Any], *, streaming: bool = False) -> RequestOutput:
        fields = respelled(as_meant(fields), OWN_KEYS)
        if named := [key for key in _PYTHON_ONLY if fields.get(key)]:
            raise RequestError(f"{named[0]} works only in the Python API")
        own = {key: v for key, v in fields.items() if key in SamplingParams.__dataclass_fields__}
        prompt, sampling, tool_use = self._read(fields)
        client = client_of(self.llm)
        requests = client.prepare(
            [
                prompt
                | {"mm_processor_kwargs": fields.get("mm_processor_kwargs", self.processor_options)}
            ],
            self.params.replace(**with_own_neutrals(own) | sampling),
            [fields.get("cache_salt", self.salt)],
            [fields.get("kv_cache_retention_config")],
            streaming=streaming,
            tool_use=tool_use,
            adapters=self.lora and client.load_adapter(self.lora),
        )
        client.submit(requests)
        return requests[0].output

    def _read(
        self, fields: dict[str, Any]
    ) -> "tuple[dict[str, Any], dict[str, Any], ToolUse | None]":
        """The prompt, further sampling fields, and how the reply is parsed, if it is."""
        keys = [key for key in PROMPT_KEYS if key in fields]
        if len(keys) != 1:
            raise RequestError(f"a request needs exactly one of {', '.join(PROMPT_KEYS)}")
        key, value = keys[0], fields[keys[0]]
        media = fields.get("multi_modal_data") or self.media
        if key == "messages" and media:
            raise RequestError("with messages, pictures go in their content parts")
        raw = self.raw or self.llm.is_encoder_decoder  # Those have no chat template.
        if key == "prompt" and not raw and value != "":
            key, value = "messages", [user_message(value, media)]
            if self.llm.tokenizer and not self.llm.tokenizer.chat_templates:
                raise RequestError("the model has no chat template; use --raw")
        others = fields.keys() - OWN_KEYS
        is_plain = not (fields.get("tools") or (others and others & server_keys()))
        if key == "messages":
            if self.system is not None and isinstance(value, list):
                value = [{"role": "system", "content": self.system}, *value]
            return self._read_chat(fields, value, is_plain)
        if (chat := [key for key in CHAT_KEYS if fields.get(key)]) or self.system is not None:
            raise RequestError(f"{chat[0] if chat else '--system'} needs the chat template")
        if is_plain:
            return {key: value, "multi_modal_data": media}, {}, None
        from echoic.batch.server_fields import read_completion_fields

        return {key: value, "multi_modal_data": media}, read_completion_fields(fields), None

    def _read_chat(
        self, fields: dict[str, Any], messages: Any, is_plain: bool
    ) -> "tuple[dict[str, Any], dict[str, Any], ToolUse | None]":
        sampling = {"add_special_tokens": False}  # The template puts them in.
        if is_plain:
            variables = fields.get("chat_template_kwargs") or None
            return self.llm.chat_prompt(messages, chat_template_kwargs=variables), sampling, None
        from echoic.batch.server_fields import read_chat_fields
        from echoic.chat.templates import find_template

        chat = read_chat_fields(fields, messages)
        template = find_template(self.llm.tokenizer, chat.options, self.llm.args.reply_format)
        prompt = template.prompt(messages, chat.options, None)
        return prompt, sampling | chat.sampling, chat.tool_use(template)

    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """Yields each as it ends. A bad job fails alone."""
        done: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        in_flight = 0

        def collect(leave: int) -> Iterator[Outcome]:
            nonlocal in_flight
            while in_flight > leave or not done.empty():
                (place, ended), in_flight = done.get(), in_flight - 1
                yield place, ended.result() if isinstance(ended, Future) else _describe(ended)

        with ExitStack() as stack:
            routes = cache(partial(self._open_routes, stack))
            check = cache(partial(check_generates, self.llm, self.lora))
            for place, fields in jobs:
                start: Any = self.submit
                if is_openai_request(fields):
                    start = routes()
                else:
                    check()
                try:
                    if isinstance(fields, str):
                        raise RequestError(fields)
                    start(fields).add_done_callback(lambda own, n=place: done.put((n, own)))
                except (RequestError, ConfigError) as error:
                    yield place, {"error": str(error)}
                    continue
                in_flight += 1
                yield from collect(leave=_MOST_IN_FLIGHT)
            yield from collect(leave=0)

    def _open_routes(self, stack: ExitStack) -> "Start":
        from echoic.batch.routes import open_routes

        if self.raw or self.system is not None or self.media or self.processor_options:
            raise ConfigError(
                "--raw, --system, pictures and their options apply only to plain rows, and not to "
                "those in OpenAI's Batch format"
            )
        return stack.enter_context(open_routes(self.llm, self.lora, self.flags, self.salt))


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
    if isinstance(output.error, EngineError):
        raise output.error
    if output.error:
        return {"error": str(output.error)}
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
    for key in (
        "cumulative_logprob",
        "logprobs",
        "prompt_logprobs",
        "content",
        "reasoning_content",
    ):
        if fields[key] is not None:
            described[key] = fields[key]
    if choice.tool_calls:
        described["tool_calls"] = fields["tool_calls"]
    return described
