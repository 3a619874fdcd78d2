"""`kvguard register`."""

import time
from typing import Annotated

import httpx
import typer

from kvguard.cli import servers
from kvguard.cli.output import remark

_TIMEOUT = 10


def register(
    router: Annotated[str, typer.Option(help="The address of sglang-router or smg.")],
    urls: Annotated[list[str], typer.Option("--url", help="A replica's address. Repeat it for each.")],
    every: Annotated[
        float | None, typer.Option(min=0.1, max=3600, help="Go on for ever, with this many seconds between.")
    ] = None,
) -> None:
    """Add the replicas that a router does not list yet, each with the key from KVGUARD_ROUTER_KEY.

    The router's own --api-key will not do: it would demand that key of every request.
    """
    key = servers.read_key("KVGUARD_ROUTER_KEY", what="a key from `kvguard key add --router`")
    router, replicas = servers.base_url(router, "--router"), list(dict.fromkeys(map(servers.base_url, urls)))
    with servers.client(_TIMEOUT) as http:
        while every is not None:
            _add_missing(http, router, replicas, key)
            time.sleep(every)
        if not _add_missing(http, router, replicas, key):
            raise typer.Exit(1)


def _add_missing(http: httpx.Client, router: str, replicas: list[str], key: str) -> bool:
    try:
        listed = servers.workers_of(http, router)
    except (httpx.HTTPError, LookupError) as error:
        remark(f"error: {router}: {error}")
        return False
    added = [_add(http, router, url, key) for url in replicas if url not in listed]
    return all(added)


def _add(http: httpx.Client, router: str, url: str, key: str) -> bool:
    try:
        # A router that is given a replica too early lists it without its model.
        probe = http.get(f"{url}/model_info", headers={"Authorization": f"Bearer {key}"})
        if not probe.is_success:
            remark(f"error: {url} answers the router's key with HTTP {probe.status_code}")
            return False
        added = http.post(f"{router}/workers", json={"url": url, "api_key": key})
    except httpx.HTTPError as error:
        remark(f"error: cannot add {url}: {type(error).__name__}")
        return False
    remark(
        f"Added {url}." if added.is_success else f"error: the router refused {url}: HTTP {added.status_code}"
    )
    return added.is_success
