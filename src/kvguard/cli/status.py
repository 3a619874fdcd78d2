"""`kvguard status`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from kvguard.cli import servers
from kvguard.cli.options import DEFAULT_POLICY, POLICY_VARIABLE, AsJson
from kvguard.cli.output import print_json, print_table, remark
from kvguard.errors import PolicyError
from kvguard.policy.policy import fingerprint, load_without_secret
from kvguard.policy.reading import blame, read_bytes

_FORMAT = 1
_COLUMNS = ("policy", "kvguard", "sglang", "guards", "given_up", "incidents", "running")


def status(
    urls: servers.Urls = None,
    routers: servers.Routers = None,
    names: servers.Names = None,
    policy: Annotated[
        Path | None,
        typer.Option(envvar=POLICY_VARIABLE, help="The file that should be in force. Needs no secret."),
    ] = None,
    timeout: servers.Timeout = 10,
    as_json: AsJson = False,
) -> None:
    """Show one row for each server or edge: the policy in force, the guards and the incidents.

    The key comes from KVGUARD_METRICS_KEY or KVGUARD_ADMIN_KEY. Exits with 1 unless every state is ok.
    """
    key = servers.read_key("KVGUARD_METRICS_KEY", "KVGUARD_ADMIN_KEY", what="a metrics or an admin key")
    wanted = None
    if policy is not None or DEFAULT_POLICY.exists():
        policy = policy or DEFAULT_POLICY
        wanted = _fingerprint_of(policy)
    with servers.client(timeout) as http:
        found = servers.find(http, urls, routers, names)
        answers = servers.ask_all(http, found, key, "/kvguard/status") + found.failures
    rows = [_row(answer) for answer in answers]
    in_force = Counter(row["policy"] for row in rows if row["policy"])
    if wanted is None and in_force:
        wanted = in_force.most_common(1)[0][0]
    for row in rows:
        if row["state"] == "ok" and row["policy"] != wanted:
            row["state"] = "lags" if policy else "differs"
    ok = all(row["state"] == "ok" for row in rows)
    if as_json:
        listed = [row | {"answer": answer.get("answer")} for row, answer in zip(rows, answers, strict=True)]
        print_json({"version": _FORMAT, "ok": ok, "policy": wanted, "servers": listed})
    else:
        # The list of what is guarded is long, and the same on every sound server.
        print_table([row | {"guards": row["guards"] and len(row["guards"])} for row in rows])
    if wanted is not None:
        remark(f"{policy} is policy {wanted}." if policy else f"Most servers have policy {wanted}.")
    if not ok:
        raise typer.Exit(1)


def _fingerprint_of(path: Path) -> str:
    """A file that does not load is no reason to withhold the status, since servers may be refusing it."""
    with blame(path):
        content = read_bytes(path)
    try:
        return load_without_secret(path).fingerprint
    except PolicyError as error:
        remark(f"warning: {error}")
        return fingerprint(content)


def _row(server: servers.Answer) -> dict[str, Any]:
    row = {"url": server["url"], "state": "missed", **dict.fromkeys(_COLUMNS), "error": server.get("error")}
    if not server["ok"]:
        return row
    try:
        return row | _read(server["answer"])
    except (AttributeError, LookupError, TypeError):
        return row | {"error": "the answer is not a kvguard status"}


def _read(status: dict[str, Any]) -> dict[str, Any]:
    error = status["policy"]["error"]
    row = {
        "state": "stuck" if not status["active"] else "refuses its file" if error else "ok",
        "policy": str(status["policy"]["fingerprint"]),
        "kvguard": status["kvguard"],
        "error": error,
    }
    if status.get("role") == "edge":
        return row | {"sglang": "(edge)"}
    return row | {
        "sglang": status["sglang"],
        "guards": list(map(str, status["guarded"])),
        "given_up": list(map(str, status["given_up"])),
        "incidents": sum(sum(replica["violations"].values()) for replica in status["replicas"]),
        "running": sum(tenant["running"] for tenant in status["tenants"].values()),
    }
