"""`kvguard check`."""

import dataclasses
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvguard.cli import preflight
from kvguard.cli.options import DEFAULT_POLICY, POLICY_VARIABLE, AsJson
from kvguard.cli.output import print_json, print_table, remark
from kvguard.cli.review import review
from kvguard.cli.tenant import tenant_rows
from kvguard.policy import Policy, Tenant
from kvguard.policy.reading import SECRET_VARIABLE

_FLAGS = "kvguard.flags"


class CheckCommand(TyperCommand):
    """Keeps what follows `--` apart, where the parser would take its first word for FILE."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            ours, flags = args[: args.index("--")], args[args.index("--") + 1 :]
            if not (len(flags) == 1 and os.path.isfile(flags[0])):  # `check -- FILE`
                args, ctx.meta[_FLAGS] = ours, flags
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- FLAGS]"]


def check(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(envvar=POLICY_VARIABLE, help="The policy file.")] = DEFAULT_POLICY,
    also_file: Annotated[Path | None, typer.Option("--policy", help="The same as FILE.")] = None,
    as_json: AsJson = False,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help=preflight.GPU_HELP)] = None,
) -> None:
    """Print the effective policy, or exit with 2 and say what is wrong and where.

    With `--` and the flags of `kvguard serve`, tell instead whether that server would start, and at which
    level. That needs no GPU and no weights.
    """
    policy = Policy.load(also_file or file)
    if _FLAGS in context.meta:
        warn(policy)
        review(policy)
        raise typer.Exit(0 if preflight.would_start(context.meta[_FLAGS], policy, gpu, as_json) else 2)
    if gpu is not None:
        raise typer.BadParameter("it needs `--` and a server's flags after it", param_hint="--gpu")
    summary, tenants = _summary(policy), tenant_rows(policy.tenants, policy.keys)
    if as_json:
        print_json(summary | {"tenants": tenants})
    else:
        summary |= {f"plans.{name}": plan for name, plan in summary.pop("plans").items()}
        print_table([{"setting": name, "value": _flatten(value)} for name, value in summary.items()])
        print()
        print_table(tenants)
    warn(policy)
    review(policy)


def warn(policy: Policy) -> None:
    for warning in _warnings(policy):
        remark(f"warning: {warning}")


def _summary(policy: Policy) -> dict[str, Any]:
    now, unlisted = time.time(), policy.unlisted_settings
    roles = Counter(caller.role for caller, expires in policy.keys.values() if now < expires)
    return {
        "policy": str(policy.path),
        "fingerprint": policy.fingerprint,
        "valid_keys": {role: roles[role] for role in ("tenant", "gateway", "admin", "metrics", "router")},
        "unlisted_tenants": "refuse" if unlisted is None else dataclasses.asdict(unlisted),
        "identity_hook": policy.identity_hook,
        "gateway": policy.gateway.model_dump(exclude={"keys", "identity_hook"}),
        "jwt": policy.jwt and policy.jwt.model_dump(),
        "plans": {name: _plan_row(plan) for name, plan in policy.roster.plans.items()},
        "anonymous_tenant": policy.anonymous_tenant,
        "public_prefixes": [prefix.name for prefix in policy.public_prefixes],
        "guard": policy.guard.model_dump(),
        "limits": dict(policy.limits),
        "event_log": str(policy.event_log or "standard error"),
        "usage_log": policy.usage_log and str(policy.usage_log),
    }


def _plan_row(plan: Tenant) -> dict[str, Any]:
    return {
        **dataclasses.asdict(plan.settings),
        **{
            name: getattr(plan, name)
            for name in ("max_running_requests", "max_running_tokens", "max_sessions")
        },
        "weight": plan.weight,
        "lora_adapters": sorted(plan.lora_adapters),
    }


def _flatten(value: object) -> object:
    if isinstance(value, dict):
        return " ".join(f"{name}={_flatten(part)}" for name, part in value.items() if part not in (None, []))
    if isinstance(value, list):
        return ",".join(value) or None
    if isinstance(value, tuple):
        return ",".join(value) or "inline"
    if isinstance(value, bool):
        return str(value).lower()
    return value


def _warnings(policy: Policy) -> Iterator[str]:
    if SECRET_VARIABLE not in os.environ and policy.secret_path and policy.secret_path.stat().st_mode & 0o006:
        yield f"every user of this machine can open {policy.secret_path}; run chmod 600 on it"
    now = time.time()
    if expired := sum(expires <= now for _, expires in policy.keys.values()):
        yield f"expired keys: {expired}; `kvguard key list` shows them"
    yield from policy.concessions()
    if not policy.guard.check_pages:
        yield "check_pages = false: a request that points at another tenant's pages goes unnoticed"
    if not policy.guard.scrub:
        yield "scrub = false: freed pages keep their contents until they are overwritten"
