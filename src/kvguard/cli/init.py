"""`kvguard init`."""

from typing import Annotated

import typer

from kvguard.cli.options import DEFAULT_POLICY, AsJson, PolicyPath
from kvguard.cli.output import print_json, print_table, remark
from kvguard.policy.files import create


def init(
    tenant: Annotated[list[str] | None, typer.Option(help="A tenant's name. Repeat it for each.")] = None,
    policy: PolicyPath = DEFAULT_POLICY,
    as_json: AsJson = False,
) -> None:
    """Write a new policy and its secret, and print each API key once."""
    created = create(policy, tenant or [])
    remark(f"Wrote {created.path} and {created.secret_path}. Keep the secret out of version control.")
    remark("Store these keys now: the policy holds only their digests.")
    if as_json:
        print_json(
            {"tenants": created.tenant_keys, "admin": created.admin_key, "metrics": created.metrics_key}
        )
        return
    keys = [("tenant", name, key) for name, key in created.tenant_keys.items()]
    rows = [*keys, ("admin", None, created.admin_key), ("metrics", None, created.metrics_key)]
    print_table([{"role": role, "tenant": name, "key": key} for role, name, key in rows])
