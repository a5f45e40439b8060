"""Errors in OpenAI's shape."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from echoic.errors import EchoicError, EngineError, PromptTooLongError

logger = logging.getLogger("echoic.serve")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 2000
_MOST_REMEMBERED = 1000
_logged: set[str] = set()


class ApiError(HTTPException):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], headers)
        self.param, self.code = param, code

    @property
    def body(self) -> dict[str, Any]:
        status = self.status_code
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        fields = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}


def unsupported(name: str, reason: str = "") -> ApiError:
    message = f"{name} is not supported" + f": {reason}" * bool(reason)
    return ApiError(message, name, code="unsupported_parameter")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code, headers=error.headers)
    if isinstance(error, RequestValidationError):
        return invalid([own | {"loc": own["loc"][1:]} for own in error.errors()])
    if isinstance(error, PromptTooLongError):
        too_long = ApiError(str(error), code="context_length_exceeded")
        too_long.__cause__ = error  # Another dialect needs its numbers.
        return too_long
    if isinstance(error, EngineError):
        return ApiError(str(error), status=503, code="engine_unavailable")
    if isinstance(error, EchoicError):
        return ApiError(str(error))
    logger.error("a request has failed", exc_info=error)
    return ApiError(f"the server has failed with {type(error).__name__}", status=500)


def invalid(problems: Sequence[Any]) -> ApiError:
    """From pydantic's errors."""
    # Of a union's branches, the one that was meant has hit a limit, or else has got furthest.
    own = (p for p in problems if p["loc"][:1] == problems[0]["loc"][:1])
    problem = max(own, key=lambda p: (p["type"] == "too_long", len(p["loc"])))
    path = [str(part) for part in problem["loc"] if "[" not in str(part)]
    name = ".".join(part for part in path if part not in ("str", "int", "bool"))
    if not name and isinstance(problem.get("input"), bytes):
        return ApiError("send the body with Content-Type: application/json", status=415)
    if problem["type"] == "too_long":
        count, limit = len(problem["input"]), problem["ctx"]["max_length"]
        return ApiError(f"{name}: {count:,} entries are past the limit of {limit:,}", name)
    return ApiError(f"{name or 'the body'}: {problem['msg']}", name or None)


def log_once(message: str) -> None:
    """Clients choose part of the text, so it is cut, escaped and remembered within bounds."""
    message = message[:300].encode("unicode_escape").decode()
    if message not in _logged and len(_logged) < _MOST_REMEMBERED:
        _logged.add(message)
        logger.warning("%s", message)
