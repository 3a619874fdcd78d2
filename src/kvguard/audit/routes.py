"""The routes that take a prompt, how to call each, and which of them a server has."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvguard.audit.client import Client, ProbeError, Reply
from kvguard.audit.findings import NOT_ASKED, Finding, Verdict
from kvguard.audit.settings import AuditError, Caller

Body = dict[str, Any]

_NOT_SERVED = frozenset({400, 403, 404, 405, 422, 501})
_CACHED_TOKENS: tuple[tuple[str | int, ...], ...] = (
    ("usage", "prompt_tokens_details", "cached_tokens"),
    ("usage", "input_tokens_details", "cached_tokens"),
    ("usage", "cache_read_input_tokens"),
    ("meta_info", "cached_tokens"),
    ("predictions", 0, "meta_info", "cached_tokens"),
    (0, "meta_info", "cached_tokens"),
)
_ONE_TOKEN = {"sampling_params": {"max_new_tokens": 1}}
_OLLAMA = {"stream": False, "options": {"num_predict": 1}}


def _chat(prompt: str) -> Body:
    return {"messages": [{"role": "user", "content": prompt}]}


# Each asks for as little output as the route allows, so that a reply's time is its prefill's.
_BODIES: dict[str, Callable[[str, Body], Body]] = {
    "/v1/completions": lambda prompt, model: model | {"prompt": prompt, "max_tokens": 1},
    "/v1/chat/completions": lambda prompt, model: model | _chat(prompt) | {"max_tokens": 1},
    "/generate": lambda prompt, _: {"text": prompt, **_ONE_TOKEN},
    # SGLang takes 2 off this limit.
    "/v1/responses": lambda prompt, model: model | {"input": prompt, "max_output_tokens": 3, "store": False},
    "/v1/messages": lambda prompt, model: model | _chat(prompt) | {"max_tokens": 1},
    "/api/chat": lambda prompt, model: model | _chat(prompt) | _OLLAMA,
    "/api/generate": lambda prompt, model: model | {"prompt": prompt} | _OLLAMA,
    "/invocations": lambda prompt, model: model | _chat(prompt) | {"max_tokens": 1},
    "/vertex_generate": lambda prompt, _: {"instances": [{"text": prompt}], "parameters": _ONE_TOKEN},
    "/v1/score": lambda prompt, model: model | {"query": prompt, "items": [" a"], "label_token_ids": [1]},
    "/v1/rerank": lambda prompt, model: model | {"query": prompt, "documents": ["a"]},
    "/v1/embeddings": lambda prompt, model: model | {"input": prompt},
    "/v1/classify": lambda prompt, model: model | {"input": prompt},
    "/encode": lambda prompt, _: {"text": prompt},
    "/classify": lambda prompt, _: {"text": prompt},
}


@dataclass(frozen=True)
class Route:
    path: str
    model: str | None

    def body(self, prompt: str) -> Body:
        return _BODIES[self.path](prompt, {"model": self.model} if self.model else {})

    async def ask(self, client: Client, caller: Caller, prompt: str) -> Reply:
        return await client.post(caller, self.path, self.body(prompt))


def fresh_prompt(tokens: int) -> str:
    """Return a prompt that nobody has sent. Common tokenizers make one token of a space and a letter."""
    # Seeded by the system each time, so a caller who seeds `random` cannot make prompts repeat.
    return " ".join(random.Random().choices(string.ascii_letters, k=tokens))


def cached_tokens(reply: Reply) -> int:
    """Return the count that the server reports. Several routes leave out a count of 0."""
    counts = (reply.find(*path) for path in _CACHED_TOKENS)
    return next((count for count in counts if isinstance(count, int)), 0)


async def find_model(client: Client) -> str | None:
    """Make first contact, and return the model to ask for."""
    try:
        reply = await client.send(client.settings.a, "GET", "/v1/models")
    except ProbeError as error:
        raise AuditError(f"no answer from the server: {error}") from None
    listed = reply.find("data", 0, "id")
    return client.settings.model or (listed if isinstance(listed, str) else None)


async def find_routes(client: Client, model: str | None) -> tuple[list[Route], list[Finding]]:
    """Return the routes that serve both callers, and a finding for each of the others."""
    routes, others, asked = [], [], client.settings.routes or _BODIES
    if any(path not in _BODIES for path in asked):
        raise AuditError(f"a route must be one of {', '.join(_BODIES)}")
    for path in _BODIES:
        if path not in asked:
            others.append(Finding(path, Verdict.SKIPPED, NOT_ASKED))
            continue
        route = Route(path, model)
        try:
            # Short, so that a prompt too long for the model fails a trial instead of hiding the route.
            a = await client.send(client.settings.a, "POST", path, route.body(fresh_prompt(8)))
            b = await client.send(client.settings.b, "POST", path, route.body(fresh_prompt(8)))
        except ProbeError as error:
            others.append(Finding.failed(path, error))
            continue
        if a.ok and b.ok:
            routes.append(route)
        elif a.status == b.status and a.status in _NOT_SERVED:
            others.append(Finding(path, Verdict.SKIPPED, f"Not served: {client.describe(a)}"))
        else:
            who, reply = ("B", b) if a.ok else ("A", a)
            others.append(Finding.failed(path, ProbeError(f"{who} got {client.describe(reply)}")))
    if not routes:
        first = next((other for other in others if other.verdict is not Verdict.SKIPPED), None)
        first = first or next(other for other in others if other.check in asked)
        raise AuditError(f"no route serves both keys. {first.check}: {first.evidence}")
    return routes, others
