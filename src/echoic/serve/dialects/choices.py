"""The reply of OpenAI's two routes that have `choices`, whole or in chunks."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from echoic.outputs import CompletionOutput, RequestOutput
from echoic.serve.dialects.schema import GenerationRequest, StreamOptions
from echoic.serve.generation import Generation
from echoic.serve.streaming import DONE, EventStream, event, json_reply, to_json

Render = Callable[[int, RequestOutput, CompletionOutput], list[dict[str, Any]]]
"""From a choice's index, its request and its output: the choices of a reply, or of its chunks."""


@dataclass(frozen=True)
class Envelope:
    """How a route wraps its choices."""

    id_prefix: str
    kind: str
    chunk_kind: str

    async def reply(self, run: Generation, body: GenerationRequest, render: Render) -> Response:
        head = {
            "id": f"{self.id_prefix}-{run.replay.id_of()}",
            "object": self.chunk_kind if body.stream else self.kind,
            "created": run.replay.created,
            "model": body.model or run.model.names[0],
            "system_fingerprint": run.model.fingerprint,
        }
        if body.stream:
            return EventStream(_chunks(run, head, render, body.stream_options))
        await run.finish()

        def whole() -> Response:
            every = (c for number in range(len(run.outputs)) for c in run.choices(number))
            choices = [rendered for choice in every for rendered in render(*choice)]
            if body.return_token_ids and len(run.outputs) == 1:
                head["prompt_token_ids"] = run.outputs[0].prompt_token_ids
            return json_reply(head | {"choices": choices} | _counts(run))

        # Logprobs can take a while to write.
        first = run.outputs[0].outputs[0]
        return (
            await asyncio.to_thread(whole) if first.logprobs or first.prompt_logprobs else whole()
        )


async def _chunks(
    run: Generation, head: dict[str, Any], render: Render, options: StreamOptions
) -> AsyncGenerator[str, None]:
    with_usage = options.include_usage or options.continuous_usage_stats
    empty = {"usage": None} if with_usage and not options.continuous_usage_stats else {}
    lead = event(head | empty | {"choices": 0})[: -len("0}\n\n")]
    ended: set[int] = set()

    def render_update(number: int) -> str:
        text = ""
        usage = f',"usage":{to_json(run.usage)}' if options.continuous_usage_stats else ""
        for index, output, choice in run.choices(number):
            if index not in ended and (
                choice.text_diff or choice.token_ids_diff or choice.finish_reason
            ):
                for rendered in render(index, output, choice):
                    text += f"{lead}[{to_json(rendered)}]{usage}}}\n\n"
                if choice.finish_reason:
                    ended.add(index)
        return text

    async with aclosing(run.follow(render_update)) as texts:
        async for text in texts:
            yield text
    yield (event(head | {"choices": []} | _counts(run)) if with_usage else "") + DONE


def _counts(run: Generation) -> dict[str, Any]:
    return {"usage": run.usage, "cache_miss": run.cache_miss}
