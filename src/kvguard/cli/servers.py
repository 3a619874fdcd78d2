"""Many servers as one: find them from a list, a router or a DNS name, and ask them all."""

import json
import os
import re
import socket
import ssl
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import httpx
import typer

Urls = Annotated[list[str] | None, typer.Option("--url", help="A server's address. Repeat it for each.")]
Routers = Annotated[
    list[str] | None, typer.Option("--router", help="A router that you trust. Adds every worker it lists.")
]
Names = Annotated[
    list[str] | None, typer.Option("--dns", help="Like http://NAME:PORT. Adds every address of NAME.")
]
Timeout = Annotated[float, typer.Option(min=0.001, max=86400, help="Seconds to wait for a server.")]

Answer = dict[str, Any]
"""`url` and `ok`; the HTTP `status` and the server's `answer` if it gave one; `error` unless `ok`."""

_MAX_EXCERPT = 500
_AT_ONCE = 64


class Found(NamedTuple):
    servers: dict[str, str | None]
    """Each server's URL, with the DNS name that its certificate must hold if it was found by one."""
    failures: list[Answer]
    """The routers and names that gave no list. Servers may be hidden behind them."""


def read_key(*variables: str, what: str) -> str:
    key = next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), "")
    if not key or not key.isascii() or not key.isprintable():
        raise typer.BadParameter(f"set {' or '.join(variables)} to {what}")
    return key


def client(timeout: float) -> httpx.Client:
    """Keys go to the given addresses only: no proxy from the environment, and no redirect is followed."""
    return httpx.Client(timeout=timeout, trust_env=False, verify=ssl.create_default_context())


def base_url(text: str, option: str = "--url") -> str:
    try:
        url = httpx.URL(text.strip())
    except (httpx.InvalidURL, ValueError):
        url = httpx.URL()
    addressed = re.fullmatch(rb"[\w.:-]+", url.raw_host) and 0 <= (url.port or 0) < 2**16
    if url.scheme not in ("http", "https") or not addressed or url.userinfo or url.query or url.fragment:
        raise typer.BadParameter(
            "must be like http://HOST:PORT, with no password or query", param_hint=option
        )
    return str(url).rstrip("/").removesuffix("/v1")


def find(
    http: httpx.Client, urls: Sequence[str] | None, routers: Sequence[str] | None, names: Sequence[str] | None
) -> Found:
    """Every option is checked before anything is sent."""
    if not (urls or routers or names):
        raise typer.BadParameter("give --url, --router or --dns")
    found = Found(dict.fromkeys(base_url(url) for url in urls or ()), [])
    sources: list[tuple[str, Callable[[httpx.Client, str], dict[str, str | None]]]] = []
    sources += [(base_url(router, "--router"), _from_router) for router in routers or ()]
    sources += [(base_url(name, "--dns"), _from_dns) for name in names or ()]
    for source, look in sources:
        try:
            if not (servers := look(http, source)):
                raise LookupError("it names no server")
        except (httpx.HTTPError, LookupError, OSError, UnicodeError) as error:
            found.failures.append({"url": source, "ok": False, "error": f"cannot list its servers: {error}"})
        else:
            found.servers.update(servers)
    return found


def workers_of(http: httpx.Client, router: str) -> list[str]:
    """Unhealthy ones too. Raises LookupError or HTTPError."""
    response = http.get(f"{router}/workers")
    if not response.is_success:
        raise LookupError(f"/workers gave HTTP {response.status_code}")
    try:
        # A router that knows of data parallelism lists each replica, as URL@RANK.
        return [base_url(re.sub(r"@\d+$", "", worker["url"])) for worker in response.json()["workers"]]
    except (LookupError, RecursionError, TypeError, ValueError, typer.BadParameter):
        raise LookupError("/workers is not a list of HTTP workers") from None


def ask_all(http: httpx.Client, found: Found, key: str, path: str, body: object = None) -> list[Answer]:
    """Post `body` to every server at once, or without one get `path`."""
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        asked = {
            url: threads.submit(_ask, http, url + path, name, key, body)
            for url, name in found.servers.items()
        }
        return [{"url": url, **answer.result()} for url, answer in asked.items()]


def _from_router(http: httpx.Client, router: str) -> dict[str, str | None]:
    return dict.fromkeys(workers_of(http, router))


def _from_dns(http: httpx.Client, base: str) -> dict[str, str | None]:
    url = httpx.URL(base)
    addresses = {str(entry[4][0]) for entry in socket.getaddrinfo(url.host, None, type=socket.SOCK_STREAM)}
    return {str(url.copy_with(host=address)): url.host for address in sorted(addresses)}


def _ask(http: httpx.Client, url: str, name: str | None, key: str, body: object) -> Answer:
    try:
        response = http.request(
            "GET" if body is None else "POST",
            url,
            content=None if body is None else json.dumps(body),
            headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
            extensions={"sni_hostname": name} if name else None,
        )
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
    return {"ok": True, **result}
