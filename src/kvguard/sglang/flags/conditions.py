"""Conditions on one server argument or environment variable, from which the tables are built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvguard.sglang.flags.choices import CHOICES


@dataclass(frozen=True)
class When:
    name: str
    """A field of `ServerArgs`, or in capitals one of SGLang's environment variables."""
    holds: Callable[[Any], object]
    """Takes the resolved value, which is None where this SGLang has no such name."""
    qualifier: str = ""
    """The condition in words, for the docs."""


def flag_of(name: str) -> str:
    return name if name.isupper() else "--" + name.replace("_", "-")


def any_set(*names: str) -> tuple[When, ...]:
    return tuple(When(name, bool) for name in names)


def above_one(*names: str) -> tuple[When, ...]:
    return tuple(When(name, lambda value: (value or 1) > 1, "above 1") for name in names)


def one_of(name: str, *values: str) -> tuple[When, ...]:
    return (When(name, lambda value: value in values, " or ".join(f"`{value}`" for value in values)),)


def other_than(name: str, *values: object) -> tuple[When, ...]:
    listed = " or ".join(f"`{value}`" for value in values)
    return (When(name, lambda value: value not in (None, *values), f"other than {listed}"),)


def not_accepted(name: str) -> tuple[When, ...]:
    return other_than(name, *CHOICES[name].accepted)
