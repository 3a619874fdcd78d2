"""One audit, from first contact to its report."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from kvguard.audit import access, batches, handles, order, request_ids, routing
from kvguard.audit.client import Client, ProbeError
from kvguard.audit.findings import Finding, Report, Verdict
from kvguard.audit.reuse import check_reuse
from kvguard.audit.routes import Route, find_model, find_routes
from kvguard.audit.settings import Settings
from kvguard.audit.statistics import Plan
from kvguard.audit.subjects import describe_servers

Progress = Callable[[str, int, int, int], None]
"""Called with the current check, the checks done, the checks in all, and the requests sent."""

_Feature = tuple[str, str, Callable[[Client, Route, str], Awaitable[Finding]]]
"""A check that needs one particular route: its name, that route, and its probe."""

_FEATURES = (
    (request_ids.SAME_ID, "/generate", request_ids.check_request_id),
    (request_ids.ID_PREFIX, "/generate", request_ids.check_request_id),
    (request_ids.ABORT, "/generate", request_ids.check_request_id),
    (handles.SESSION, "/generate", handles.check_session),
    (handles.STREAMING_SESSION, "/generate", handles.check_session),
    (handles.STORED_RESPONSE, "/v1/responses", handles.check_stored_response),
)
# These come last, and the one that can stop the server last of all.
_BATCH_OUTPUTS = (
    (batches.LOGPROBS, "/generate", batches.check_values),
    (batches.HIDDEN_STATES, "/generate", batches.check_values),
    (batches.EMPTY_PROMPT, "/v1/completions", batches.check_empty_prompt),
)


def run_audit(settings: Settings, progress: Progress | None = None) -> Report:
    """Audit the server at `settings.url`. Raise `AuditError` if it does not serve both callers."""
    return asyncio.run(_audit(settings, progress))


async def _audit(settings: Settings, progress: Progress | None) -> Report:
    started, clock = datetime.now(UTC), time.monotonic()
    findings: list[Finding] = []
    checks: dict[str, Callable[[], Awaitable[Finding]]] = {}

    def advance() -> None:
        if progress:
            progress(list(checks)[len(findings)], len(findings), len(checks), client.requests)

    async with contextlib.aclosing(Client(settings)) as client:
        model = await find_model(client)
        routes, others = await find_routes(client, model)
        servers, routed = await describe_servers(settings), routing.routes_to_check(routes)
        # Times and counts on each route, response order, and routing.
        plan = Plan.of(settings, measurements=2 * len(routes) + 1 + len(routed))
        for route in routes:
            checks[route.path] = partial(check_reuse, client, route, plan, advance)
        checks[order.CHECK] = partial(order.check_order, client, routes[0], plan, advance)
        for name, choices in routed.items():
            checks[name] = partial(routing.check_first, client, choices, name, plan, advance)
        by_path = {route.path: route for route in routes}

        def add(features: Sequence[_Feature]) -> None:
            for name, path, probe in features:
                if path in by_path:
                    checks[name] = partial(probe, client, by_path[path], name)
                else:
                    others.append(Finding(name, Verdict.SKIPPED, f"Needs {path}."))

        add(_FEATURES)
        checks[access.NO_KEY] = partial(access.check_no_key, client, routes)
        checks[access.OPERATOR_ROUTES] = partial(access.check_operator_routes, client)
        if settings.batch_outputs:
            add(_BATCH_OUTPUTS)
        else:
            others.append(batches.NOT_RUN)

        for name, check in checks.items():
            advance()
            try:
                findings.append(await check())
            except ProbeError as error:
                findings.append(Finding.failed(name, error))

    return Report(
        url=settings.url,
        model=model and client.quote(model),
        started=started.isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - clock, 1),
        requests=client.requests,
        prompt_tokens=settings.prompt_tokens,
        alpha=settings.alpha,
        same_caller=settings.a == settings.b,
        plan=plan,
        findings=sorted(findings + others, key=lambda finding: list(Verdict).index(finding.verdict)),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        kvguard=version("kvguard"),
        servers=servers,
    )
