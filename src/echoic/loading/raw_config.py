"""Typed access to config.json."""

import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from echoic.errors import CheckpointError, ConfigError
from echoic.settings.validation import check_flag, check_integer, check_number

T = TypeVar("T")

_MAX_SIZE = 1 << 24


class RawConfig:
    """A key that is left out takes the family's default. One that is null stays null."""

    def __init__(
        self, values: Mapping[str, Any], prefix: str = "", file: str = "config.json"
    ) -> None:
        self.values, self.file, self._prefix = values, file, prefix

    def with_defaults(self, **defaults: Any) -> "RawConfig":
        return RawConfig(defaults | dict(self.values), self._prefix, self.file)

    def replaced(self, /, **values: Any) -> "RawConfig":
        return RawConfig(dict(self.values) | values, self._prefix, self.file)

    def section(self, key: str) -> "RawConfig":
        values = self.values.get(key) or {}
        if not isinstance(values, Mapping):
            raise self.unsupported(key, "an object")
        return RawConfig(values, f"{self._prefix}{key}.", self.file)

    def under(self, start: str) -> "RawConfig":
        """A section of a config whose keys are flat, with dots in their names."""
        values = {k.removeprefix(start): v for k, v in self.values.items() if k.startswith(start)}
        return RawConfig(values, self._prefix + start, self.file)

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def size(self, key: str, default: int | None = None, *, most: int = _MAX_SIZE) -> int:
        return self._read(key, default, lambda name, value: check_integer(name, value, 1, most))

    def count(self, key: str, default: int | None = None) -> int:
        return self._read(key, default, lambda name, value: check_integer(name, value, 0))

    def number(self, key: str, default: float | None = None) -> float:
        return self._read(key, default, lambda name, value: check_number(name, value, 0))

    def positive(self, key: str, default: float | None = None) -> float:
        return self._read(
            key, default, lambda name, value: check_number(name, value, 0, above=True)
        )

    def flag(self, key: str, default: bool = False) -> bool:
        # Some files spell a switch as a number.
        return self._read(
            key,
            default,
            lambda name, value: check_flag(name, bool(value) if type(value) is int else value),
        )

    def choice(self, key: str, choices: Mapping[str, T]) -> T:
        value = self.values.get(key)
        if not isinstance(value, str) or value not in choices:
            raise self.unsupported(key, ", ".join(choices))
        return choices[value]

    def per_layer(self, key: str, layers: int, choices: Collection[T]) -> list[T] | None:
        """A list with one of the choices for each layer, if the config has one."""
        values = self.values.get(key)
        if not values:
            return None
        # A config that was cut down to fewer layers often keeps its longer list.
        if not isinstance(values, list) or len(values) < layers:
            raise self.unsupported(key, f"a list of {layers} entries")
        if any(value not in list(choices) for value in values):
            raise self.unsupported(key, f"entries from {list(choices)}")
        return values[:layers]

    def layer_numbers(self, key: str) -> list[int] | None:
        values = self.values.get(key)
        if values is not None and not (
            isinstance(values, list) and all(type(v) is int for v in values)
        ):
            raise self.unsupported(key, "a list of layer numbers")
        return values

    def text_part(self) -> "RawConfig":
        """The language model's keys, also of a multimodal checkpoint."""
        text = self.section("text_config") if self.get("text_config") else self
        return text.replaced(max_seq_len=self.get("max_seq_len"))

    def expect(self, **neutral: Any) -> None:
        """Refuses keys that would change the arithmetic, unless they are null or neutral."""
        for key, value in neutral.items():
            if self.values.get(key) not in (None, value):
                raise self.unsupported(key, str(value))

    def unsupported(self, key: str, supported: str) -> CheckpointError:
        value = reprlib.repr(self.values.get(key))
        return CheckpointError(
            f"{self.file} has {self._prefix}{key}={value}, which is unsupported "
            f"(supported: {supported})"
        )

    def _read(self, key: str, default: T | None, check: Callable[[str, Any], T]) -> T:
        value = self.values.get(key)
        if value is not None:
            try:
                return check(self._prefix + key, value)
            except ConfigError as error:
                raise CheckpointError(f"in {self.file}, {error}") from None
        if default is None:
            raise CheckpointError(f"{self.file} lacks {self._prefix}{key}")
        return default
