"""`kvguard tenant`."""

import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kvguard.cli.options import DEFAULT_POLICY, AsJson, PolicyPath
from kvguard.cli.output import print_json, print_table, remark
from kvguard.cli.review import review_edit
from kvguard.policy import Caller, Tenant, edits
from kvguard.policy.draft import read_document
from kvguard.policy.keys import index_keys, key_digest, key_id
from kvguard.policy.schema import TenantTable
from kvguard.policy.tenants import Roster, split_share
from kvguard.policy.values import compose

_SPELLING = "It is external, so the name must be spelt as its tokens or its gateway spell it."

app = typer.Typer(no_args_is_help=True, help="Add, change, list, suspend, resume and remove tenants.")

Name = Annotated[str, typer.Argument(help="The tenant's name.")]
Group = Annotated[str | None, typer.Option(help="Share this group's cache. A new group is created.")]
Plan = Annotated[str | None, typer.Option(help="Take the settings of this plan.")]
External = Annotated[
    bool | None, typer.Option("--external/--no-external", help="It is the customer whom tokens call NAME.")
]
Scope = Annotated[str | None, typer.Option(help="tenant, user or request.")]
IdleTtl = Annotated[str | None, typer.Option(help="Free idle entries after this, as in 10m.")]
Reserved = Annotated[int | None, typer.Option(help="Never evicted for another tenant.")]
MaxCached = Annotated[int | None, typer.Option(help="Above this it evicts its own.")]
MaxRequests = Annotated[int | None, typer.Option(help="Further requests get 429.")]
MaxTokens = Annotated[int | None, typer.Option(help="Further requests wait.")]
MaxSessions = Annotated[int | None, typer.Option(help="Sessions that it may have open.")]
Weight = Annotated[float | None, typer.Option(help="Its part of the server while others wait.")]
Adapters = Annotated[
    list[str] | None, typer.Option("--lora-adapter", help="An adapter that it may name. Repeat it for each.")
]


@app.command()
def add(
    context: typer.Context,
    name: Name,
    group: Group = None,
    plan: Plan = None,
    external: External = None,
    scope: Scope = None,
    idle_ttl: IdleTtl = None,
    reserved_tokens: Reserved = None,
    max_cached_tokens: MaxCached = None,
    max_running_requests: MaxRequests = None,
    max_running_tokens: MaxTokens = None,
    max_sessions: MaxSessions = None,
    weight: Weight = None,
    lora_adapters: Adapters = None,
    policy: PolicyPath = DEFAULT_POLICY,
    as_json: AsJson = False,
) -> None:
    """Add a tenant, and print its API key once."""
    key = edits.add_tenant(policy, name, _settings(context))
    remark(f"Added {name}. Store its key now: the policy holds only the digest.")
    if as_json:
        print_json({"tenant": compose(name), "id": key_id(key_digest(key)), "key": key})
    else:
        print(key)
    if (result := review_edit(policy, tenant=name)) is None:
        return
    if result.tenant(name).external:
        remark(f"It is external: it keeps what it had as the unlisted tenant {name}, if it was one.")
        if external is None:
            remark(f"With [jwt], a token that names {name} would enter it. --no-external prevents that.")
    elif external is None and result.jwt is not None and result.jwt.listed_tenants == "external":
        remark(f"Tokens that name {name} are now refused. To list such a customer, add it with --external.")
    _note_reservations(policy, reserved_tokens)


@app.command("set")
def set_tenant(
    context: typer.Context,
    name: Name,
    group: Group = None,
    plan: Plan = None,
    external: External = None,
    scope: Scope = None,
    idle_ttl: IdleTtl = None,
    reserved_tokens: Reserved = None,
    max_cached_tokens: MaxCached = None,
    max_running_requests: MaxRequests = None,
    max_running_tokens: MaxTokens = None,
    max_sessions: MaxSessions = None,
    weight: Weight = None,
    lora_adapters: Adapters = None,
    epoch: Annotated[int | None, typer.Option(help="Raising it makes its cache unreachable.")] = None,
    id: Annotated[str | None, typer.Option(help="What its cache is derived from.")] = None,
    unset: Annotated[list[str] | None, typer.Option(help="Delete this setting. Repeat it for each.")] = None,
    policy: PolicyPath = DEFAULT_POLICY,
) -> None:
    """Change a tenant's settings. An unlisted tenant is listed, and keeps its cache."""
    settings, deleted = _settings(context), [setting.replace("-", "_") for setting in unset or ()]
    if not settings and not deleted:
        raise typer.BadParameter("give a setting, such as --max-running-requests 16, or --unset")
    before = edits.set_tenant(policy, name, settings, deleted)
    remark(f"Changed {name}.")
    if before.external and not before.keys:
        remark(_SPELLING)
    if (result := review_edit(policy, tenant=name)) is None:
        return
    tenant = result.tenant(name)
    same_cache = tenant.group is None and tenant.identity == f"tenant/{before.id or tenant.name}"
    if same_cache and (now := split_share(tenant.share)[1]) < before.epoch:
        remark(f"warning: running servers will refuse the file: the epoch fell from {before.epoch} to {now}")
    if before.group not in (None, tenant.group):
        remark(f"Raised the epoch of {before.group}, whose cache holds what {name} sent.")
    _note_reservations(policy, reserved_tokens)


@app.command("list")
def list_tenants(policy: PolicyPath = DEFAULT_POLICY, as_json: AsJson = False) -> None:
    """List the tenants with their effective settings."""
    document = read_document(policy)
    (print_json if as_json else print_table)(tenant_rows(Roster(document).tenants, index_keys(document)))


@app.command()
def suspend(name: Name, policy: PolicyPath = DEFAULT_POLICY) -> None:
    """Refuse a tenant's requests and end its streams. It keeps its keys and its cache. It may be unlisted."""
    mistakes = edits.set_suspended(policy, name, True)
    remark(f"Suspended {name}.")
    if (result := review_edit(policy, mistakes, name)) is not None and result.tenant(name).external:
        remark(_SPELLING)


@app.command()
def resume(name: Name, policy: PolicyPath = DEFAULT_POLICY) -> None:
    """Lift a suspension."""
    edits.set_suspended(policy, name, False)
    remark(f"Resumed {name}.")
    review_edit(policy)


@app.command()
def remove(
    name: Name,
    bar: Annotated[bool, typer.Option("--bar", help="Go on refusing the name, as a suspended one.")] = False,
    policy: PolicyPath = DEFAULT_POLICY,
) -> None:
    """Remove a tenant and its keys. If it is in a group, the group starts again with an empty cache."""
    group = edits.remove_tenant(policy, name, bar)
    done = f"Removed and barred {name}" if bar else f"Removed {name}"
    remark(f"{done}." if group is None else f"{done}, and raised the epoch of {group}.")
    if (result := review_edit(policy)) is not None and result.unlisted_settings is not None and not bar:
        remark(f"warning: {name} is now served as an unlisted tenant; `kvguard tenant suspend` bars the name")


def _settings(context: typer.Context) -> dict[str, Any]:
    """The options that were given, and that are named after a tenant's setting."""
    given = {name: context.params.get(name) for name in TenantTable.model_fields}
    given["lora_adapters"] = list(given["lora_adapters"] or ()) or None
    return {name: value for name, value in given.items() if value is not None}


def _note_reservations(path: Path, raised_to: int | None) -> None:
    if raised_to:
        total = sum(settings.reserved_tokens for settings in Roster(read_document(path)).shares.values())
        remark(
            f"Reservations add up to {total:,} tokens. A server whose pool is not larger refuses the file."
        )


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
            "plan": tenant.plan,
            "external": tenant.external,
        }
        for tenant in tenants.values()
    ]
