"""The responses that later requests can name, in memory."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Self

from starlette.requests import Request
from starlette.responses import Response

from echoic.serve.errors import ApiError, unsupported
from echoic.serve.settings import ServerSettings
from echoic.serve.streaming import json_reply, to_json

ROUTE = "/v1/responses"
_OVERHEAD_BYTES = 400  # For the objects around each text.
_GONE = "it was not stored, has been dropped, or has another cache_salt"


@dataclass(frozen=True)
class StoredResponse:
    """All as JSON. It has its whole history, so it needs no other."""

    salt: str | None
    id: str
    history: str
    response: str
    items: dict[str, str]

    @classmethod
    def of(cls, salt: str | None, history: list[Any], response: dict[str, Any]) -> Self:
        items = {item["id"]: to_json(item) for item in response["output"]}
        whole = json.dumps(history + response["output"])
        return cls(salt, response["id"], whole, to_json(response), items)

    @property
    def size(self) -> int:
        texts = self.history, self.response, ascii(self.salt), *self.items.values()
        return sum(len(text) + _OVERHEAD_BYTES for text in texts)


class ResponseStore:
    """Past its size, it drops the least recently used. Any thread may use it."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._responses: OrderedDict[tuple[str | None, str], StoredResponse] = OrderedDict()
        self._owners: dict[tuple[str | None, str], str] = {}
        self._size = 0
        self._lock = threading.RLock()

    def keep(self, stored: StoredResponse) -> None:
        with self._lock:
            self._drop(stored.salt, stored.id)
            if stored.size > self._settings.response_store_size:
                return
            self._responses[stored.salt, stored.id] = stored
            self._owners |= {(stored.salt, item): stored.id for item in stored.items}
            self._size += stored.size
            while self._size > self._settings.response_store_size:
                self._drop(*next(iter(self._responses)))

    def resolve(self, input: Any, previous: str | None, salt: str | None) -> list[Any]:
        """A request's input as whole items, behind those of the previous response."""
        items, size = [], 0
        if previous:
            if (stored := self._find(salt, previous)) is None:
                message = f"previous_response_id {previous!r:.100} is not here: {_GONE}"
                raise ApiError(message, "previous_response_id", code="previous_response_not_found")
            items = json.loads(stored.history)
        for number, item in enumerate(as_items(input)):
            if _is_reference(item):
                size += len(text := self._find_item(salt, str(item.get("id")), f"input.{number}"))
                if size > (limit := self._settings.max_body_size):
                    raise ApiError(f"the items are past the limit of {limit:,} bytes", status=413)
                item = json.loads(text)
            items.append(item)
        return items

    def answer(self, request: Request, id: str, salt: str | None) -> Response:
        """To GET or DELETE."""
        if request.query_params.get("stream", "false").lower() != "false":
            raise unsupported("stream", "a response's events are not stored")
        if (stored := self._find(salt, id)) is None:
            raise ApiError(f"there is no response {id!r:.100}: {_GONE}", status=404)
        if request.method == "GET":
            return Response(stored.response, media_type="application/json")
        self._drop(salt, id)
        return json_reply({"id": id, "object": "response", "deleted": True})

    def _find(self, salt: str | None, id: str) -> StoredResponse | None:
        with self._lock:
            if stored := self._responses.get((salt, id)):
                self._responses.move_to_end((salt, id))
            return stored

    def _find_item(self, salt: str | None, id: str, name: str) -> str:
        if stored := self._find(salt, self._owners.get((salt, id), "")):
            return stored.items[id]
        raise ApiError(
            f"{name} is an item_reference to {id!r:.100}, which is not here: {_GONE}; "
            "set store to false, and the client will send whole items",
            name,
        )

    def _drop(self, salt: str | None, id: str) -> None:
        with self._lock:
            if stored := self._responses.pop((salt, id), None):
                self._size -= stored.size
                for item in stored.items:
                    del self._owners[salt, item]


def _is_reference(item: dict[str, Any]) -> bool:
    given = {key for key, value in item.items() if value is not None}
    return given == {"id"} or item.get("type") == "item_reference"


def as_items(input: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input
