"""`kvguard edge`."""

import logging
import socket
from typing import Annotated

import typer

from kvguard.cli.options import DEFAULT_POLICY, PolicyPath
from kvguard.cli.output import remark
from kvguard.errors import KvguardError
from kvguard.policy import Policy

_IDLE_SECONDS = 120
"""Longer than the proxy keeps an idle connection, so that it never sends on one that is being closed."""


def edge(
    policy: PolicyPath = DEFAULT_POLICY,
    host: Annotated[str, typer.Option(help="Let only the proxy reach this address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 30100,
) -> None:
    """Answer nginx's auth_request and Envoy's ext_authz with a signed identity and a routing key."""
    import uvicorn

    from kvguard.edge.app import Edge

    app = Edge(Policy.load(policy))
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise KvguardError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("kvguard").setLevel(logging.INFO)
    remark(f"The edge listens on {host} port {port}, with policy {app.policy.fingerprint}.")
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    uvicorn.Server(config).run([listener])
