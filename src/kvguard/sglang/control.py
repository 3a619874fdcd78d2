"""Commands from the HTTP process to the schedulers.

They are sent as SGLang's dumper-control request, because that is the only message with a free-form body and
reply that reaches every replica, and all its ranks at the same step. Each function returns one reply for each
replica, in their order.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from sglang.srt.managers.io_struct import DumperControlReqInput

from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings, Policy
from kvguard.serving.fairness.quotas import Quotas
from kvguard.serving.refusals import Refusal

METHOD = "kvguard"
_PURGE_POLLS = 200
_STORAGE_POLLS = 2000
_PURGE_POLL_SECONDS = 0.05


async def status(tokenizer_manager: Any) -> list[dict[str, Any]]:
    """Return what each replica guards, holds and has counted since it started.

    Keys: `features` (names in force), `given_up` (sentences), `check_pages`, `check_bytes`, `scrub`,
    `pool_tokens`, `free_tokens`, `held_tokens` (for aborted transfers), `public_tokens`,
    `public_prefixes` (by name), `cached_tokens` (by share), `pages_checked`, `violations` (by kind),
    `reservations_broken`, `storage_rejects`.
    """
    return await _ask(tokenizer_manager, command="status")


async def reload(tokenizer_manager: Any, settings: dict[str, Any], trial: bool = False) -> None:
    """Hand over what `settings_of` gave, or raise PolicyError. A `trial` changes nothing."""
    for reply in await _ask(tokenizer_manager, command="reload", trial=trial, **settings):
        if "refused" in reply:
            raise PolicyError(reply["refused"])


def settings_of(policy: Policy) -> dict[str, Any]:
    """All that the schedulers enforce, as plain data."""
    alike: dict[CacheSettings, list[str]] = {}
    for share, settings in policy.shares.items():
        alike.setdefault(settings, []).append(share)
    return {
        "shares": [[astuple(settings), names] for settings, names in alike.items()],
        "unlisted": policy.unlisted_settings and astuple(policy.unlisted_settings),
        "plans": [[*key, astuple(settings)] for key, settings in policy.plan_settings().items()],
        "quotas": Quotas.of(policy).plain(),
        "prefixes": [astuple(prefix) for prefix in policy.public_prefixes],
        "on_violation": policy.guard.on_violation,
    }


async def purge(tokenizer_manager: Any, shares: Sequence[str]) -> list[dict[str, Any]]:
    """Erase the shares' cache entries and end their requests. Each reply has a receipt under `tiers`.

    Raises Refusal if a storage backend has not confirmed, so that no receipt is given.
    """
    purges = await _ask(tokenizer_manager, command="purge", shares=list(shares))
    # An ended request gives its pages back within a step or two, unless the server is paused.
    for poll in range(_STORAGE_POLLS):
        progress = await _ask(tokenizer_manager, command="purge_progress", shares=list(shares))
        held = any(replica["running"] or any(replica["left"].values()) for replica in progress)
        if not (held and poll < _PURGE_POLLS) and not any(r["storage_busy"] for r in progress):
            break
        await asyncio.sleep(_PURGE_POLL_SECONDS)
    return [_receipt(*pair) for pair in zip(purges, progress, strict=True)]


def _receipt(purged: dict[str, Any], progress: dict[str, Any]) -> dict[str, Any]:
    tiers: dict[str, dict[str, Any]] = {}
    for tier in ("device", "host") if purged["host"] else ("device",):
        found = purged["found"][tier]
        zeroed = found - progress["left"][tier] if purged["scrub"] else 0
        tiers[tier] = {
            "zeroed_tokens": zeroed,
            "unreachable_tokens": found - zeroed,
            "survives_restart": True,
        }
    if purged["storage"]:
        if progress["storage"] is None:
            raise Refusal("aborted", "the storage has not confirmed the purge; repeat it", 504)
        tiers["storage"] = progress["storage"]
    return {
        "replica": purged["replica"],
        "requests_ended": purged["requests_ended"],
        "requests_still_holding_pages": progress["running"],
        "tiers": tiers,
    }


async def _ask(tokenizer_manager: Any, **body: Any) -> list[dict[str, Any]]:
    outputs = await tokenizer_manager.dumper_control(DumperControlReqInput(method=METHOD, body=body))
    replies = [reply for output in outputs for reply in output.response]
    return sorted(replies, key=lambda reply: reply["replica"])
