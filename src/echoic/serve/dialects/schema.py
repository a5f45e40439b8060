"""The bodies of requests, and what becomes of the fields that they do not list."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from echoic.errors import RequestError
from echoic.sampling_params import MAX_LOGPROBS
from echoic.serve.errors import ApiError, log_once, unsupported
from echoic.serve.settings import MAX_CHOICES, MAX_MESSAGES, MAX_SEQUENCES, MAX_STOP_STRINGS
from echoic.serve.spellings import respelled

Neutral = Mapping[str, tuple[Any, ...]]
"""Fields that are known but unsupported, each with the values that ask for nothing."""

HINTS = (
    "user",
    "metadata",
    "store",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "reasoning_effort",
    "reasoning",
    "verbosity",
    "parsed",  # The `openai` client adds this to a message.
    "safety_identifier",
    "client_metadata",
    "include_obfuscation",
    "cache_control",
)
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
"""An error for each entry would take far more memory than the body."""
Count = Annotated[int, Field(ge=0)]
Limit = Annotated[Count | None, BeforeValidator(lambda given: None if given == -1 else given)]
"""llama.cpp's clients write -1 for none."""
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Strings = Annotated[Many[str], Field(max_length=MAX_STOP_STRINGS)]
Salt = Annotated[str, Field(min_length=1, max_length=1024)]


def sort_out(fields: Mapping[str, Any], refused: Neutral) -> None:
    """Deals with fields that nothing reads."""
    for name, value in fields.items():
        if name in refused:
            if value not in (None, *refused[name]):
                raise unsupported(name)
        elif name not in HINTS:
            log_once(f"ignoring the unknown field {name!r}")


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    refused: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _sort_out(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        try:
            data = respelled(data, cls.model_fields)
        except RequestError as error:  # pydantic would take it for its own.
            raise ApiError(str(error)) from None
        sort_out({k: v for k, v in data.items() if k not in cls.model_fields}, cls.refused)
        return {k: v for k, v in data.items() if k in cls.model_fields and v is not None}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool | None = None


class Sampling(Body):
    """Fields that have the same name and meaning in `SamplingParams`."""

    max_tokens: Limit = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    n: Choices = 1
    best_of: Choices | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | int | Literal["never"] | None = None
    stop: str | Strings | None = None
    stop_token_ids: Many[Count] | None = None
    include_stop_str_in_output: bool | None = None
    bad: str | Strings | None = None
    bad_token_ids: Annotated[Many[Count | Many[Count]], Field(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    end_id: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    prompt_ignore_length: Count | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=256)] | None = None
    logit_bias: dict[str, float] | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    guided_decoding: dict[str, Any] | None = None


_REFUSED_EVERYWHERE: Neutral = {
    "service_tier": ("auto", "default"),
    "moderation": (),
    "prompt_logprobs": (),
    "logits_processor": (),
    "return_context_logits": (False,),
    "return_generation_logits": (False,),
    "detokenize": (True,),
    "spaces_between_special_tokens": (True,),
    "lora_request": (),
    "priority": (0,),
    "disaggregated_params": (),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_grammar", "guided_choice"), ()),
    **dict.fromkeys(("structured_outputs", "structural_tag", "stop_regex", "choice"), ("", [])),
    **dict.fromkeys(("allowed_token_ids", "banned_tokens", "grammar_triggers"), ([],)),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "sampling_params"), ([], {})),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens"), (-1,)),
    **dict.fromkeys(("t_max_predict_ms", "max_time", "n_indent"), (0, -1)),
    **dict.fromkeys(("guided_whitespace_pattern", "grammar_lazy"), ("", False)),
}


class TextRequest(Sampling):
    """What all text routes take."""

    model: str | None = None
    stream: bool = False
    cache_salt: Salt | None = None
    kv_cache_retention_config: dict[str, Any] | None = None


class GenerationRequest(TextRequest):
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: dict[str, Any] | None = None


class CompletionRequest(GenerationRequest):
    refused = {**_REFUSED_EVERYWHERE, "suffix": ("",), "prompt_embeds": ()}
    prompt: (
        str
        | Many[int]
        | Annotated[Many[str], Field(max_length=MAX_SEQUENCES)]
        | Annotated[Many[Many[int]], Field(max_length=MAX_SEQUENCES)]
    )
    echo: bool = False
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    prompt_logprobs_start: Count | None = None


class Message(Body):
    refused = {"audio": (), "function_call": (), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[dict[str, Any]] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    thinking: Any = None
    tool_calls: Many[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class Templating(Body):
    tools: Many[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: Any = None
    reasoning: Any = None
    thinking: Any = None


class ChatRequest(GenerationRequest, Templating):
    refused = {
        **_REFUSED_EVERYWHERE,
        "audio": (),
        "modalities": (["text"],),
        "prediction": (),
        "web_search_options": (),
        "functions": ([],),
        "function_call": ("none",),
        "chat_template": (),
        "documents": ([],),
    }
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Limit = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tool_choice: Literal["auto", "none", "required", "any"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True


class ResponsesRequest(TextRequest):
    refused = {
        **_REFUSED_EVERYWHERE,
        **dict.fromkeys(("conversation", "prompt", "max_tool_calls"), ()),
        **dict.fromkeys(("access_programs", "background_options", "storage_routing"), ({},)),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "context_management": ([],),
    }
    input: str | Annotated[Many[dict[str, Any]], Field(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    reasoning: dict[str, Any] | None = None
    stream_options: StreamOptions = StreamOptions()
    max_output_tokens: Limit = None
    text: dict[str, Any] | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include: Many[str] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def _refuse_each_others_fields(*bodies: type[Body]) -> None:
    """A limit or a format that is spelled for another route must not pass as unknown."""
    known: Neutral = {
        name: (field.default, [], {})
        for body in bodies
        for name, field in body.model_fields.items()
        if name not in (*HINTS, "thinking")
    }
    plain = {"response_format": ({"type": "text"},), "tool_choice": ("auto", "none")}
    for body in bodies:
        body.refused = {**known, **plain, **body.refused}


_refuse_each_others_fields(CompletionRequest, ChatRequest, ResponsesRequest)


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[dict[str, Any]]


class MessagesRequest(TextRequest):
    refused = {
        **_REFUSED_EVERYWHERE,
        **dict.fromkeys(("container", "mcp_servers"), ([],)),
        **dict.fromkeys(("response_format", "max_completion_tokens", "max_output_tokens"), ()),
        "service_tier": ("auto", "standard_only"),
        "compaction": (),
        "thread": ({"type": "create"},),  # To continue one, a client sends only the last turn.
    }
    messages: Annotated[Many[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Many[dict[str, Any]] | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None
    stop_sequences: Strings | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class TokenizeRequest(Templating):
    refused = {"chat_template": ()}
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[Many[Message], Field(max_length=MAX_MESSAGES)] | None = None
    add_special_tokens: bool | None = None
