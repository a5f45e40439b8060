"""What the guard and a cluster's ingress know of each route's dialect."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from starlette.responses import Response

from echoic.serve.conversation import ChatInput, Json
from echoic.serve.dialects import chat, message_events, messages, responses
from echoic.serve.dialects.schema import Body, ChatRequest, MessagesRequest, ResponsesRequest
from echoic.serve.errors import ApiError, as_api_error
from echoic.serve.streaming import COMMENT, error_chunk, named_event


@dataclass(frozen=True)
class Dialect:
    """The defaults are OpenAI's."""

    body: type[Body] | None = None
    read: Callable[[Any], ChatInput] | None = None
    """From such a body, if it is a chat's."""
    error_body: Callable[[ApiError], Json] = attrgetter("body")
    error_event: Callable[[ApiError, int], str] = lambda error, _: error_chunk(error)
    """Ends a stream that has had so many events."""
    keep_alive: str = COMMENT

    def error_response(self, error: Exception) -> Response:
        own = as_api_error(error)
        body = json.dumps(self.error_body(own))
        return Response(body, own.status_code, own.headers, "application/json")


def _response_error(error: ApiError, number: int) -> str:
    return named_event("error", **error.body["error"] | {"sequence_number": number} | error.body)


_ANTHROPIC = Dialect(
    MessagesRequest,
    messages.read,
    message_events.error_body,
    lambda error, _: message_events.error_event(error),
    message_events.PING,
)
_DIALECTS = {
    "/v1/chat/completions": Dialect(ChatRequest, chat.read),
    "/v1/responses": Dialect(ResponsesRequest, responses.read, error_event=_response_error),
    "/v1/messages": _ANTHROPIC,
}


def dialect_of(path: str) -> Dialect:
    return next((own for route, own in _DIALECTS.items() if path.startswith(route)), Dialect())
