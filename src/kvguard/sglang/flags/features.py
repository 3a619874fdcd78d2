"""Checks a launch against the tables. What they refuse or do not list stops the start."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.overrides import resolution_result

from kvguard.sglang.flags.choices import CHOICES
from kvguard.sglang.flags.conditions import When
from kvguard.sglang.flags.guarded import FEATURES, GUARDED
from kvguard.sglang.flags.harmless import HARMLESS
from kvguard.sglang.flags.launch import Launch, printable
from kvguard.sglang.flags.obstacle import Cause, Obstacle, in_the_way, refuse
from kvguard.sglang.flags.refused import REFUSALS
from kvguard.sglang.names import BACKEND

logger = logging.getLogger(__name__)

Settings = Callable[[str], Any]
"""Gives a server argument's resolved value, or None where this SGLang has no such argument."""

REVIEWED = "KVGUARD_REVIEWED_ARGUMENTS"
"""Lists the unknown arguments (`name`) and values (`name=value`) that the operator has found harmless."""

CLASSIFIED = frozenset(
    [name for names in (*HARMLESS.values(), *GUARDED.values()) for name in names.split()]
    + [when.name for refusal in REFUSALS for when in refusal.when if not when.name.isupper()]
)

_UNDO_CHOICE = {
    "prefill_only_disable_kv_cache": (
        "Pass --prefill-attention-backend triton: SGLang drops the pool only with FlashAttention"
    ),
    "enable_multi_layer_eagle": "Serve this model without speculation",
    "hicache_host_memory_mode": "Pass --hicache-host-memory-mode cache",
}
"""The remedy where SGLang chose a refused value by itself, so that the user has no flag to remove."""
_FIND_CHOICE = "SGLang's log may say why. Set it yourself, or change the model or flag that leads to it"


def check(server_args: Any, check_pages: bool = True) -> None:
    """Raise UnguardedError, with a line for each obstacle, unless the tables let this server start."""
    refuse(in_the_way(obstacles(server_args), check_pages))


def obstacles(server_args: Any) -> list[Obstacle]:
    """Return all that the arguments and the environment hold against a start. It resolves the arguments."""
    launch = Launch(server_args)
    return [*_other_backend(launch), *_refused(launch), *_unknown(launch)]


def settings_of(server_args: Any) -> Settings:
    return functools.partial(resolution_result, server_args)


def in_force(server_args: Any) -> list[str]:
    """Name the guarded features that are on."""
    setting = settings_of(server_args)
    return [feature.name for feature in FEATURES if _holding(feature.when, setting)]


def _holding(conditions: tuple[When, ...], setting: Settings) -> list[str]:
    return [when.name for when in conditions if when.holds(setting(when.name))]


def _other_backend(launch: Launch) -> Iterator[Obstacle]:
    backend = launch.value("radix_cache_backend")
    if backend != BACKEND:
        yield Obstacle(
            "Unguarded radix cache",
            "KVGUARD_POLICY" if backend is None else launch.describe(["radix_cache_backend"]),
            f"a policy is set, but without --radix-cache-backend {BACKEND} nothing would be guarded",
            "Pass that flag, or use `kvguard serve`",
        )


def _refused(launch: Launch) -> Iterator[Obstacle]:
    for refusal in REFUSALS:
        names, partners = _holding(refusal.when, launch.value), _holding(refusal.only_with, launch.value)
        if not names or (refusal.only_with and not partners) or _holding(refusal.unless, launch.value):
            continue
        remedies = [
            refusal.remedy if launch.causes(name) else _UNDO_CHOICE.get(name, _FIND_CHOICE) for name in names
        ]
        passed = launch.describe(names) + (f", with {launch.describe(partners)}" if partners else "")
        yield Obstacle(refusal.name, passed, refusal.why, ". ".join(dict.fromkeys(remedies)), refusal.cause)


def _unknown(launch: Launch) -> Iterator[Obstacle]:
    reviewed = os.environ.get(REVIEWED, "").replace(",", " ").split()
    for name in launch.fields:
        if name not in CLASSIFIED and launch.is_set(name):
            kind, entry = "argument", name
        elif _has_unknown_value(name, launch.value(name)):
            kind, entry = "value", f"{name}={launch.value(name)}"
        else:
            continue
        if entry in reviewed:
            logger.warning("kvguard: %s is not known to be safe, and is allowed by %s", entry, REVIEWED)
            continue
        undo = "Remove it" if launch.is_given(name) else _FIND_CHOICE
        yield Obstacle(
            f"Unknown {kind}",
            launch.describe([name]),
            "kvguard has not classified it, so it may break a guarantee",
            f"{undo}. If your review finds it harmless, add {printable(entry)} to {REVIEWED}",
            Cause.UNTESTED,
        )


def _has_unknown_value(name: str, value: object) -> bool:
    if name not in CHOICES or value is None or value in CHOICES[name].accepted:
        return False
    # A value that a row refuses has that row's reason, and no review lets it through.
    return not any(
        when.name == name and when.holds(value)
        for refusal in REFUSALS
        if not refusal.only_with
        for when in refusal.when
    )
