"""Running a JSONL file of requests."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TextIO

from echoic.cli.display import note
from echoic.cli.media import user_message
from echoic.cli.reading import Line, read_lines
from echoic.errors import ConfigError, RequestError
from echoic.llm import LLM
from echoic.outputs import CompletionOutput, RequestOutput
from echoic.sampling_params import SamplingParams
from echoic.validation import suggestion

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
_CHAT_KEYS = ("tools", "chat_template_kwargs")
_PYTHON_ONLY = ("logits_processor", "return_generation_logits", "return_context_logits")
_KEYS = {
    *_PROMPT_KEYS,
    *_CHAT_KEYS,
    "id",
    "cache_salt",
    "kv_cache_retention_config",
    "multi_modal_data",
    "mm_processor_kwargs",
    *SamplingParams.__dataclass_fields__,
}
_MOST_IN_FLIGHT = 512


def read_jobs(path: Path) -> list[Line]:
    jobs = read_lines(path)
    others = {key for _, fields in jobs if isinstance(fields, dict) for key in fields} - _KEYS
    for key in sorted(others)[:10]:
        warnings.warn(
            f"{key!r} is only copied to the results{suggestion(key, _KEYS)}", stacklevel=1
        )
    return jobs


@dataclass(frozen=True)
class Submitter:
    """Starts requests from their fields, with the command's flags as defaults."""

    llm: LLM
    params: SamplingParams
    raw: bool
    system: str | None
    salt: str | None
    media: dict[str, list[Any]]
    processor_options: dict[str, Any] | None

    def submit(self, fields: dict[str, Any], *, streaming: bool = False) -> RequestOutput:
        keys = [key for key in _PROMPT_KEYS if fields.get(key) is not None]
        if len(keys) != 1:
            raise RequestError(f"a request needs exactly one of {', '.join(_PROMPT_KEYS)}")
        if named := [key for key in _PYTHON_ONLY if fields.get(key)]:
            raise RequestError(f"{named[0]} works only in the Python API")
        own = {key: fields[key] for key in fields if key in SamplingParams.__dataclass_fields__}
        chat = {key: fields[key] for key in _CHAT_KEYS if fields.get(key)}
        key, value = keys[0], fields[keys[0]]
        media = fields.get("multi_modal_data") or self.media
        if key == "messages" and media:
            raise RequestError("with messages, pictures go in their content parts")
        raw = self.raw or self.llm.is_encoder_decoder  # Those have no chat template.
        if key == "prompt" and not raw and value != "":
            key, value = "messages", [user_message(value, media)]
            if self.llm.tokenizer and not self.llm.tokenizer.chat_templates:
                raise RequestError("the model has no chat template; use --raw")
        if key == "messages":
            if self.system is not None and isinstance(value, list):
                value = [{"role": "system", "content": self.system}, *value]
            prompt = self.llm.chat_prompt(value, **chat)
            own["add_special_tokens"] = False
        elif chat or self.system is not None:
            raise RequestError(f"{next(iter(chat), '--system')} needs the chat template")
        else:
            prompt = {key: value, "multi_modal_data": media}
        return self.llm.generate_async(
            prompt
            | {"mm_processor_kwargs": fields.get("mm_processor_kwargs", self.processor_options)},
            self.params.replace(**own),
            streaming=streaming,
            kv_cache_retention_config=fields.get("kv_cache_retention_config"),
            cache_salt=self.salt if fields.get("cache_salt") is None else fields["cache_salt"],
        )


class Results:
    """Writes each result as soon as it is there. To a stream, it keeps the order of the input."""

    def __init__(self, stream: TextIO, in_order: bool) -> None:
        self.lines: dict[int, str] = {}
        self._stream = stream
        self._in_order = in_order
        self._next = 0

    def add(self, place: int, record: dict[str, Any]) -> None:
        # A lone surrogate from the input goes out as the escape that it came in.
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode()
        self.lines[place] = line + "\n"
        if not self._in_order:
            if len(self.lines) == 1:  # A file's old contents stay until there is something new.
                self._stream.truncate(0)
            self._stream.write(self.lines[place])
        while self._in_order and self._next in self.lines:
            self._stream.write(self.lines.pop(self._next))
            self._next += 1
        self._stream.flush()

    def sorted(self) -> list[str]:
        return [self.lines[place] for place in sorted(self.lines)]


@contextmanager
def open_results(path: Path | None, overwrite: bool, source: Path | None) -> Iterator[Results]:
    if path is None or str(path) == "-":
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        yield from _to_stream(sys.stdout)
    elif path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8") as stream:
            yield from _to_stream(stream)
    else:
        if source and path.exists() and source.exists() and path.samefile(source):
            raise ConfigError(f"--output {path} is the input file")
        if path.exists() and path.stat().st_size and not overwrite:
            raise ConfigError(f"{path} exists; use --overwrite to replace it")
        yield from _to_file(path.resolve())


def _to_stream(stream: TextIO) -> Iterator[Results]:
    results = Results(stream, in_order=True)
    try:
        yield results
    finally:
        stream.writelines(results.sorted())


def _to_file(path: Path) -> Iterator[Results]:
    """Appends as results finish, so that a kill loses none, and puts them in order at the end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as stream:
        results = Results(stream, in_order=False)
        try:
            yield results
        finally:
            if results.lines:
                ordered = path.with_name(f".{path.name}.{os.getpid()}")
                ordered.touch(path.stat().st_mode & 0o777)
                ordered.write_text("".join(results.sorted()), encoding="utf-8")
                ordered.replace(path)


def run_jobs(submitter: Submitter, jobs: list[Line], results: Results) -> int:
    """Returns how many failed."""
    from tqdm import tqdm

    done: SimpleQueue[RequestOutput] = SimpleQueue()
    places: dict[int, int] = {}
    failures = []

    def record(place: int, outcome: RequestOutput | Exception | str) -> None:
        number, fields = jobs[place]
        if isinstance(outcome, RequestOutput) and not outcome.error:
            described = _describe(outcome)
        else:
            described = {"error": str(getattr(outcome, "error", outcome))}
            failures.append(number)
            progress.write(f"error: line {number}: {described['error']}", file=sys.stderr)
        own = fields if isinstance(fields, dict) else {}
        added = {"line": number} | described
        kept = {f"input_{key}" if added.get(key, v) != v else key: v for key, v in own.items()}
        results.add(place, kept | added)
        progress.update()

    def collect(leave: int) -> None:
        while len(places) > leave or not done.empty():
            output = done.get()
            record(places.pop(output.request_id), output)

    with tqdm(total=len(jobs), unit="request", disable=None) as progress:
        for place, (_, fields) in enumerate(jobs):
            try:
                if isinstance(fields, str):
                    raise RequestError(fields)
                output = submitter.submit(fields)
            except (RequestError, ConfigError) as error:
                record(place, error)
                continue
            places[output.request_id] = place
            output.add_done_callback(done.put)
            collect(leave=_MOST_IN_FLIGHT)
        collect(leave=0)
    if failures and len(jobs) > len(failures):
        note(f"{len(jobs) - len(failures)} of {len(jobs)} requests succeeded")
    return len(failures)


def _describe(output: RequestOutput) -> dict[str, Any]:
    choices = [_describe_choice(choice) for choice in output.outputs]
    described = choices[0] | {
        "prompt_tokens": len(output.prompt_token_ids),
        "cached_tokens": output.cached_tokens,
    }
    if output.seed is not None:
        described["seed"] = output.seed
    return described | ({"outputs": choices} if len(choices) > 1 else {})


def _describe_choice(choice: CompletionOutput) -> dict[str, Any]:
    fields = asdict(choice)
    described = {key: fields[key] for key in ("text", "token_ids", "finish_reason", "stop_reason")}
    for key in ("cumulative_logprob", "logprobs", "prompt_logprobs"):
        if fields[key] is not None:
            described[key] = fields[key]
    return described
