"""What the door reads in a parsed body: the user, the salt, and the size of the prompts."""

from typing import Any

from kvguard.serving.bounds.prompts import PromptError, PromptLimit
from kvguard.sglang.http.bodies import Body
from kvguard.sglang.http.identity import Visit
from kvguard.sglang.http.refusals import Refusal
from kvguard.sglang.http.routes import Route

LARGE_BYTES = 16384
LARGE_PARTS = 256
"""A smaller request is rendered and tokenized in a few milliseconds."""

_OURS = ("cache_salt", "user", "safety_identifier")


def named_user(document: Any, route: Route) -> str | None:
    if not isinstance(document, dict):
        return None
    if route.dialect == "anthropic":
        metadata = document.get("metadata")
        user = metadata.get("user_id") if isinstance(metadata, dict) else None
    else:
        user = document.get("user") or document.get("safety_identifier")
    if not isinstance(user, str | None):
        raise Refusal("bad_identity", "the user id must be text")
    return user


def take_in(visit: Visit, route: Route, body: Body, document: Any, manager: Any) -> None:
    """Raise Refusal, or note on the visit what later steps need."""
    fields = document if isinstance(document, dict) else {}
    limit = _prompt_limit(route, fields, manager)
    try:
        characters = limit.check(fields, route.batch) if route.runs_model or route.counts_tokens else 0
    except PromptError as error:
        raise Refusal("too_large", str(error), 400) from None
    visit.prompt_limit, visit.bytes_left = limit, limit.characters
    visit.is_large = (
        max(body.size, characters) > LARGE_BYTES
        or body.parts > LARGE_PARTS
        or fields.get("previous_response_id") is not None
        or (route.dialect == "responses" and isinstance(fields.get("input"), list))  # may be compressed
    )
    if route.runs_model:
        visit.cache_salt = _salt(fields.get("cache_salt"), route)
    if route.strict:
        for name in _OURS:
            fields.pop(name, None)
    visit.document = None if route.takes_form else document


def _prompt_limit(route: Route, fields: dict[str, Any], manager: Any) -> PromptLimit:
    context = manager.model_config.context_len
    if route.counts_tokens:
        return PromptLimit(context, counting=True)
    asked = fields.get("truncate", "END") if route.dialect == "cohere" else fields.get("embedding_truncate")
    if asked == "START":
        return PromptLimit(context, keep="end")
    # System One shortens its state for some models.
    truncates = asked == "END" or manager.allow_auto_truncate or route.path == "/v1/systemone"
    return PromptLimit(context, keep="start" if truncates else None)


def _salt(given: object, route: Route) -> str | None:
    if isinstance(given, str | None):
        return given
    if isinstance(given, list) and route.salts_items:
        return None
    raise Refusal("bad_identity", "cache_salt must be text")
