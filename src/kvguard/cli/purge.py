"""`kvguard purge`."""

import json
import os
import re
import ssl
from datetime import UTC, datetime
from typing import Annotated, Any

import httpx
import typer

from kvguard.cli.output import print_json, remark

_KEY_VARIABLE = "KVGUARD_ADMIN_KEY"
_RECEIPT_VERSION = 1
_MAX_EXCERPT = 500


def purge(
    name: Annotated[str, typer.Argument(help="The tenant, or with --group the group.")],
    urls: Annotated[list[str], typer.Option("--url", help="A server's address. Repeat it for each server.")],
    group: Annotated[bool, typer.Option("--group", help="NAME is a group.")] = False,
    timeout: Annotated[float, typer.Option(min=0.001, max=86400, help="Seconds to wait for a server.")] = 120,
) -> None:
    """Erase a tenant's cache, sessions and stored responses, and print a JSON receipt.

    The admin key comes from KVGUARD_ADMIN_KEY. Exits with 1 if any server failed, after trying them all.
    """
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    if not key or not key.isascii() or not key.isprintable():
        raise typer.BadParameter(f"set {_KEY_VARIABLE} to an admin key")
    bases = dict.fromkeys(_base(url) for url in urls)
    subject = {"group" if group else "tenant": name}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    # The key goes to the given addresses only: no proxy from the environment, and no redirect is followed.
    with httpx.Client(timeout=timeout, trust_env=False, verify=ssl.create_default_context()) as http:
        servers = [{"url": base, **_ask(http, base, key, subject)} for base in bases]
    failed = [server for server in servers if not server["ok"]]
    print_json(
        {"version": _RECEIPT_VERSION, **subject, "started": started, "ok": not failed, "servers": servers}
    )
    for server in failed:
        remark(f"error: {server['url']} did not confirm the purge: {server['error']}")
    if failed:
        raise typer.Exit(1)
    if all(server["answer"].get("held") is False for server in servers):
        remark(f"warning: nothing was held under the name {name} on any of these servers")


def _base(text: str) -> str:
    try:
        url = httpx.URL(text.strip())
    except (httpx.InvalidURL, ValueError):
        url = httpx.URL()
    addressed = re.fullmatch(rb"[\w.:-]+", url.raw_host) and 0 <= (url.port or 0) < 2**16
    if url.scheme not in ("http", "https") or not addressed or url.userinfo or url.query or url.fragment:
        raise typer.BadParameter(
            "must be like http://HOST:PORT, with no password or query", param_hint="--url"
        )
    return str(url).rstrip("/").removesuffix("/v1")


def _ask(http: httpx.Client, base: str, key: str, subject: dict[str, str]) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    try:
        response = http.post(f"{base}/kvguard/purge", content=json.dumps(subject), headers=headers)
    except (httpx.HTTPError, UnicodeError) as error:
        return {"ok": False, "error": f"{type(error).__name__}: {error}".replace(key, "<hidden>")}
    # A proxy's error page may repeat the request's headers.
    text = response.text.replace(key, "<hidden>")
    try:
        answer = json.loads(text)
    except (ValueError, RecursionError):
        answer = text[:_MAX_EXCERPT]
    result = {"status": response.status_code, "answer": answer}
    if response.status_code != httpx.codes.OK:
        return {"ok": False, "error": f"HTTP {response.status_code}", **result}
    if not isinstance(answer, dict) or not answer.get("replicas"):
        return {"ok": False, "error": "the answer is not a kvguard receipt", **result}
    return {"ok": True, **result}
