"""A tokenizer's settings. Where two files give one, the same file wins as in `transformers`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from echoic.errors import CheckpointError
from echoic.inputs.files import read_model_json, read_model_text
from echoic.settings.validation import check_type

NAMED_TEMPLATES = "additional_chat_templates/"
SETTINGS_FILES = (
    "tokenizer_config.json",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    NAMED_TEMPLATES,
)
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what older versions of `transformers` kept beside it."""
    config = read_model_json(folder / "tokenizer_config.json")
    older = read_model_json(folder / "special_tokens_map.json")
    settings = older | config
    if "added_tokens_decoder" in config:  # That key has taken the place of both older files.
        return settings
    settings |= {role: older[role] for role in _ROLES if role in older}
    special = set(map(token_text, special_entries(settings)))
    settings["added_tokens_decoder"] = {
        number: {"content": text, "special": text in special, "normalized": text not in special}
        for text, number in read_model_json(folder / "added_tokens.json").items()
    }
    return settings


def token_text(token: Any) -> Any:
    """A file gives a token as its text, or as an object with flags."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: token_text(token) for name, token in _named_entries(settings).items()}


def special_entries(settings: Mapping[str, Any]) -> list[Any]:
    """The special tokens as the files give them, named or only listed."""
    lists = (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    listed = (token for own in lists if isinstance(own, list) for token in own)
    return [*_named_entries(settings).values(), *listed]


def read_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """All come from the first place that has any. A later one may still supply the default."""
    found: dict[str, str] = {}
    for templates in map(templates_by_name, _template_places(folder, settings)):
        found = found or templates
        if "default" in templates:
            return found | {"default": templates["default"]}
    return found


def templates_by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    named = {"default": templates} if isinstance(templates, str) else dict(templates or {})
    return {name: check_type(name, text, str, "a string") for name, text in named.items()}


def _template_places(folder: Path, settings: Mapping[str, Any]) -> Iterator[Any]:
    """In the order of a vision model's processor, or else of a tokenizer."""

    def template_in(name: str) -> Any:
        return read_model_json(folder / name).get("chat_template") or None

    if read_model_json(folder / "config.json").get("vision_config"):
        with suppress(CheckpointError):  # Damage to that file is reported with the tower.
            yield template_in("processor_config.json")
        yield template_in("chat_template.json")
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob(f"{NAMED_TEMPLATES}*.jinja")}
    yield {name: read_model_text(path) for name, path in paths.items() if path.exists()}
    yield settings.get("chat_template") or None
    yield template_in("chat_template.json")


def _named_entries(settings: Mapping[str, Any]) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    given = {**settings, **extra} if isinstance(extra, dict) else settings
    return {
        name: token
        for name, token in given.items()
        if name.endswith("_token") and isinstance(token_text(token), str)
    }
