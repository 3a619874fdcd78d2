"""Own outputs: all that a reply holds comes from its request's input, whoever shares the batch."""

from kvguard.sglang.hooks import Hook
from kvguard.sglang.scheduler.outputs import captures, masks, options, penalties, pooling, prefill, sampler

HOOKS: dict[str, Hook] = {
    target: hook
    for module in (captures, masks, options, penalties, pooling, prefill, sampler)
    for target, hook in module.HOOKS.items()
}
