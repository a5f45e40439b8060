"""The routes."""

import asyncio
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from echoic import __version__
from echoic.errors import EchoicError
from echoic.llm import client_of
from echoic.serve import audio, page, pooling
from echoic.serve.auth_and_limits import AuthAndLimits
from echoic.serve.bodies import CheckedRoute
from echoic.serve.dialects import chat, completions, messages, responses
from echoic.serve.dialects.schema import (
    ChatRequest,
    CompletionRequest,
    MessagesRequest,
    ResponsesRequest,
    TokenizeRequest,
)
from echoic.serve.dialects.table import dialect_of
from echoic.serve.errors import ApiError
from echoic.serve.generation import Service, Waker
from echoic.serve.metrics import Metrics
from echoic.serve.models import ModelCard, Models, choose
from echoic.serve.response_store import ROUTE, ResponseStore
from echoic.serve.settings import ServerSettings
from echoic.serve.streaming import json_reply
from echoic.settings.compatibility import route_refusal


def make_app(models: Models, settings: ServerSettings) -> FastAPI:
    # FastAPI's own pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="echoic", version=__version__, docs_url=None, redoc_url=None)
    app.router.route_class = CheckedRoute
    app.router.redirect_slashes = False
    service = Service(settings, models, Metrics(models), ResponseStore(settings), Waker())
    _add_model_routes(app, service)
    _add_status_routes(app, service)
    page.add_routes(app)
    for error in (HTTPException, RequestValidationError, EchoicError):
        app.add_exception_handler(error, _answer_error)
    app.add_middleware(protected, settings=settings)
    return app


def protected(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    app = AuthAndLimits(app, settings)
    if not settings.allowed_origins:
        return app
    everything: Any = dict.fromkeys(("allow_methods", "allow_headers", "expose_headers"), ("*",))
    return CORSMiddleware(app, allow_origins=settings.allowed_origins, **everything)


async def _answer_error(request: Request, error: Exception) -> Response:
    if type(error) is HTTPException and error.status_code in (404, 405):
        path = request.scope["path"]
        message = f"{request.method} {path} is not supported{route_refusal(path)}"
        error = ApiError(
            message, status=error.status_code, code="unknown_url", headers=error.headers
        )
    return dialect_of(request.scope["path"]).error_response(error)


def _add_model_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatRequest) -> Response:
        return await chat.chat(service, body)

    @app.post("/v1/completions")
    async def create_completion(body: CompletionRequest) -> Response:
        return await completions.complete(service, body)

    @app.post("/v1/responses")
    async def create_response(body: ResponsesRequest) -> Response:
        return await responses.respond(service, body)

    @app.get(ROUTE + "/{id}")
    @app.delete(ROUTE + "/{id}")
    async def stored_response(request: Request, id: str, cache_salt: str | None = None) -> Response:
        return service.responses.answer(request, id, cache_salt)

    @app.post("/v1/messages")
    async def create_message(body: MessagesRequest) -> Response:
        return await messages.create_message(service, body)

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(body: MessagesRequest) -> Response:
        return await messages.count_tokens(service, body)

    @app.post("/v1/embeddings")
    async def create_embedding(body: pooling.EmbeddingRequest) -> Response:
        return await pooling.embed(service, body)

    @app.post("/v1/rerank")
    async def rerank(body: pooling.RerankRequest) -> Response:
        return await pooling.rerank(service, body)

    upload, checks = Form(media_type="multipart/form-data"), [Depends(audio.check_salt)]

    @app.post("/v1/audio/transcriptions", dependencies=checks)
    async def create_transcription(form: Annotated[audio.AudioForm, upload]) -> Response:
        return await audio.transcribe(service, form, "transcribe")

    @app.post("/v1/audio/translations", dependencies=checks)
    async def create_translation(form: Annotated[audio.AudioForm, upload]) -> Response:
        return await audio.transcribe(service, form, "translate")

    @app.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        return json_reply(await chat.count_tokens(service, body))


def _add_status_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = await asyncio.to_thread(service.models.cards)
        data = [_describe(card, name) for card in cards for name in card.names]
        return json_reply({"object": "list", "data": data})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        card = choose(await asyncio.to_thread(service.models.cards), name, None)
        return json_reply(_describe(card, name or card.names[0]))

    @app.post("/kv_cache_events")
    async def kv_cache_events(model: str | None = None) -> Response:
        if (events := await service.models.take_events(model)) is None:
            raise ApiError("events are off; set kv_cache_config.event_buffer_max_size")
        return await asyncio.to_thread(json_reply, events)

    @app.get("/health")
    async def health() -> Response:
        for model in service.models:
            client_of(model.llm).check_open()
        return json_reply({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return json_reply({"version": __version__})

    @app.get("/metrics")
    @app.get("/prometheus/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _describe(card: ModelCard, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": card.created,
        "owned_by": "echoic",
        "root": card.names[0],
        "parent": card.parent,
        "tasks": card.outline.tasks,
        "max_model_len": card.outline.max_seq_len,
        "input_modalities": card.outline.inputs,
        "is_encoder_decoder": card.outline.is_encoder_decoder,
    }
