"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import Request, UploadFile
from pydantic import ConfigDict, Field, model_validator
from starlette.responses import Response

from echoic.serve.dialects.schema import Body, Salt
from echoic.serve.errors import ApiError
from echoic.serve.generation import Service
from echoic.serve.streaming import json_reply
from echoic.speech.options import TranscribeOptions
from echoic.speech.subtitles import SUBTITLES, CueLimits
from echoic.speech.transcription import Transcription, written

_SHARED_OPTIONS = (
    "language",
    "prompt",
    "beam_size",
    "seed",
    "cache_salt",
    "condition_on_previous_text",
)


class AudioForm(Body):
    model_config = ConfigDict(strict=False)
    refused = {  # noqa: RUF012
        "stream": ("false", "False"),
        "chunking_strategy": ("auto",),
        **dict.fromkeys(("include", "keywords", "languages"), ()),
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), ()),
    }
    file: UploadFile
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    timestamp_granularities: list[Literal["word", "segment"]] = []  # noqa: RUF012
    beam_size: int | None = None
    seed: int | None = None
    cache_salt: Salt | None = None
    condition_on_previous_text: bool | None = None
    max_line_width: int | None = None
    max_line_count: int | None = None
    max_cue_seconds: float | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _read_brackets(cls, data: Any, validate: Any) -> Any:
        """A form spells a list as `name[]`, and an object as `name[key]`."""
        for key in [key for key in data if "[" in key] if isinstance(data, dict) else ():
            given = data.pop(key)
            data[key.partition("[")[0]] = given if isinstance(given, list) else [given]
        return validate(data)


async def check_salt(request: Request) -> None:
    """FastAPI reads an empty field as unset, and then users would share a cache unawares."""
    if (await request.form()).get("cache_salt") == "":
        raise ApiError("cache_salt is empty", "cache_salt")


async def transcribe(service: Service, form: AudioForm, task: str) -> Response:
    model = await service.models.open(form.model, "transcribe")
    with_words = "word" in form.timestamp_granularities
    if with_words and form.response_format != "verbose_json":
        raise ApiError("word times need response_format=verbose_json", "timestamp_granularities")
    limits = CueLimits(**{name: getattr(form, name) for name in CueLimits.__dataclass_fields__})
    if limits.needs_words and form.response_format not in SUBTITLES:
        raise ApiError("limits on lines and cues need srt or vtt", "response_format")
    given = {name: getattr(form, name) for name in _SHARED_OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    job = model.llm.transcribe_async(
        await form.file.read(),
        task=task,
        word_timestamps=with_words or limits.needs_words,
        temperature=form.temperature or TranscribeOptions.temperature,
        max_duration=service.settings.max_audio_seconds,
        **options,
    )
    try:
        result = await asyncio.wrap_future(job)
    finally:
        job.abort()
    service.metrics.record_audio(model, result)
    headers = {
        "X-Echoic-Prompt-Tokens": str(result.encoder_tokens),
        "X-Echoic-Cached-Tokens": str(result.cached_tokens),
    }
    usage = {"type": "duration", "seconds": result.duration}
    if form.response_format == "json":
        return json_reply({"text": result.text, "usage": usage}, headers)
    if form.response_format == "verbose_json":
        return json_reply(_verbose(result, task, with_words) | {"usage": usage}, headers)
    format = form.response_format
    text = f"{result.text}\n"
    if format != "text":
        text = await asyncio.to_thread(written, result, format, limits)
    kind = "text/vtt" if format == "vtt" else "text/plain"
    return Response(text, headers=headers, media_type=kind)


def _verbose(result: Transcription, task: str, with_words: bool) -> dict[str, Any]:
    body = result.to_dict()
    body.update(task=task, language="english" if task == "translate" else result.language or "")
    words = [word for segment in body["segments"] for word in segment.pop("words", ())]
    for segment in body["segments"]:
        segment["seek"] = round(segment["start"] * 100)
    if with_words:
        body["words"] = [word | {"word": word["word"].strip()} for word in words]
    return body
