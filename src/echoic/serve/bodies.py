"""From a body's bytes to its checked fields. Its limits come before the work."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from echoic.serve.errors import ApiError, invalid, logger
from echoic.serve.settings import MAX_JSON_DEPTH, MAX_JSON_PARTS, MAX_JSON_VALUES

Model = TypeVar("Model", bound=BaseModel)

_SMALL_BYTES = 32 << 10  # Read sooner than a thread is woken.
_WINDOW_BYTES = 1 << 18


def parse_json(data: bytes) -> Any:
    _check_size(data)
    too_deep = ApiError(f"the body nests deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (nested := [item for item in level if type(item) in (dict, list)]):
            return value
        level = [v for item in nested for v in (item.values() if type(item) is dict else item)]
    raise too_deep


def validate(kind: type[Model], fields: Any) -> Model:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise invalid(error.errors(include_url=False)) from None


def _check_size(data: bytes) -> None:
    """Parsing holds up every other thread, and takes up to 30 times the memory of the bytes."""
    if len(data) <= MAX_JSON_PARTS:
        return
    values = parts = in_string = 0
    rest = b""
    for start in range(0, len(data), _WINDOW_BYTES):
        window = (rest + data[start : start + _WINDOW_BYTES]).replace(b"\\\\", b"")
        rest, pieces = b"\\" * window.endswith(b"\\"), window.replace(b'\\"', b"").split(b'"')
        marks = b"".join(pieces[in_string::2])
        in_string ^= (len(pieces) - 1) % 2
        values += marks.count(b",")
        parts += sum(map(marks.count, (b"{", b"[", b":")))
        if parts > MAX_JSON_PARTS:
            raise ApiError(
                f"the body is past the limit of {MAX_JSON_PARTS:,} objects, lists and keys"
            )
        if values > MAX_JSON_VALUES:
            raise ApiError(f"the body is past the limit of {MAX_JSON_VALUES:,} values")


class _CheckedRequest(Request):
    kind: Any = None

    async def json(self) -> Any:
        """The route's own model, which FastAPI then takes as it is."""
        data = await self.body()
        is_small = len(data) <= _SMALL_BYTES
        return self._read(data) if is_small else await asyncio.to_thread(self._read, data)

    def _read(self, data: bytes) -> Any:
        value = parse_json(data)
        if self.scope.get("log_body"):
            logger.info("%s %.10000a", self.url.path, value)
        return validate(self.kind, value)


class CheckedRoute(APIRoute):
    """Its JSON is bounded, and is read off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            own = _CheckedRequest(request.scope, request.receive)
            own.kind = self.body_field and self.body_field.field_info.annotation
            return await handle(own)

        return checked
