"""What the fields of a row may be, and how tables spell their values."""

from functools import cache
from typing import Any

from echoic.batch.csv_rows import Columns
from echoic.sampling_params import SamplingParams
from echoic.serve.spellings import OTHER_NAMES

PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
CHAT_KEYS = ("tools", "chat_template_kwargs")
OWN_KEYS = {
    *PROMPT_KEYS,
    *CHAT_KEYS,
    "id",
    "cache_salt",
    "kv_cache_retention_config",
    "multi_modal_data",
    "mm_processor_kwargs",
    *SamplingParams.__dataclass_fields__,
}
"""Those that the Python API has too."""

_OPENAI_KEYS = ("custom_id", "method", "url", "body")
_TEXT_KEYS = (
    "prompt",
    "id",
    "cache_salt",
    "custom_id",
    "method",
    "url",
    "grammar",
    "regex",
    "ebnf",
)
_ID_LISTS = ("prompt", "prompt_token_ids", "stop_token_ids", "bad_token_ids")
_FLAGS = {
    *(name for name, field in SamplingParams.__dataclass_fields__.items() if field.type is bool),
    *("parallel_tool_calls", "add_generation_prompt", "continue_final_message", "thinking"),
    *("stream", "echo", "return_token_ids", "truncate"),
}
_COMMON_COLUMNS = ("model", "text", "input", "instructions", "include")


@cache
def server_keys() -> set[str]:
    """The other fields of a chat or a completion, which the server's own code reads or refuses."""
    from echoic.serve.dialects.schema import ChatRequest, CompletionRequest

    bodies = ChatRequest, CompletionRequest
    known = {name for body in bodies for name in (*body.model_fields, *body.refused)}
    return known - OWN_KEYS - {*_COMMON_COLUMNS}


def all_keys() -> set[str]:
    return {*OWN_KEYS, *server_keys(), *OTHER_NAMES, *_OPENAI_KEYS}


def columns() -> Columns:
    return Columns((*PROMPT_KEYS, "custom_id"), _TEXT_KEYS, all_keys() - {*_TEXT_KEYS})


def as_meant(fields: dict[str, Any]) -> dict[str, Any]:
    """In a column with gaps, pandas has null or NaN for each, and floats for integers and flags."""
    found = {}
    for name, value in fields.items():
        if name in _FLAGS and type(value) in (int, float) and value in (0, 1):
            found[name] = bool(value)
        elif value is not None and not (isinstance(value, float) and value != value):
            found[name] = _whole(value) if name in _ID_LISTS or type(value) is float else value
    return found


def _whole(value: Any) -> Any:
    if type(value) is list:
        return list(map(_whole, value))
    is_exact = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_exact else value


def without_nulls(value: Any) -> Any:
    """In a table, null is how a row leaves out a field that another has."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_openai_request(fields: dict[str, Any] | str) -> bool:
    """Whether it is in OpenAI's Batch format. Any row with a prompt of its own is a plain one."""
    if isinstance(fields, str) or any(fields.get(key) is not None for key in PROMPT_KEYS):
        return False
    return sum(fields.get(key) is not None for key in ("custom_id", "url", "body")) >= 2


def openai_result(number: int, fields: dict[str, Any], described: dict[str, Any]) -> dict[str, Any]:
    error = described.get("error")
    return {
        "id": f"batch_req_{number}",
        "custom_id": fields.get("custom_id"),
        "response": described.get("response"),
        "error": error and {"code": described.get("code") or "invalid_request", "message": error},
    }
