"""What a kind of model holds against HiCache."""

from collections.abc import Iterator

from kvguard.sglang.flags.launch import Launch
from kvguard.sglang.flags.obstacle import Cause, Obstacle
from kvguard.sglang.pools.kinds import Pools

_HICACHE = "enable_hierarchical_cache"
_HOST_ONLY_STATES = "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT"


def obstacles(pools: Pools, launch: Launch, tagged: bool) -> Iterator[Obstacle]:
    """`tagged` says whether the gate can see all that a step of this model reads."""

    def passed(*names: str) -> str:
        return f"{launch.describe([_HICACHE, *names])}, on {pools.name}"

    if not launch.value(_HICACHE) or pools.paged:
        return
    if not (pools.transferable and tagged):
        yield Obstacle(
            "HiCache on this model",
            passed(),
            "kvguard tags the host's pages only for sparse MLA, and for MHA and MLA with at most plain "
            "sliding windows or plain Mamba states beside them",
            "Serve this model without it",
            Cause.UNTESTED,
        )
        return
    if launch.value("hicache_storage_backend"):
        yield Obstacle(
            "HiCache storage on this model",
            passed("hicache_storage_backend"),
            "its sliding windows or Mamba states would be stored unencrypted",
            "Use the host tier alone",
        )
    others = ["speculative_algorithm"] * (launch.value("speculative_algorithm") is not None)
    others += ["disaggregation_mode"] * (launch.value("disaggregation_mode") not in (None, "null"))
    others += [name for name in ("attn_dp_size", "attn_cp_size") if (launch.value(name) or 1) > 1]
    others += [_HOST_ONLY_STATES] * bool(pools.states and launch.value(_HOST_ONLY_STATES))
    if others:
        yield Obstacle(
            "HiCache with other features on this model",
            passed(*others),
            "together they have not been tested with a second pool",
            "Remove one of the two",
            Cause.UNTESTED,
        )
