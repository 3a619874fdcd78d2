"""`kvguard key`."""

import math
import re
import sys
import time
from datetime import UTC, datetime
from typing import Annotated

import typer

from kvguard.cli.options import DEFAULT_POLICY, AsJson, PolicyPath
from kvguard.cli.output import print_json, print_table, remark
from kvguard.cli.review import review_edit
from kvguard.policy import Caller, edits, key_digest
from kvguard.policy.draft import read_document
from kvguard.policy.keys import Role, index_keys, key_id
from kvguard.policy.values import compose, read_duration, read_moment

app = typer.Typer(no_args_is_help=True, help="Add, list and revoke API keys.")

_WHEN = "a duration such as 30d, a date, or a time such as 2030-01-31T12:00:00Z"


@app.command()
def add(
    tenant: Annotated[str | None, typer.Argument(help="The tenant that gets the key.")] = None,
    admin: Annotated[bool, typer.Option("--admin", help="An admin key.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="A key for metrics and status.")] = False,
    gateway: Annotated[bool, typer.Option("--gateway", help="A key for a trusted proxy.")] = False,
    router: Annotated[bool, typer.Option("--router", help="A key for a router's probes.")] = False,
    expires: Annotated[str | None, typer.Option(help=f"When it stops working: {_WHEN}.")] = None,
    policy: PolicyPath = DEFAULT_POLICY,
    as_json: AsJson = False,
) -> None:
    """Add a key beside the present ones, and print it once."""
    wanted: dict[Role, bool] = {
        "tenant": tenant is not None,
        "admin": admin,
        "metrics": metrics,
        "gateway": gateway,
        "router": router,
    }
    roles = [role for role, chosen in wanted.items() if chosen]
    if len(roles) != 1:
        raise typer.BadParameter("give a tenant, or one of --admin, --metrics, --gateway and --router")
    until = _future(expires, "--expires")
    key = edits.add_key(policy, Caller(roles[0], tenant), until)
    id = key_id(key_digest(key))
    remark(f"Added the key with id {id}. Store it now: the policy holds only its digest.")
    if as_json:
        holder = {"role": roles[0], "tenant": tenant and compose(tenant)}
        print_json({"id": id, **holder, "expires": until and _timestamp(until), "key": key})
    else:
        print(key)
    review_edit(policy)


@app.command("list")
def list_keys(policy: PolicyPath = DEFAULT_POLICY, as_json: AsJson = False) -> None:
    """List each key's id, holder and expiry."""
    rows = [
        {
            "id": key_id(digest),
            "role": caller.role,
            "tenant": caller.tenant,
            "expires": None if expires == math.inf else _timestamp(expires),
            "expired": expires <= time.time(),
        }
        for digest, (caller, expires) in index_keys(read_document(policy)).items()
    ]
    (print_json if as_json else print_table)(rows)


@app.command()
def revoke(
    id: Annotated[
        str, typer.Argument(help="The key's id or digest, or - to read the key from standard input.")
    ],
    after: Annotated[str | None, typer.Option(help=f"Let it work until then: {_WHEN}.")] = None,
    policy: PolicyPath = DEFAULT_POLICY,
) -> None:
    """Revoke a key, now or after an overlap with its successor. The cache stays warm."""
    if id == "-":
        digest = key_digest(sys.stdin.readline().strip())
    elif match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{8,64})", id.strip().lower()):
        digest = f"sha256:{match[1]}"
    else:
        raise typer.BadParameter("give an id from `kvguard key list`, or - and the key on standard input")
    at = _future(after, "--after")
    caller, mistakes = edits.revoke(policy, digest, at)
    key = f"key {key_id(digest)} ({caller.tenant or caller.role})"
    remark(f"Revoked {key}." if at is None else f"The {key} expires by {_timestamp(at)}.")
    review_edit(policy, mistakes)


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _future(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    try:
        moment = read_moment(text) if "-" in text else time.time() + read_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None
    if moment <= time.time():
        raise typer.BadParameter("is in the past", param_hint=option)
    return math.ceil(moment)
