"""What was audited: each server's versions, policy and guards, by its own account."""

import contextlib
import dataclasses

from kvguard.audit.client import Client, ProbeError
from kvguard.audit.findings import Subject
from kvguard.audit.settings import Caller, Settings


async def describe_servers(settings: Settings) -> list[Subject]:
    """Empty without a metrics key."""
    if settings.operator is None:
        return []
    return [
        await _describe(settings, settings.operator, url) for url in settings.status_urls or [settings.url]
    ]


async def _describe(settings: Settings, operator: Caller, url: str) -> Subject:
    async with contextlib.aclosing(Client(dataclasses.replace(settings, url=url))) as client:
        try:
            reply = await client.send(operator, "GET", "/kvguard/status")
        except ProbeError as error:
            return Subject(url, error=str(error))

    def text(*path: str) -> str | None:
        return client.quote(value) if isinstance(value := reply.find(*path), str) else None

    def texts(name: str) -> list[str]:
        values = reply.find(name)
        return [client.quote(str(value)) for value in values] if isinstance(values, list) else []

    if not reply.ok or (policy := text("policy", "fingerprint")) is None:
        return Subject(url, error=f"no status: {client.describe(reply)}")
    return Subject(url, text("kvguard"), text("sglang"), policy, texts("guarded"), texts("given_up"))
