"""What the ingress reads of a body. It leaves a bad one for a replica to refuse."""

import json
from contextlib import suppress

from echoic.cluster.prefixes import blocks_of_body, blocks_of_fields
from echoic.errors import EchoicError
from echoic.serve.bodies import parse_json
from echoic.serve.dialects.schema import ResponsesRequest, TextRequest
from echoic.serve.dialects.table import Dialect
from echoic.serve.errors import ApiError
from echoic.serve.response_store import ResponseStore, as_items


def read_body(
    dialect: Dialect, content_type: str, data: bytes, store: ResponseStore
) -> tuple[bytes, list[int]]:
    """The body with the stored items that it names, and its blocks, which no dialect changes."""
    body = None
    with suppress(ValueError, RecursionError, ApiError):
        body = dialect.body and dialect.body.model_validate(fields := parse_json(data))
    if isinstance(body, ResponsesRequest):
        given = as_items(body.input)
        body.input = store.resolve(given, body.previous_response_id, body.cache_salt)
        if body.input != given:
            data = json.dumps(fields | {"input": body.input}).encode()
    with suppress(ApiError, EchoicError, RecursionError):
        if isinstance(body, TextRequest) and dialect.read:
            chat, root = dialect.read(body), {"model": body.model, "cache_salt": body.cache_salt}
            prompt = {"tools": chat.options.tools, "messages": chat.messages}
            return data, blocks_of_fields(root | prompt)
    return data, blocks_of_body(content_type, data)
