"""A chat's reply as a response of `/v1/responses`, and as the events that build it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count
from typing import Any

from echoic.outputs import ToolCall
from echoic.serve.dialects.schema import ResponsesRequest
from echoic.serve.generation import Generation
from echoic.serve.streaming import to_json

_TEXT_KINDS = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponseWriter:
    def __init__(self, run: Generation, body: ResponsesRequest) -> None:
        self._run, model = run, run.model
        self._tokenizer = model.llm.tokenizer
        self._numbers = count()
        self._events: list[str] = []
        self._items: list[dict[str, Any]] = []
        self._open: dict[str, Any] | None = None  # The item whose text may still grow.
        defaults = {"top_p": 1.0} | model.sampling_defaults
        sampling = {name: getattr(body, name) for name in ("temperature", "top_p")}
        self.response: dict[str, Any] = {
            "id": self._new_id("resp"),
            "object": "response",
            "created_at": run.replay.created,
            "status": "in_progress",
            "model": body.model or model.names[0],
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "text": {"format": (body.text or {}).get("format") or {"type": "text"}},
            "tools": [{"strict": None, "parameters": None} | tool for tool in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls,
            "metadata": body.metadata or {},
            "store": False,
        } | {name: defaults[name] if value is None else value for name, value in sampling.items()}

    async def events(self) -> AsyncGenerator[str, None]:
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)
        yield self._take_events()
        async with aclosing(self._run.follow(self.update)) as texts:
            async for text in texts:
                yield text

    def failure(self, body: dict[str, Any]) -> str:
        code = "server_error" if body["error"]["type"] == "server_error" else "invalid_prompt"
        error = {"code": code, "message": body["error"]["message"]}
        self._emit("failed", response=self.response | {"status": "failed", "error": error})
        return self._take_events()

    def update(self, number: int) -> str:
        """Takes in what is new in the reply. Returns the events."""
        _, _, choice = next(self._run.choices(number))
        self._add_text("reasoning", choice.parts_diff.reasoning)
        self._add_text("message", choice.parts_diff.content)
        for call in choice.parts_diff.tool_calls:
            self._add_call(call)
        if choice.finish_reason:
            if not self._items:
                self._open_text("message")
            self._finish("incomplete" if choice.finish_reason == "length" else "completed")
        return self._take_events()

    def _add_text(self, kind: str, text: str) -> None:
        if text:
            item = (
                self._open if self._open and self._open["type"] == kind else self._open_text(kind)
            )
            item["content"][0]["text"] += text
            self._emit(f"{_TEXT_KINDS[kind]}.delta", **self._text_place(item), delta=text)

    def _open_text(self, kind: str) -> dict[str, Any]:
        is_message = kind == "message"
        own: dict[str, Any] = {"role": "assistant"} if is_message else {"summary": []}
        item = self._open = self._add_item("msg" if is_message else "rs", kind, content=[], **own)
        part: dict[str, Any] = {"type": _TEXT_KINDS[kind], "text": ""}
        item["content"].append(part | ({"annotations": [], "logprobs": []} if is_message else {}))
        self._emit(
            "content_part.added", **self._place(item), content_index=0, part=item["content"][0]
        )
        return item

    def _close_text(self, status: str = "completed") -> None:
        if item := self._open:
            self._open, part = None, item["content"][0]
            self._emit(f"{part['type']}.done", **self._text_place(item), text=part["text"])
            self._emit("content_part.done", **self._place(item), content_index=0, part=part)
            self._end_item(item, status)

    def _add_call(self, call: ToolCall) -> None:
        name, arguments = call.function.name, call.function.arguments
        item = self._add_item(
            "fc", "function_call", call_id=self._new_id("call"), name=name, arguments=""
        )
        item["arguments"] = arguments
        self._emit("function_call_arguments.delta", **self._place(item), delta=arguments)
        self._emit(
            "function_call_arguments.done", **self._place(item), name=name, arguments=arguments
        )
        self._end_item(item, "completed")

    def _add_item(self, prefix: str, kind: str, **fields: Any) -> dict[str, Any]:
        self._close_text()
        item = {"id": self._new_id(prefix), "type": kind, "status": "in_progress"} | fields
        self._emit("output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        return item

    def _end_item(self, item: dict[str, Any], status: str) -> None:
        item["status"] = status
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, status: str) -> None:
        self._close_text(status)
        usage = self._run.usage
        self.response["status"] = status
        self.response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": usage["total_tokens"],
        }
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._emit(status, response=self.response)

    def _reasoning_tokens(self) -> int:
        thought = self._run.outputs[0].outputs[0].reasoning_content
        return len(self._tokenizer.encode(thought, False)) if thought and self._tokenizer else 0

    def _place(self, item: dict[str, Any]) -> dict[str, Any]:
        return {"item_id": item["id"], "output_index": len(self._items) - 1}

    def _text_place(self, item: dict[str, Any]) -> dict[str, Any]:
        scored: dict[str, Any] = {"logprobs": []} if item["type"] == "message" else {}
        return self._place(item) | {"content_index": 0} | scored

    def _emit(self, name: str, /, **fields: Any) -> None:
        head = {"type": f"response.{name}", "sequence_number": next(self._numbers)}
        self._events.append(f"event: {head['type']}\ndata: {to_json(head | fields)}\n\n")

    def _take_events(self) -> str:
        text, self._events = "".join(self._events), []
        return text

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}_{self._run.replay.next_id()}"
