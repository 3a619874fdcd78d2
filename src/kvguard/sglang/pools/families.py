"""What a kind of model holds against a launch and a policy, and what the policy gives up.

The rules are applied twice: to the pools that are predicted before the start, and to the real ones.
"""

import logging
from collections.abc import Iterator

from kvguard.policy import Policy
from kvguard.sglang import cpu
from kvguard.sglang.flags import cast
from kvguard.sglang.flags.launch import Launch
from kvguard.sglang.flags.obstacle import Cause, Obstacle, in_the_way, refuse
from kvguard.sglang.names import BACKEND
from kvguard.sglang.pools import kinds, tiers
from kvguard.sglang.pools.kinds import Pools

logger = logging.getLogger(__name__)

_BACKENDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_LATE_DRAFT_STATES = (
    "disable_radix_cache",
    "SGLANG_ENABLE_PP_SPEC",
    "SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH",
)
_SPREAD_PAGES = ("cutedsl_mla", "flashmla", "triton", "trtllm_mla")
"""The attention backends that know which of a page's slots a rank holds."""
_ONE_POOL = "Pass --disable-hybrid-swa-memory, with which all layers share one pool"
_OTHER_MODEL = "Serve a kind of model that docs/support.md lists"


def check_model(ctx: kinds.Context, policy: Policy) -> list[str]:
    """Check the real pools. Raise UnguardedError, or return a sentence for each thing that is given up."""
    pools, predicted = kinds.seen(ctx), kinds.predicted(ctx.server_args)
    if pools == predicted:
        logger.info("kvguard: the KV pool is as predicted: %s", predicted.name)
    else:
        logger.warning("kvguard: the KV pool is %s, but `kvguard check` predicts %s", pools, predicted)
    refuse(in_the_way(obstacles(pools, Launch(ctx.server_args), policy), policy.guard.check_pages))
    return list(given_up(pools, policy))


def obstacles(pools: Pools, launch: Launch, policy: Policy) -> list[Obstacle]:
    found = [
        *_against_flags(pools, launch),
        *_against_policy(pools, launch, policy),
        *_against_logging(launch, policy),
        *_against_stages(pools, launch, policy),
        *_against_spread_pages(pools, launch),
    ]
    if untagged := _untagged(pools):
        why, remedy = f"kvguard cannot tag the pages of {untagged[0]}", untagged[1]
        found.insert(0, Obstacle("KV pool", f"this model's {pools.name}", why, remedy, Cause.UNCHECKED))
    return found


def given_up(pools: Pools, policy: Policy) -> Iterator[str]:
    if not policy.guard.check_pages:
        yield "check_pages is off: a bookkeeping fault can hand one tenant another's KV unnoticed"
    if not policy.guard.scrub:
        yield "scrub is off: a freed page keeps its bytes until it is overwritten"
    elif not pools.known:
        yield f"{pools.name} cannot be scrubbed: a freed page keeps its bytes until it is overwritten"
    if pools.only_windows and pools.caches_prefixes:
        yield "every layer has a sliding window, so no prefix is cached"


def _against_flags(pools: Pools, launch: Launch) -> Iterator[Obstacle]:
    def passed(names: list[str]) -> str:
        return f"{launch.describe(names)}, on {pools.name}"

    speculates = launch.value("speculative_algorithm") is not None
    if speculates and (_odd_hybrid(pools) or not pools.has_draft):
        yield Obstacle(
            "Speculation on this model",
            passed(["speculative_algorithm"]),
            "it needs a draft with a plain KV pool, and a target of a known kind",
            "Serve this model without speculation",
            Cause.UNTESTED,
        )
    late = [name for name in _LATE_DRAFT_STATES if launch.value(name)]
    if launch.value("disaggregation_mode") not in (None, "null"):  # where states are committed even so
        late = [name for name in late if name != "disable_radix_cache"]
    if speculates and pools.states and late:
        yield Obstacle(
            "Draft states that outlast their step",
            passed(late),
            "SGLang may then read draft states after their step, by when kvguard may have zeroed them",
            "Remove it, or serve this model without speculation",
            Cause.UNTESTED,
        )
    yield from tiers.obstacles(pools, launch, tagged=_untagged(pools) is None)
    if launch.value("disaggregation_mode") not in (None, "null") and not pools.transferable:
        yield Obstacle(
            "Disaggregation on this model",
            passed(["disaggregation_mode"]),
            "a transfer's manifest would not cover all that this model sends",
            "Serve this model on one server",
            Cause.UNTESTED,
        )
    if cast.wanted(launch.value) and pools.hybrid:
        yield Obstacle(
            "Cast to FP8 on this model",
            f"{cast.VARIABLE}, on {pools.name}",
            "kvguard casts no sliding windows or Mamba states",
            "Unset it, and give both servers the same --kv-cache-dtype",
            Cause.SETTING,
        )
    native = [name for name in _BACKENDS if launch.value(name) == "torch_native"]
    if native and pools.windows and not pools.only_windows:
        yield Obstacle(
            "torch_native with sliding windows",
            passed(native),
            "it reads the sliding-window pool at the other pool's slots, and so reads other requests' KV",
            "Pass --disable-hybrid-swa-memory or another attention backend",
        )
    fused = [name for name in _BACKENDS if launch.value(name) == BACKEND]
    if fused and (not pools.plain or pools.encoder_decoder):
        yield Obstacle(
            "Fused attention on this model",
            passed(fused),
            "its kernels serve only plain MHA and MLA pools, without cross attention",
            "Use another attention backend. The gate still checks pages once a step",
            Cause.SETTING,
        )


def _against_stages(pools: Pools, launch: Launch, policy: Policy) -> Iterator[Obstacle]:
    if (launch.value("pp_size") or 1) == 1:
        return
    if pools.windows or not (pools.plain or pools.states):
        yield Obstacle(
            "Pipeline parallelism on this model",
            f"{launch.describe(['pp_size'])}, on {pools.name}",
            "it has been tested only with MHA, MLA and Mamba states",
            "Serve this model with --tp-size alone",
            Cause.UNTESTED,
        )
    if policy.guard.check_bytes:
        yield Obstacle(
            "Byte checks in a pipeline",
            f"`check_bytes = true` under [guard], with {launch.describe(['pp_size'])}",
            "their verdict is ready only after a forward, too late for the stages to agree on it",
            "Give this server a policy without it",
            Cause.SETTING,
        )
    if policy.guard.on_violation == "log":
        yield Obstacle(
            "Only logging violations in a pipeline",
            f'`on_violation = "log"` under [guard], with {launch.describe(["pp_size"])}',
            "the pipeline would be drained at every step, for as long as a faulty request goes on",
            'Use "abort" on this server',
            Cause.SETTING,
        )


def _against_spread_pages(pools: Pools, launch: Launch) -> Iterator[Obstacle]:
    if (launch.value("dcp_size") or 1) == 1:
        return
    passed = f"{launch.describe(['dcp_size'])}, on {pools.name}"
    if pools.windows or not (pools.plain or pools.states):
        yield Obstacle(
            "Decode context parallelism on this model",
            passed,
            "it has been tested only with MHA, MLA and Mamba states",
            "Serve this model with --tp-size alone",
            Cause.UNTESTED,
        )
    known = (*_SPREAD_PAGES, *["torch_native"] * cpu.is_selected())
    in_use = dict.fromkeys(name if launch.value(name) else _BACKENDS[0] for name in _BACKENDS[1:])
    if others := [name for name in in_use if launch.value(name) not in known]:
        yield Obstacle(
            "Decode context parallelism with this attention backend",
            f"{passed}, with {launch.describe(others)}",
            "it may take a slot for a row of this rank's pool, and so use rows of other requests' pages",
            f"Pass --attention-backend with one of {', '.join(_SPREAD_PAGES)}",
        )


def _odd_hybrid(pools: Pools) -> bool:
    return pools.hybrid and (pools.only_windows or not pools.known)


def _against_policy(pools: Pools, launch: Launch, policy: Policy) -> Iterator[Obstacle]:
    prefills = launch.value("disaggregation_mode") != "decode"
    if policy.public_prefixes and prefills and (not pools.caches_prefixes or pools.only_windows):
        yield Obstacle(
            "Public prefixes",
            "public_prefixes in the policy",
            "they need the radix cache",
            "Give this server a policy without them",
            Cause.SETTING,
        )
    if policy.guard.check_bytes and pools.hybrid:
        yield Obstacle(
            "Byte checks on a hybrid",
            f"`check_bytes = true` under [guard], on {pools.name}",
            "it covers neither sliding-window pools nor Mamba states",
            "Give this server a policy without it",
            Cause.SETTING,
        )


def _against_logging(launch: Launch, policy: Policy) -> Iterator[Obstacle]:
    """These act on a fault before its verdict is read, in a way that cannot be undone."""
    names = [name for name in _BACKENDS if launch.value(name) == BACKEND]
    names += ["enable_hierarchical_cache"] * bool(launch.value("enable_hierarchical_cache"))
    names += ["disaggregation_mode"] * (launch.value("disaggregation_mode") not in (None, "null"))
    if names and policy.guard.on_violation == "log":
        yield Obstacle(
            "Only logging violations",
            f'`on_violation = "log"` under [guard], with {launch.describe(names)}',
            "fused attention and copies of KV always leave a wrong page out, which would change the answer",
            'Use "abort" on this server',
            Cause.SETTING,
        )


def _untagged(pools: Pools) -> tuple[str, str] | None:
    """Name what keeps the gate from seeing all that a step reads, and the remedy."""
    if not pools.known:
        return "a pool of this kind, which none of its tests has run", f"{_OTHER_MODEL}, in BF16 or FP8 pages"
    if pools.encoder_decoder:
        return "an encoder-decoder model", _OTHER_MODEL
    if pools.only_windows:
        return "a model whose layers all have a sliding window", _ONE_POOL
    if pools.windows and pools.states:
        return "a model with both sliding windows and Mamba states", _ONE_POOL
    if pools.replays_windows:
        return "a model that computes evicted windows again", _ONE_POOL
    if pools.lazy_states:
        return "Mamba states under extra_buffer_lazy", "Pass another --mamba-radix-cache-strategy"
    if pools.int8_states:
        return "Mamba checkpoints in INT8", "Remove --enable-int8-mamba-checkpoint"
    return None
