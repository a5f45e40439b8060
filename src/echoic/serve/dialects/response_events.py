"""A chat's reply as a response of `/v1/responses`, and as the events that build it."""

import json
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from echoic.serve.conversation import Json
from echoic.serve.dialects.schema import ResponsesRequest
from echoic.serve.errors import ApiError
from echoic.serve.events import Block, Timeline, seal
from echoic.serve.generation import Generation
from echoic.serve.streaming import named_event

_TEXT_KINDS = {"reasoning": "reasoning_text", "text": "output_text"}


class ToolName(NamedTuple):
    namespace: str | None
    name: str
    is_custom: bool


class ResponseWriter:
    def __init__(
        self,
        run: Generation,
        body: ResponsesRequest,
        tools: Mapping[str, ToolName],
        keep: Callable[[Json], None] | None,
    ) -> None:
        """`tools` are under the names that the model knows. `keep` gets the finished response."""
        self._run, self._tools, self._keep, model = run, tools, keep, run.model
        self._seals = "reasoning.encrypted_content" in (body.include or ())
        self._timeline = Timeline(partial(run.replay.id_of, 0))
        self._numbers = count()
        self._events: list[str] = []
        self._items: list[Json] = []
        defaults = {"top_p": 1.0} | model.sampling_defaults
        sampling = {name: getattr(body, name) for name in ("temperature", "top_p")}
        unset = {"strict": None, "parameters": None}
        self.response: Json = {
            "id": f"resp_{run.replay.id_of()}",
            "object": "response",
            "created_at": run.replay.created,
            "status": "in_progress",
            "model": body.model or model.names[0],
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "previous_response_id": body.previous_response_id,
            "text": {"format": (body.text or {}).get("format") or {"type": "text"}},
            "tools": [unset | t if t.get("type") == "function" else t for t in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls,
            "metadata": body.metadata or {},
            "store": keep is not None,
        } | {name: defaults[name] if value is None else value for name, value in sampling.items()}

    async def events(self) -> AsyncGenerator[str, None]:
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)
        yield self._take_events()
        async with aclosing(self._run.follow(self.update)) as texts:
            async for text in texts:
                yield text

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        described = {"code": code, "message": error.detail}
        self._emit("failed", response=self.response | {"status": "failed", "error": described})
        return self._take_events()

    def update(self, number: int) -> str:
        """Takes in what is new in the reply. Returns the events."""
        _, _, choice = next(self._run.choices(number))
        for phase, block, delta in self._timeline.update(choice):
            if phase == "open":
                self._open(block)
            elif phase == "grow":
                self._grow(block, delta)
            else:
                self._close(block)
        if choice.finish_reason:
            self._finish("incomplete" if choice.finish_reason == "length" else "completed")
        return self._take_events()

    def _open(self, block: Block) -> None:
        if block.kind == "call":
            namespace, name, is_custom = self._tools.get(block.name, (None, block.name, False))
            prefix, kind = ("ctc", "custom_tool_call") if is_custom else ("fc", "function_call")
            own: Json = {"call_id": f"call_{block.id}", "name": name}
            own |= {"input" if is_custom else "arguments": ""}
            own |= {"namespace": namespace} if namespace else {}
        elif block.kind == "text":
            prefix, kind, own = "msg", "message", {"content": [], "role": "assistant"}
        else:
            prefix, kind, own = "rs", "reasoning", {"content": [], "summary": []}
        item = {"id": f"{prefix}_{block.id}", "type": kind, "status": "in_progress"} | own
        self._items.append(item)
        self._emit("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part: Json = {"type": _TEXT_KINDS[block.kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if block.kind == "text" else {}
            own["content"].append(part)
            self._emit("content_part.added", **self._place(), content_index=0, part=part)

    def _grow(self, block: Block, delta: str) -> None:
        if block.kind != "call":
            self._emit(f"{_TEXT_KINDS[block.kind]}.delta", **self._text_place(block), delta=delta)
        elif "arguments" in self._items[-1]:
            self._emit("function_call_arguments.delta", **self._place(), delta=delta)

    def _close(self, block: Block) -> None:
        item = self._items[-1]
        if block.kind != "call":
            (part := item["content"][0])["text"] = block.text
            self._emit(f"{part['type']}.done", **self._text_place(block), text=block.text)
            self._emit("content_part.done", **self._place(), content_index=0, part=part)
            if self._seals and block.kind == "reasoning":
                item["encrypted_content"] = seal(block.text)
        elif "arguments" in item:
            item["arguments"], named = block.text, {"name": item["name"]}
            self._emit(
                "function_call_arguments.done", **self._place(), **named, arguments=block.text
            )
        else:
            item["input"] = _free_text(block.text) if block.is_whole else ""
            self._emit("custom_tool_call_input.delta", **self._place(), delta=item["input"])
            self._emit("custom_tool_call_input.done", **self._place(), input=item["input"])
        item["status"] = "completed" if block.is_whole else "incomplete"
        self._emit("output_item.done", output_index=block.index, item=item)

    def _finish(self, status: str) -> None:
        usage = self._run.usage
        self.response["status"] = status
        self.response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": usage["total_tokens"],
        }
        self.response["cache_miss"] = self._run.cache_miss
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._keep:
            self._keep(self.response)
        self._emit(status, response=self.response)

    def _reasoning_tokens(self) -> int:
        thought, tokenizer = (
            self._run.outputs[0].outputs[0].reasoning_content,
            self._run.model.llm.tokenizer,
        )
        return len(tokenizer.encode(thought, False)) if thought and tokenizer else 0

    def _place(self) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _text_place(self, block: Block) -> Json:
        scored: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._place() | {"content_index": 0} | scored

    def _emit(self, name: str, /, **fields: Any) -> None:
        number = next(self._numbers)
        self._events.append(named_event(f"response.{name}", sequence_number=number, **fields))

    def _take_events(self) -> str:
        text, self._events = "".join(self._events), []
        return text


def _free_text(arguments: str) -> str:
    """A custom tool's input. A model may give its one argument another name."""
    values = list(json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
