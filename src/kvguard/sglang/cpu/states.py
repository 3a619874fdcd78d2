"""What Gated DeltaNet, and speculation on a model with Mamba states, need on a CPU."""

import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk_delta_h, chunk_o, fused_recurrent, layernorm_gated, op
from sglang.kernels.ops.attention.linear import fused_sigmoid_gating_recurrent
from sglang.kernels.ops.mamba import mamba_state_scatter_triton as scatter

from kvguard.sglang.versions import IS_1_0


def install() -> None:
    # These modules keep `tl.exp` under a name of their own, where Triton's interpreter cannot replace it.
    op.exp = chunk_delta_h.exp = chunk_o.exp = fused_recurrent.exp = lambda x: tl.exp(x)
    layernorm_gated._get_sm_count = lambda _: 1
    scatter.fused_mamba_state_scatter_with_mask = scatter.fused_conv_window_scatter_with_mask = _commit
    if IS_1_0:
        fused_sigmoid_gating_recurrent._sm_count = lambda _: 1
        chunk_delta_h.range = lambda *bounds: map(_Counter, range(*bounds))


class _Counter(int):
    """A loop's counter, which the kernel widens. In Triton's interpreter it is a plain int."""

    def to(self, _: object) -> int:
        return int(self)


def _commit(
    states: torch.Tensor,
    drafts: torch.Tensor,
    slots: torch.Tensor,
    steps: torch.Tensor,
    rows: torch.Tensor | None = None,
) -> None:
    """Copy each request's draft state of that step to its slot. A negative step or slot copies nothing."""
    rows = torch.arange(len(steps)) if rows is None else rows
    chosen = (steps >= 0) & (slots >= 0) & (slots < states.shape[1])
    states[:, slots[chosen].long()] = drafts[:, rows[chosen].long(), steps[chosen].long()]
