"""`/v1/embeddings`, as OpenAI has it, and `/v1/rerank`, as Jina has it."""

import asyncio
import base64
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from echoic.graph.weights import Floats
from echoic.llm import client_of
from echoic.loading.recipe import Task
from echoic.serve.dialects.schema import Body, Many, Salt
from echoic.serve.generation import Service, running
from echoic.serve.settings import MAX_TEXTS
from echoic.serve.streaming import json_reply

_FEW = Field(min_length=1, max_length=MAX_TEXTS)


class PoolingRequest(Body):
    refused = dict.fromkeys(("truncate_prompt_tokens", "max_tokens_per_doc", "lora_request"), ())
    model: str | None = None
    truncate: bool = False
    cache_salt: Salt | None = None


class EmbeddingRequest(PoolingRequest):
    input: (
        str
        | Annotated[Many[int], Field(min_length=1)]
        | Annotated[Many[str], _FEW]
        | Annotated[Many[Many[int]], _FEW]
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    prompt: str | None = None


class Document(Body):
    text: str


class RerankRequest(PoolingRequest):
    query: str
    documents: Annotated[Many[str | Document], _FEW]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    instruction: str | None = None


async def embed(service: Service, body: EmbeddingRequest) -> Response:
    options = body.model_dump(include={"dimensions", "prompt_name", "prompt"})
    vectors, fields = await _run(service, body, "embed", body.input, **options)

    def written(row: Floats) -> Any:
        is_text = body.encoding_format == "base64"
        return base64.b64encode(row.astype("<f4").data).decode() if is_text else row.tolist()

    def reply() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": partial(written, row)}
            for index, row in enumerate(vectors)
        ]
        return json_reply({"object": "list", "data": data} | fields)

    return await asyncio.to_thread(reply)


async def rerank(service: Service, body: RerankRequest) -> Response:
    texts = [own if isinstance(own, str) else own.text for own in body.documents]
    found, fields = await _run(
        service, body, "rerank", body.query, texts, instruction=body.instruction
    )
    scores = found.ravel().tolist()
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    ]
    return json_reply({"results": results} | fields)


async def _run(
    service: Service, body: PoolingRequest, task: Task, *inputs: Any, **options: Any
) -> tuple[Floats, dict[str, Any]]:
    """The vectors, and the fields that both replies have."""
    model = await service.models.open(body.model, task)
    options |= {"truncate": body.truncate, "cache_salt": body.cache_salt}
    call = await asyncio.to_thread(client_of(model.llm).prepare_pooling, task, *inputs, **options)
    outputs = [request.output for request in call.requests]
    with running(service, model, call.requests):
        for output in outputs:
            await output.aresult()
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    details = {"cached_tokens": sum(output.cached_tokens for output in outputs)}
    return await asyncio.to_thread(call.result), {
        "model": body.model or model.names[0],
        "system_fingerprint": model.fingerprint,
        "usage": {
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "prompt_tokens_details": details,
        },
    }
