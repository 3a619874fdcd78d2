"""FastAPI's check of a tenant's body, at a cost in proportion to that body.

Pydantic reports every wrong item of a list, once for each member of a union, and quotes the input in each.
"""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from pydantic_core import SchemaValidator

from kvguard.serving.identity.context import tenant_context
from kvguard.serving.text import shorten
from kvguard.sglang.hooks import Hook

MAX_ERRORS = 10

_MAX_LISTED = 1000
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_NOT_SCHEMAS = ("default", "metadata", "serialization", "config")


class _Validator:
    """Replaces a very long list of errors by their number. `fail_fast` does not cover unknown fields."""

    def __init__(self, inner: SchemaValidator) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def validate_python(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._inner.validate_python(*args, **kwargs)
        except ValidationError as error:
            if (count := error.error_count()) <= _MAX_LISTED:
                raise
        message = f"{count:,} fields are unknown or wrong"
        raise RequestValidationError([{"type": "value_error", "loc": ("body",), "msg": message}])


def stop_at_first_errors(app: FastAPI) -> None:
    """Have each collection in a body's schema end at its first wrong item. Valid bodies read the same."""
    done: set[type] = set()
    for route in app.routes:
        for field in route.dependant.body_params if hasattr(route, "dependant") else ():
            adapter, kind = field._type_adapter, field.field_info.annotation
            adapter.validator = _Validator(_fail_fast(adapter.core_schema))
            # Some routes build another route's request from their own.
            if isinstance(kind, type) and issubclass(kind, BaseModel) and kind not in done:
                done.add(kind)
                own: Any = _fail_fast(kind.__pydantic_core_schema__)
                if adapter.core_schema["type"] == "any":  # the route validates by itself, through the class
                    own = _Validator(own)
                kind.__pydantic_validator__ = own


def _fail_fast(schema: object) -> SchemaValidator:
    def changed(node: object) -> Any:
        if type(node) is list or type(node) is tuple:
            return type(node)(map(changed, node))
        if not isinstance(node, dict):
            return node
        is_schema = isinstance(node.get("type"), str)
        copy = {k: v if is_schema and k in _NOT_SCHEMAS else changed(v) for k, v in node.items()}
        return copy | {"fail_fast": True} if node.get("type") in _COLLECTIONS else copy

    return SchemaValidator(changed(schema), _use_prebuilt=False)


def init_error(original: Hook, error: object, errors: Sequence[dict[str, Any]], **details: Any) -> None:
    """A tenant's error lists only the first faults, and does not quote the body."""
    if tenant_context() is None:
        original(error, errors, **details)
    else:
        original(error, [_brief(found) for found in errors[:MAX_ERRORS]])


def _brief(error: dict[str, Any]) -> dict[str, Any]:
    where = tuple(shorten(part, 100) if isinstance(part, str) else part for part in error.get("loc", ()))
    return {"type": error.get("type"), "loc": where, "msg": shorten(error.get("msg", ""), 500)}


async def parsed_json(original: Hook, request: Any) -> Any:
    """Hand the route the body that the middleware has already parsed."""
    if (context := tenant_context()) is not None and context.document is not None:
        request._json, context.document = context.document, None
    return await original(request)


HOOKS: dict[str, Hook] = {
    "fastapi.exceptions.RequestValidationError.__init__": init_error,
    "sglang.srt.entrypoints.http_server.ORJSONRequest.json": parsed_json,
}
