"""Settings that a server would reject only once it is up, whatever its kind of model.

Where the part that rejects one needs no device, that part is asked.
"""

import os
from collections.abc import Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of

from kvguard.cache.shares import Shares
from kvguard.errors import KvguardError
from kvguard.policy import Policy
from kvguard.serving.identity.hook import load_identity_hook
from kvguard.serving.identity.key_sets import check_key_file
from kvguard.sglang.features.disaggregation.bootstrap import VARIABLE, PrefillServers
from kvguard.sglang.features.disaggregation.cast import DTYPES
from kvguard.sglang.flags import cast
from kvguard.sglang.flags.launch import Launch, printable
from kvguard.sglang.flags.obstacle import Cause, Obstacle
from kvguard.sglang.names import BACKEND
from kvguard.sglang.tree import warmup

_NOT_FUSED = ("speculative_algorithm", "enable_deterministic_inference")


def obstacles(launch: Launch, policy: Policy) -> Iterator[Obstacle]:
    if launch.value("disaggregation_mode") not in (None, "null"):
        yield from _disaggregation(launch.describe(["disaggregation_mode"]))
    if (name := cast.wanted(launch.value)) is not None:
        yield from _cast(name, launch)
    if launch.value("attention_backend") == BACKEND:
        yield from _fused_attention(launch, policy)
    if (most := launch.value("max_total_tokens")) is not None:
        try:
            Shares(most, launch.value("page_size") or 1).configure(policy.shares, policy.unlisted_settings, 0)
        except KvguardError as error:
            passed, remedy = launch.describe(["max_total_tokens"]), "Raise it, or reserve less"
            yield Obstacle("Room for requests", passed, str(error), remedy, Cause.SETTING)
    try:
        load_identity_hook(policy)
    except KvguardError as error:
        remedy = "Name a function that the server's Python can import"
        yield Obstacle("Identity hook", "identity_hook in the policy", str(error), remedy, Cause.SETTING)
    try:
        check_key_file(policy)
    except KvguardError as error:
        remedy = "Put the identity provider's JWKS there"
        yield Obstacle("Keys for tokens", "jwks_file in the policy", str(error), remedy, Cause.SETTING)


def prefix_obstacles(server_args: Any, policy: Policy) -> Iterator[Obstacle]:
    """Check the public prefixes that need no tokenizer, and all of them if there will be none."""
    launch = Launch(server_args)
    for prefix in policy.public_prefixes:
        if prefix.token_ids is not None or launch.value("skip_tokenizer_init"):
            try:
                warmup.tokenize(prefix, None, None, model_config_of(server_args), page_size=1)
            except KvguardError as error:
                passed, remedy = "public_prefixes in the policy", "Correct it for this model"
                yield Obstacle("Public prefix", passed, str(error), remedy, Cause.SETTING)


def _disaggregation(passed: str) -> Iterator[Obstacle]:
    try:
        PrefillServers(os.environ.get(VARIABLE, ""))
    except KvguardError as error:
        remedy = f"Set {VARIABLE} to each one's host and bootstrap port, with commas between"
        yield Obstacle("List of prefill servers", passed, str(error), remedy, Cause.SETTING)


def _cast(name: str, launch: Launch) -> Iterator[Obstacle]:
    def obstacle(why: str, remedy: str) -> Obstacle:
        return Obstacle("Cast to FP8", f"{cast.VARIABLE}={printable(name)}", why, remedy, Cause.SETTING)

    if name not in DTYPES:
        yield obstacle("kvguard cannot cast to that", f"Set it to {' or '.join(DTYPES)}")
    if launch.value("kv_cache_dtype") not in ("auto", "bf16", "bfloat16"):
        yield obstacle("this server's own pages are quantized already", "Pass --kv-cache-dtype bfloat16")
    if not launch.value("disaggregation_transfer_backend").startswith("mooncake"):
        yield obstacle("only Mooncake's sends are cast", "Use mooncake or mooncake_tcp")
    if launch.value("disaggregation_enable_kv_checksum"):
        remedy = "Remove --disaggregation-enable-kv-checksum. kvguard checks each transfer itself"
        yield obstacle("SGLang's own checksum would read beyond the staging buffers", remedy)


def _fused_attention(launch: Launch, policy: Policy) -> Iterator[Obstacle]:
    passed, remedy = launch.describe(["attention_backend"]), "Use another attention backend"
    if not policy.guard.check_pages:
        why = "it needs `check_pages = true` under [guard]"
        yield Obstacle("Fused attention without page checks", passed, why, remedy, Cause.SETTING)
    if others := [name for name in _NOT_FUSED if launch.value(name)]:
        passed, why = f"{passed}, with {launch.describe(others)}", "its kernels do not support that"
        yield Obstacle("Fused attention's limits", passed, why, remedy, Cause.SETTING)
