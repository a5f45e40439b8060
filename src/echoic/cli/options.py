"""The flags that commands share, and their way into `LLM` and `SamplingParams`."""

import logging
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import click

from echoic.config import MEMORY_FRACTION_NAMES
from echoic.inputs.text_files import read_text
from echoic.lora import LoRARequest

Command = Callable[..., Any]


class _Integers(click.ParamType):  # type: ignore[type-arg]
    name = "N[,N...]"

    def convert(self, value: Any, param: Any, ctx: Any) -> list[int]:
        return [click.INT.convert(part, param, ctx) for part in value.split(",")]


class _Size(click.ParamType):  # type: ignore[type-arg]
    name = "SIZE"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        found = re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", value.strip().lower())
        if not found:
            self.fail(f"{value!r} is not like 500MB or 20GiB", param, ctx)
        power = " kmgt".index(found[2] or " ")
        return round(float(found[1]) * int((1024 if found[3] else 1000) ** power))


INTEGERS, SIZE = _Integers(), _Size()
_DRAFTERS = {own.lower(): {"decoding_type": own} for own in ("Auto", "NGram", "MTP")} | {
    "off": None
}
_POOL_NAMES = {"pool_tokens": "max_tokens", "pool_dtype": "dtype"}


def _flag(*names: str, help: str, default: Any = None, **settings: Any) -> click.Option:
    return click.Option(names, help=help, default=default, **settings)


_LLM_FLAGS = [
    _flag("--tokenizer", help="Folder or Hub id of another tokenizer."),
    _flag("--revision", help="Branch, tag or commit of a Hub model."),
    _flag("--skip-tokenizer-init", is_flag=True, help="Work on token ids alone."),
    _flag("--load-format", help="auto, or dummy for random weights."),
    _flag("--dtype", help="auto, bfloat16, float16 or float32."),
    _flag("--quantization", help="int8 or int4, applied at load."),
    _flag("--device", help="auto, cpu or cuda."),
    _flag("--backend", help="auto, cpu or torch."),
    _flag("--tensor-parallel-size", type=int, help="The GPUs that share the model."),
    _flag("--attn-backend", help="On a GPU: TRITON or FLASHINFER."),
    _flag("--reply-format", help="How the model writes tool calls. Default: as its template says."),
    _flag("--num-threads", type=int, help="Default: the cores that this process may use."),
    _flag("--max-batch-size", type=int, help="Sequences in a step."),
    _flag("--max-seq-len", type=int, help="Prompt plus output. Default: the model's context."),
    _flag("--max-num-tokens", type=int, help="Tokens in a step. Default: half a second's worth."),
    _flag(
        "--enable-chunked-prefill/--disable-chunked-prefill",
        help="Whether a prompt may be longer than a step.",
    ),
]
_CACHE_FLAGS = [
    _flag("--tokens-per-block", type=int, help="16, 32, 64 or 128."),
    _flag("--kv-cache-max-tokens", "pool_tokens", type=int, help="Size of the KV pool."),
    _flag(
        "--free-memory-fraction",
        "--free-gpu-memory-fraction",
        type=float,
        help="Share of the memory that the KV pool may grow to.",
    ),
    _flag("--max-attention-window", type=INTEGERS, help="Window sizes, cycled over the layers."),
    _flag("--sink-token-length", type=int, help="Leading tokens that stay in the window."),
    _flag("--kv-cache-dtype", "pool_dtype", help="auto or int8."),
    _flag(
        "--disk-cache",
        "--disk-cache-path",
        "disk_cache_path",
        metavar="FOLDER",
        help="Keep blocks here too.",
    ),
    _flag("--host-cache-size", type=SIZE, help="Host memory for blocks that leave a GPU."),
    _flag("--disk-cache-size", type=SIZE, help="Such as 500MB or 20GiB.  [default: 10GB]"),
]
_OTHER_FLAGS = [
    _flag(
        "--speculate",
        metavar="auto|off|ngram|mtp|MODEL",
        help="Guess tokens ahead. It changes no output. Default: auto in serve, chat and generate.",
    ),
    _flag("--no-speculate", is_flag=True, help="The same as --speculate off."),
    _flag("--max-draft-len", type=int, help="The most tokens in a guess."),
    _flag("--disable-kv-cache-reuse", is_flag=True, help="Compute every prompt in full."),
    _flag(
        "--config",
        type=click.Path(dir_okay=False, path_type=Path),
        help="YAML file of LLM's arguments, nested ones too. Flags win.",
    ),
    _flag(
        "--set",
        "assignments",
        multiple=True,
        default=(),
        metavar="NAME=VALUE",
        help="One of LLM's arguments, such as kv_cache_config.max_tokens=4096.",
    ),
    _flag("--verbose", "-v", is_flag=True, help="Log what the engine chooses."),
]
_SAMPLING_FLAGS = [
    _flag("--max-tokens", type=int, help="Most tokens in a reply."),
    _flag("--min-tokens", type=int, help="Fewest tokens in a reply."),
    _flag("--temperature", type=float, help="Default: greedy."),
    _flag("--top-k", type=int, help="Sample from the k likeliest tokens."),
    _flag("--top-p", type=float, help="Sample from this share of the probability."),
    _flag("--min-p", type=float, help="Drop tokens below this share of the likeliest."),
    _flag("--seed", type=int, help="Makes sampling repeatable."),
    _flag("--stop", multiple=True, default=(), help="End a reply at this text. May be repeated."),
    _flag("--ignore-eos", is_flag=True, help="Go on past the model's end token."),
    _flag("--repetition-penalty", type=float, help="Above 1 discourages repeats."),
    _flag("--presence-penalty", type=float, help="Subtracted from tokens already seen."),
    _flag("--frequency-penalty", type=float, help="The same, times their count."),
    _flag("--truncate-prompt-tokens", type=int, help="Keep only the prompt's last tokens."),
    _flag("--json-schema", type=click.Path(path_type=Path), help="A file with the reply's schema."),
    _flag("--regex", help="What the reply must match."),
]


class EngineSettings(NamedTuple):
    """Arguments of `LLM`."""

    saved: dict[str, Any]
    flags: dict[str, Any]


def merge_settings(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later ones win, also within the nested configs."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(earlier := merged.get(name), dict):
                overridden = MEMORY_FRACTION_NAMES if value.keys() & MEMORY_FRACTION_NAMES else ()
                value = {key: v for key, v in earlier.items() if key not in overridden} | value
            elif isinstance(value, dict) and merged.get(name) is not None:
                continue  # `LLM` will say what is wrong with the earlier one.
            merged[name] = value
    return merged


def layered_engine_options(command: Command) -> Command:
    """Adds the engine's flags. The command gets `layers`, its `EngineSettings`."""

    @wraps(command)
    def run(**given: Any) -> Any:
        saved = _read_config(path) if (path := given.pop("config")) else {}
        flags = _take(given, _LLM_FLAGS)
        cache = _take(given, _CACHE_FLAGS)
        cache = {_POOL_NAMES.get(name, name): value for name, value in cache.items()}
        if given.pop("disable_kv_cache_reuse"):
            cache["enable_block_reuse"] = False
        if cache:
            flags["kv_cache_config"] = cache
        _read_speculation(given, saved, flags)
        if given.pop("verbose"):
            logging.basicConfig(format="%(message)s")
            logging.getLogger("echoic").setLevel(logging.DEBUG)
        flags = merge_settings(flags, *map(_read_assignment, given.pop("assignments")))
        return command(layers=EngineSettings(saved, flags), **given)

    return _with_flags(run, _LLM_FLAGS + _CACHE_FLAGS + _OTHER_FLAGS)


def _read_speculation(given: dict[str, Any], saved: dict[str, Any], flags: dict[str, Any]) -> None:
    drafter, length = given.pop("speculate"), given.pop("max_draft_len")
    if given.pop("no_speculate"):
        if drafter not in (None, "off"):
            raise click.UsageError("give either --speculate or --no-speculate")
        drafter = "off"
    if drafter:
        saved.pop("speculative_config", None)
        is_word = drafter == "ngram" or not Path(drafter).is_dir()
        model = {"decoding_type": "DraftTarget", "speculative_model": drafter}
        flags["speculative_config"] = _DRAFTERS.get(drafter, model) if is_word else model
    if length is not None:
        if drafter == "off" and flags["speculative_config"] is None:
            raise click.UsageError("--max-draft-len needs speculation")
        flags["speculative_config"] = flags.get("speculative_config", {}) | {
            "max_draft_len": length
        }


def speculating(settings: dict[str, Any]) -> dict[str, Any]:
    """With automatic speculation, unless they say otherwise."""
    given = settings.get("speculative_config", {})
    if isinstance(given, dict) and given.keys() <= {"max_draft_len"}:
        return settings | {"speculative_config": {"decoding_type": "Auto"} | given}
    return settings


def engine_options(command: Command, *, required: bool = True) -> Command:
    """Adds MODEL and the engine's flags. The command gets `model`, and `settings` for `LLM`."""

    @wraps(command)
    def run(layers: EngineSettings, **given: Any) -> Any:
        return command(settings=merge_settings(*layers), **given)

    return click.argument("model", required=required)(layered_engine_options(run))


def sampling_options(command: Command) -> Command:
    """Adds the sampling flags. The command gets `sampling`, the fields that were set."""

    @wraps(command)
    def run(**given: Any) -> Any:
        sampling = _take(given, _SAMPLING_FLAGS)
        schema, regex = sampling.pop("json_schema", None), sampling.pop("regex", None)
        if schema or regex is not None:
            sampling["guided_decoding"] = {"json": schema and read_text(schema), "regex": regex}
        return command(sampling=sampling, **given)

    return _with_flags(run, _SAMPLING_FLAGS)


def lora_request(name: str, path: str) -> LoRARequest:
    """A folder's path becomes absolute, for the sake of replicas."""
    return LoRARequest(
        name, 0, str(Path(path).absolute()) if path and Path(path).exists() else path
    )


lora_option = click.option(
    "--lora",
    callback=lambda context, option, path: None if path is None else lora_request(path, path),
    help="A LoRA adapter: a folder or a Hub id.",
)


def _with_flags(command: Any, flags: list[click.Option]) -> Command:
    # click reads this list backwards, and shows the command's own options first.
    command.__click_params__ = [*reversed(flags), *getattr(command, "__click_params__", [])]
    return command  # type: ignore[no-any-return]


def _read_config(path: Path) -> dict[str, Any]:
    from echoic.cli.config_file import read_config  # Importing YAML takes a while.

    return read_config(path)


def _read_assignment(text: str) -> dict[str, Any]:
    from echoic.cli.config_file import read_assignment

    return read_assignment(text)


def _take(given: dict[str, Any], flags: list[click.Option]) -> dict[str, Any]:
    values = {str(flag.name): given.pop(str(flag.name)) for flag in flags}
    return {name: value for name, value in values.items() if value is not None and value != ()}
