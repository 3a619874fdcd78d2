"""A stand-in for the model whose every KV byte can be told right or wrong.

A token's KV is its writer's owner tag, and a hash of that token and of all the KV that its step read. So, as
with a real model, one wrong page makes everything that is computed after it wrong.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kvguard.testing.harness import Harness
from kvguard_kernels.tags import PUBLIC


class OracleHarness(Harness):
    def forward(self, req: Any, slots: torch.Tensor) -> None:
        """Write the step's KV. Sets `req.read_wrong` and `req.read_foreign`, which stay set."""
        tokens = [*req.origin_input_ids, *req.output_ids][: req.kv.kv_committed_len]
        start = len(tokens) - len(slots)
        words = self.buffers[0].view(torch.uint8).flatten(1).view(torch.int64)
        read = words[self.row(req)[:start].long(), :2]
        contents, writers = read[:, 0].tolist(), read[:, 1].tolist()
        owner = req.namespace.owner
        req.read_wrong = getattr(req, "read_wrong", False) or contents != _continue([], tokens[:start])
        req.read_foreign = getattr(req, "read_foreign", False) or bool({*writers} - {owner, PUBLIC})
        for buffer in self.buffers:
            buffer.view(torch.uint8)[slots] = 0xA5
        words[slots, 0] = torch.tensor(_continue(contents, tokens[start:])[start:])
        words[slots, 1] = owner


def _continue(contents: Sequence[int], tokens: Sequence[int]) -> list[int]:
    contents = list(contents)
    for token in tokens:
        contents.append(hash((*contents, token)))
    return contents
