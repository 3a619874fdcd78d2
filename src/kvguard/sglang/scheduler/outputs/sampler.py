"""SGLang chooses one way of sampling for a whole batch. Each request must get what it would get alone."""

import math
from typing import Any, Protocol

import torch
from sglang.srt.runtime_context import get_exec

from kvguard.sglang import versions
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req

# A logit of up to this size stays finite when it is divided by SGLang's lowest temperature. Divided by this
# highest temperature, it still outweighs every ordinary logit.
_MAX_LOGIT = 1e30
_MAX_TEMPERATURE = 1e20


class _SamplingInfo(Protocol):
    logit_bias: torch.Tensor | None
    grammars: list[object] | None
    # SGLang 1.0 has the first of these, and 0.5 the other two.
    penalties: object
    acc_additive_penalties: torch.Tensor | None
    penalizer_orchestrator: object


def settle_temperature(req: Req) -> None:
    """Set the temperature to 1 for a request that does not sample at random, and cap it for the others.

    SGLang applies the temperature to a greedy request's logprobs only if a neighbour samples at random.
    """
    params = req.sampling_params
    draws = params.top_k != 1 and not req.is_prefill_only
    params.temperature = min(params.temperature, _MAX_TEMPERATURE) if draws else 1.0


def _make_finite(logits: torch.Tensor) -> None:
    """Make each row of logits a valid distribution, since an invalid one stops the server.

    If a request's options bar every token, it gets token 0.
    """
    logits.nan_to_num_(nan=-_MAX_LOGIT, neginf=-math.inf).clamp_(max=_MAX_LOGIT)
    logits[:, 0].clamp_(min=-_MAX_LOGIT)


def _is_shaped(info: _SamplingInfo) -> bool:
    """Say if some request's bias, penalties or grammar have changed the logits."""
    if info.logit_bias is not None or info.grammars:
        return True
    if versions.IS_1_0:
        return info.penalties is not None
    return info.acc_additive_penalties is not None or getattr(
        info.penalizer_orchestrator, "is_required", False
    )


def _sample(
    original: Hook,
    sampler: Any,
    output: Any,
    info: Any,
    return_logprob: bool,
    top_logprobs_nums: list[int],
    token_ids_logprobs: list[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    draws = not (info.facts.all_greedy if versions.IS_1_0 else info.is_all_greedy)
    # The model's own logits can overflow too. Only the PyTorch sampling backend raises an error then.
    if _is_shaped(info) or (draws and get_exec().kernel.sampling_backend == "pytorch"):
        _make_finite(output.next_token_logits)
    if (
        draws
        and return_logprob
        and (any(top_logprobs_nums) or any(token_ids_logprobs))
        and not sampler.enable_deterministic
        and kwargs.get("logprob_logits") is None
    ):
        # Without this, SGLang takes the log of the probabilities. Small ones underflow, which they do not in
        # an all-greedy batch, so a request's logprobs would depend on its neighbours.
        kwargs["logprob_logits"] = output.next_token_logits.clone()
    return original(
        sampler, output, info, return_logprob, top_logprobs_nums, token_ids_logprobs, *args, **kwargs
    )


HOOKS: dict[str, Hook] = {"sglang.srt.layers.sampler.Sampler.forward": _sample}
