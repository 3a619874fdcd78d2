"""Rules for the values in a request: each has a type, a range, and words for a client that broke it.

A rule returns the value in its one plain type, so the engine never meets `4.0` where it counts on `4`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictStr, TypeAdapter


@dataclass(frozen=True)
class Rule:
    annotation: Any
    wants: str
    """Completes "<field> must be ...". It never holds the client's value."""

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def read(self, value: object) -> Any:
        """Raises ValueError."""
        return self._adapter.validate_python(value)

    def then(self, change: Callable[[Any], object]) -> "Rule":
        """Pass a value that the rule has accepted through `change`, which may raise ValueError."""
        return Rule(Annotated[self.annotation, AfterValidator(change)], self.wants)

    def __or__(self, other: "Rule") -> "Rule":
        either = self.annotation | other.annotation
        return Rule(Annotated[either, Field(union_mode="left_to_right")], f"{self.wants}, or {other.wants}")


def _not_text(value: object) -> object:
    if isinstance(value, str | bytes):
        raise ValueError("text is no number")
    return value


def whole(low: int, high: int | None = None) -> Rule:
    wants = f"a whole number from {low:,}" + (" up" if high is None else f" to {high:,}")
    return Rule(Annotated[int, Field(ge=low, le=high), BeforeValidator(_not_text)], wants)


def number(wants: str, **bounds: Any) -> Rule:
    """`bounds` are pydantic's `gt`, `ge`, `lt` and `le`. NaN fails each of them."""
    return Rule(Annotated[float, Field(**bounds), BeforeValidator(_not_text)], f"a number {wants}")


def text(longest: int) -> Rule:
    """A lone surrogate, which JSON can carry and no tokenizer can read, is refused."""
    return Rule(Annotated[StrictStr, Field(max_length=longest)], f"text of at most {longest:,} characters")


def choice(*names: str) -> Rule:
    return Rule(Literal[names], " or ".join(f'"{name}"' for name in names))


def optional(rule: Rule) -> Rule:
    return Rule(rule.annotation | None, rule.wants)


def listed(rule: Rule, longest: int) -> Rule:
    items: Any = list[rule.annotation]  # type: ignore[name-defined]
    wants = f"a list of at most {longest:,} items, each {rule.wants}"
    return Rule(Annotated[items, Field(max_length=longest, fail_fast=True)], wants)


def mapping(keys: Rule, values: Rule, longest: int) -> Rule:
    def short(value: object) -> object:  # pydantic would read every entry before it counts them
        if isinstance(value, dict) and len(value) > longest:
            raise ValueError("too many entries")
        return value

    entries: Any = dict[keys.annotation, values.annotation]  # type: ignore[name-defined]
    wants = f"an object of at most {longest:,} entries, each key {keys.wants} and each value {values.wants}"
    return Rule(Annotated[entries, BeforeValidator(short)], wants)


FLAG = Rule(bool, "true or false")
