"""What the middleware reads in a parsed body: the user, the client's salt, and the size of the prompts."""

from collections.abc import Mapping

from kvguard.serving.asgi.bodies import Body
from kvguard.serving.bounds.json_shape import MAX_VALUES
from kvguard.serving.bounds.prompts import PromptError, PromptLimit
from kvguard.serving.engine import Server
from kvguard.serving.identity.context import RequestContext
from kvguard.serving.refusals import Refusal
from kvguard.serving.routes import Route

LARGE_BYTES = 16384
LARGE_PARTS = 256
"""A smaller request is rendered and tokenized in a few milliseconds."""

_READ_BY_KVGUARD = ("cache_salt", "user", "safety_identifier")


async def read(body: Body, route: Route, server: Server) -> object:
    """Return the parsed body. Raises Refusal, or ClientDisconnect."""
    if route.takes_form:
        return await body.read_form(decompress=server.decompresses_bodies)
    longest_prompt = max(server.context_len, MAX_VALUES // 2 if server.truncates_prompts else 0)
    return await body.read_json(longest_prompt, decompress=server.decompresses_bodies)


def named_user(document: object, route: Route) -> str | None:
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


def check(context: RequestContext, route: Route, body: Body, document: object, server: Server) -> None:
    """Raise Refusal, or note on the context what later steps need."""
    fields = document if isinstance(document, dict) else {}
    limit = _prompt_limit(route, fields, server)
    try:
        characters = limit.check(fields, route.batch) if route.runs_model or route.counts_tokens else 0
    except PromptError as error:
        raise Refusal("too_large", str(error), 400) from None
    context.prompt_limit, context.bytes_left = limit, limit.characters
    context.is_large = (
        max(body.size, characters) > LARGE_BYTES
        or body.parts > LARGE_PARTS
        or fields.get("previous_response_id") is not None
        or (route.dialect == "responses" and isinstance(fields.get("input"), list))  # may hold zlib data
    )
    if route.runs_model:
        in_body = fields.get("cache_salt")
        context.cache_salt = context.hints.salt(in_body) or _salt(in_body, route)
    if route.strict:
        for name in _READ_BY_KVGUARD:
            fields.pop(name, None)
    context.document = None if route.takes_form else document


def _prompt_limit(route: Route, fields: Mapping[str, object], server: Server) -> PromptLimit:
    if route.counts_tokens:
        return PromptLimit(server.context_len, counting=True)
    asked = fields.get("truncate", "END") if route.dialect == "cohere" else fields.get("embedding_truncate")
    if asked == "START":
        return PromptLimit(server.context_len, keep="end")
    # For some models, /v1/systemone cuts its `state` field to fit.
    truncates = asked == "END" or server.truncates_prompts or route.path == "/v1/systemone"
    return PromptLimit(server.context_len, keep="start" if truncates else None)


def _salt(given: object, route: Route) -> str | None:
    if isinstance(given, str | None):
        return given
    if isinstance(given, list) and route.salts_items:
        return None
    raise Refusal("bad_identity", "cache_salt must be text")
