"""`kvguard tenant`."""

import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kvguard.cli.options import DEFAULT_POLICY, AsJson, PolicyPath
from kvguard.cli.output import print_json, print_table, remark
from kvguard.policy import Caller, Tenant, edits
from kvguard.policy.draft import read_document
from kvguard.policy.keys import index_keys
from kvguard.policy.tenants import Roster, split_share

app = typer.Typer(no_args_is_help=True, help="Add, list, suspend, resume and remove tenants.")

Name = Annotated[str, typer.Argument(help="The tenant's name.")]


@app.command()
def add(
    name: Name,
    group: Annotated[
        str | None, typer.Option(help="Share this group's cache. A new group is created.")
    ] = None,
    scope: Annotated[str | None, typer.Option(help="tenant, user or request.")] = None,
    idle_ttl: Annotated[str | None, typer.Option(help="Free idle entries after this, as in 10m.")] = None,
    reserved_tokens: Annotated[int | None, typer.Option(help="Never evicted for another tenant.")] = None,
    max_cached_tokens: Annotated[int | None, typer.Option(help="Above this it evicts its own.")] = None,
    max_running_requests: Annotated[int | None, typer.Option(help="Further requests get 429.")] = None,
    max_running_tokens: Annotated[int | None, typer.Option(help="Further requests wait.")] = None,
    max_sessions: Annotated[int | None, typer.Option(help="Sessions that it may have open.")] = None,
    weight: Annotated[float | None, typer.Option(help="Its part of the server while others wait.")] = None,
    policy: PolicyPath = DEFAULT_POLICY,
) -> None:
    """Add a tenant, and print its API key once."""
    settings = {
        "group": group,
        "scope": scope,
        "idle_ttl": idle_ttl,
        "reserved_tokens": reserved_tokens,
        "max_cached_tokens": max_cached_tokens,
        "max_running_requests": max_running_requests,
        "max_running_tokens": max_running_tokens,
        "max_sessions": max_sessions,
        "weight": weight,
    }
    key = edits.add_tenant(
        policy, name, {what: value for what, value in settings.items() if value is not None}
    )
    remark(f"Added {name}. Store its key now: the policy holds only the digest.")
    print(key)


@app.command("list")
def list_tenants(policy: PolicyPath = DEFAULT_POLICY, as_json: AsJson = False) -> None:
    """List the tenants with their effective settings."""
    document = read_document(policy)
    (print_json if as_json else print_table)(tenant_rows(Roster(document).tenants, index_keys(document)))


@app.command()
def suspend(name: Name, policy: PolicyPath = DEFAULT_POLICY) -> None:
    """Refuse a tenant's requests and end its streams. It keeps its keys and its cache."""
    mistakes = edits.set_suspended(policy, name, True)
    remark(f"Suspended {name}.")
    warn_of_mistakes(policy, mistakes)


@app.command()
def resume(name: Name, policy: PolicyPath = DEFAULT_POLICY) -> None:
    """Lift a suspension."""
    edits.set_suspended(policy, name, False)
    remark(f"Resumed {name}.")


@app.command()
def remove(name: Name, policy: PolicyPath = DEFAULT_POLICY) -> None:
    """Remove a tenant and its keys. If it is in a group, the group starts again with an empty cache."""
    group = edits.remove_tenant(policy, name)
    remark(f"Removed {name}." if group is None else f"Removed {name}, and raised the epoch of {group}.")


def warn_of_mistakes(policy: Path, mistakes: str | None) -> None:
    if mistakes is not None:
        remark("warning: running servers take this change, but none will start until these are mended:")
        remark("\n".join(f"{policy}: {line}" for line in mistakes.split("\n")))


def tenant_rows(
    tenants: Mapping[str, Tenant], keys: Mapping[str, tuple[Caller, float]]
) -> list[dict[str, Any]]:
    now = time.time()
    valid_keys = Counter(caller.tenant for caller, expires in keys.values() if now < expires)
    return [
        {
            "tenant": tenant.name,
            "suspended": tenant.suspended,
            "group": tenant.group,
            "valid_keys": valid_keys[tenant.name],
            "scope": tenant.settings.scope,
            "epoch": split_share(tenant.share)[1],
            "idle_ttl_seconds": tenant.settings.idle_ttl,
            "reserved_tokens": tenant.settings.reserved_tokens,
            "max_cached_tokens": tenant.settings.max_cached_tokens,
            "max_running_requests": tenant.max_running_requests,
            "lora_adapters": sorted(tenant.lora_adapters),
            "max_running_tokens": tenant.max_running_tokens,
            "max_sessions": tenant.max_sessions,
            "weight": tenant.weight,
        }
        for tenant in tenants.values()
    ]
