"""`kvguard audit`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from kvguard.audit import Caller, Report, Settings

_EXIT_CODES = {"isolated": 0, "leak": 1, "inconclusive": 3}
_WRONG_CALL = 2


def audit(
    url: Annotated[str, typer.Option(help="Your server, or the address that tenants get.")],
    json: Annotated[Path | None, typer.Option(help="Write the report here as JSON.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the report here as one page.")] = None,
    model: Annotated[str | None, typer.Option(help="By default, the first that the server lists.")] = None,
    prompt_tokens: Annotated[int, typer.Option(help="Longer prompts make hits easier to time.")] = 600,
    max_trials: Annotated[int, typer.Option(help="For each route; most stop much sooner.")] = 400,
    effect: Annotated[float, typer.Option(help="The AUC that 'isolated' has to rule out.")] = 0.7,
    alpha: Annotated[float, typer.Option(help="The chance of a false alarm, over the audit.")] = 0.001,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for one reply.")] = 120,
    user_a: Annotated[str | None, typer.Option(help="A's X-User-Id.")] = None,
    user_b: Annotated[str | None, typer.Option(help="B's X-User-Id.")] = None,
    tenant_a: Annotated[str | None, typer.Option(help="A's X-Tenant-Id, with a gateway key.")] = None,
    tenant_b: Annotated[str | None, typer.Option(help="B's X-Tenant-Id, with a gateway key.")] = None,
    batch_outputs: Annotated[
        bool,
        typer.Option(
            "--batch-outputs",
            help="Look for outputs that cross a batch. Off by default: it can stop an unguarded server.",
        ),
    ] = False,
    status_urls: Annotated[
        list[str] | None,
        typer.Option("--status-url", help="A server whose status the report records. By default, --url."),
    ] = None,
    routes: Annotated[
        list[str] | None,
        typer.Option(
            "--route", help="Send prompts only to this route, such as /generate. Repeat it for each."
        ),
    ] = None,
) -> None:
    """Check from outside that a server you run keeps two callers apart.

    Their keys come from KVGUARD_KEY_A and KVGUARD_KEY_B. With KVGUARD_METRICS_KEY, the report also records
    each server's versions, policy and guards.

    Exits 0 (isolated), 1 (leak), 2 (wrong call) or 3 (inconclusive).
    """
    from rich.console import Console

    from kvguard.audit import AuditError, Caller, Settings
    from kvguard.audit.terminal import print_report

    try:
        a, b = _caller("A", user_a, tenant_a), _caller("B", user_b, tenant_b)
        metrics_key = os.environ.get("KVGUARD_METRICS_KEY", "").strip()
        if status_urls and not metrics_key:
            raise AuditError("--status-url needs a metrics key in KVGUARD_METRICS_KEY")
        limits = (prompt_tokens, max_trials, effect, alpha, timeout)
        operator = Caller(metrics_key) if metrics_key else None
        lists = tuple(status_urls or ()), tuple(routes or ())
        settings = Settings(url, a, b, model, *limits, batch_outputs, operator, *lists)
        _check_outputs([path for path in (json, html) if path])
        report = _run(settings)
        print_report(report, Console())
        if json:
            json.write_text(report.to_json(), encoding="utf-8")
        if html:
            from kvguard.audit.page import render_page

            html.write_text(render_page(report), encoding="utf-8")
    except (AuditError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(_WRONG_CALL) from None
    raise typer.Exit(_EXIT_CODES[report.verdict])


def _caller(name: str, user: str | None, tenant: str | None) -> "Caller":
    from kvguard.audit import AuditError, Caller

    variable = f"KVGUARD_KEY_{name}"
    if not (key := os.environ.get(variable, "").strip()):
        raise AuditError(f"set {variable} to caller {name}'s API key")
    try:
        return Caller(key, user, tenant)
    except AuditError as error:
        raise AuditError(f"caller {name}: {error}") from None


def _check_outputs(paths: list[Path]) -> None:
    """Find a bad path now, not after minutes of trials."""
    from kvguard.audit import AuditError

    if len({path.resolve() for path in paths}) < len(paths):
        raise AuditError("--json and --html name the same file")
    for path in paths:
        if path.is_dir():
            raise AuditError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise AuditError(f"cannot write {path}: its folder is missing, or permission is denied")


def _run(settings: "Settings") -> "Report":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from kvguard.audit import run_audit

    console = Console(stderr=True)
    columns = (
        "{task.description:<22}",
        BarColumn(),
        MofNCompleteColumn(),
        "{task.fields[requests]} requests",
    )
    # Drawn between trials only: a refresh thread would disturb the times being taken.
    with Progress(
        *columns, TimeElapsedColumn(), console=console, auto_refresh=False, transient=True
    ) as progress:
        task = progress.add_task("finding routes", total=None, requests=0)

        def show(check: str, done: int, total: int, requests: int) -> None:
            if not console.is_terminal and check != progress.tasks[0].description:
                print(f"[{done + 1}/{total}] {check}", file=sys.stderr)
            progress.update(task, description=check, completed=done, total=total, requests=requests)
            progress.refresh()

        return run_audit(settings, show)
