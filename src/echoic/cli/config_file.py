"""The YAML file of `--config`."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from echoic.errors import ConfigError
from echoic.inputs.text_files import read_text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # PyYAML would keep the last of them, in silence.
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise ValueError(f"{key} is set {count} times")
        return super().construct_mapping(node, deep)


# PyYAML reads `1e-1` as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"\d+[eE]-\d+$"), list("0123456789")
)


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        settings = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if settings is None:
        return {}
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise ConfigError(f"{path} must map the names of LLM's arguments to their values")
    if "model" in settings:
        raise ConfigError(f"{path} names a model; give that on the command line")
    return settings


def read_assignment(text: str) -> dict[str, Any]:
    """From `a.b=1` to `{"a": {"b": 1}}`."""
    path, equals, spelled = text.partition("=")
    if not equals or path == "model":
        raise ConfigError(f"--set needs NAME=VALUE with one of LLM's settings, not {text!r}")
    try:
        value = yaml.load(spelled, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"in --set {path}, {spelled!r} is not valid YAML") from None
    for name in reversed(path.split(".")):
        value = {name: value}
    return dict(value)
