"""Checks of arguments, with errors that name the argument and its value."""

import dataclasses
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self, TypeVar

from echoic.errors import ArgumentError, ConfigError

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


def refuse_unbuilt(**options: object) -> None:
    """Refuses options that have a name in the API but no implementation."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ConfigError(f"{name} is not supported yet")


class Settings:
    """A base for dataclasses that suggests the nearest name for an unknown argument."""

    __dataclass_fields__: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        check_names(cls.__name__, kwargs, cls.__dataclass_fields__)
        return super().__new__(cls)

    @classmethod
    def coerce(cls, name: str, value: object) -> Self:
        """Accepts an instance, a mapping of its fields, or None for the defaults."""
        if value is None:
            return cls()
        if isinstance(value, Mapping):
            check_names(name, value, cls.__dataclass_fields__)
            return cls(**value)
        return check_type(name, value, cls, f"a {cls.__name__}")

    def replace(self, **changes: Any) -> Self:
        """A checked copy, with some fields changed."""
        check_names(type(self).__name__, vars(self), self.__dataclass_fields__)
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
