"""`kvguard purge`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from kvguard.cli import servers
from kvguard.cli.output import print_json, remark

_RECEIPT_VERSION = 1


def purge(
    name: Annotated[str, typer.Argument(help="The tenant, or with --group the group.")],
    urls: servers.Urls = None,
    routers: servers.Routers = None,
    names: servers.Names = None,
    group: Annotated[bool, typer.Option("--group", help="NAME is a group.")] = False,
    timeout: servers.Timeout = 130,  # a server gives up after 120, and says so
) -> None:
    """Erase a tenant's cache, sessions and stored responses, and print a JSON receipt.

    The admin key comes from KVGUARD_ADMIN_KEY. Exits with 1 if any server was missed, after trying them all.
    """
    key = servers.read_key("KVGUARD_ADMIN_KEY", what="an admin key")
    subject = {"group" if group else "tenant": name}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    with servers.client(timeout) as http:
        found = servers.find(http, urls, routers, names)
        answers = servers.ask_all(http, found, key, "/kvguard/purge", subject)
    for server in answers:
        if server["ok"] and not (isinstance(server["answer"], dict) and server["answer"].get("replicas")):
            server.update(ok=False, error="the answer is not a kvguard receipt")
    answers += found.failures
    failed = [server for server in answers if not server["ok"]]
    outcome = {"ok": not failed, "missed": [server["url"] for server in failed], "servers": answers}
    print_json({"version": _RECEIPT_VERSION, **subject, "started": started, **outcome})
    for server in failed:
        remark(f"error: {server['url']} did not confirm the purge: {server['error']}")
    if failed:
        raise typer.Exit(1)
    if all(server["answer"].get("held") is False for server in answers):
        remark(f"warning: nothing was held under the name {name} on any of these servers")
