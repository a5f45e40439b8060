"""Checks of arguments, with errors that name the argument and its value."""

import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self, TypeVar

from echoic.errors import ArgumentError, ConfigError
from echoic.settings.compatibility import translate

T = TypeVar("T")


def suggestion(name: object, known: Iterable[str]) -> str:
    import difflib

    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def check_names(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ArgumentError(f"{owner} has no argument {name!r}{suggestion(name, known)}")


def check_type(name: str, value: object, kind: type[T], wanted: str) -> T:
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
    return value


def check_flag(name: str, value: object) -> bool:
    return check_type(name, value, bool, "True or False")


def check_integer(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise ArgumentError(f"{name} must be an integer, not {reprlib.repr(value)}")
    number = int(value)
    if not low <= number <= high:
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise ConfigError(f"{name} must be {bound}, not {number}")
    return number


def check_number(
    name: str, value: object, low: float = -1e30, high: float = 1e30, *, above: bool = False
) -> float:
    """`above` leaves `low` itself out. The default bounds keep a number finite in float32."""
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise ArgumentError(f"{name} must be a number, not {reprlib.repr(value)}")
    if isinstance(value, float) and math.isnan(value):
        raise ConfigError(f"{name} must be a number, not NaN")
    number: Any = value
    if not number <= high:
        raise ConfigError(f"{name} must be at most {high:g}, not {value}")
    if number < low or (above and number == low):
        raise ConfigError(f"{name} must be {'above' if above else 'at least'} {low:g}, not {value}")
    return float(number)


def check_choice(name: str, value: object, choices: Collection[T]) -> T:
    for choice in choices:
        if value == choice:
            return choice
    listed = ", ".join(repr(getattr(choice, "value", choice)) for choice in choices)
    raise ConfigError(f"{name} must be one of {listed}, not {reprlib.repr(value)}")


class _Translating(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kwargs = translate(cls.__name__, kwargs)
        check_names(cls.__name__, kwargs, cls.__dataclass_fields__)  # type: ignore[attr-defined]
        return super().__call__(*args, **kwargs)


class Settings(metaclass=_Translating):
    """A base for dataclasses. It knows TensorRT-LLM's names, and suggests one for an unknown."""

    __dataclass_fields__: Any

    @classmethod
    def coerce(cls, name: str, value: object) -> Self:
        """Accepts an instance, a mapping of its fields, or None for the defaults."""
        if value is None:
            return cls()
        if isinstance(value, Mapping):
            value = translate(cls.__name__, value)
            check_names(name, value, cls.__dataclass_fields__)
            return cls(**value)
        return check_type(name, value, cls, f"a {cls.__name__}")

    def replace(self, **changes: Any) -> Self:
        """A checked copy, with some fields changed."""
        return type(self)(**vars(self) | changes)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
