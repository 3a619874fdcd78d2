"""Small networks under the names of DeepSeek V4 and its two drafts, and a `dsv4` backend for them.

SGLang's own network and backend consist of GPU kernels throughout. These take only the embedding and the head
from the checkpoint. Both drafts always propose token 100, so that a logit bias decides how much is accepted.
"""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.dspark import VanillaMarkov
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from kvguard.testing.stand_ins.compressed_attention import Layer, normed, spans

_PROPOSED = 100


def install() -> None:
    for suffix, network in (("", _Target), ("NextN", _EagleDraft), ("DSpark", _DsparkDraft)):
        ModelRegistry.models[f"DeepseekV4ForCausalLM{suffix}"] = network
    ATTENTION_BACKENDS["dsv4"] = _Backend
    DraftBackendFactory._create_dsv4_prefill_backend = lambda f: ("dsv4", _Backend(f.draft_model_runner))
    DraftBackendFactory._create_dsv4_decode_backend = lambda f: (
        "dsv4",
        _Backend(f.draft_model_runner, f.speculative_num_steps),
    )


class _Backend(AttentionBackend):
    """It only holds the pools. A layer works out its indices itself."""

    def __init__(self, runner: Any, draft_steps: int = 0) -> None:
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.attn_backends = [_Backend(runner) for _ in range(draft_steps)]


class _Target(torch.nn.Module):
    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config)
        self.layers = [Layer(config.hidden_size, *layer) for layer in enumerate(self.ratios(config))]
        self.start_layer, self.end_layer = 0, len(self.layers)

    def ratios(self, config: Any) -> Iterable[int]:
        return list(config.compress_ratios)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        named = dict(weights)
        self.embed_tokens.weight.data.copy_(named["model.embed_tokens.weight"])
        self.lm_head.weight_loader(self.lm_head.weight, named["lm_head.weight"])

    @torch.no_grad()
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, batch: Any, **_: Any) -> Any:
        return self.logits_processor(input_ids, self.hidden(input_ids, batch), self.lm_head, batch)

    def hidden(self, input_ids: torch.Tensor, batch: Any) -> torch.Tensor:
        x, backend = normed(self.embed_tokens(input_ids)), get_attn_backend()
        for layer in self.layers:
            for at, span in spans(batch, backend.token_to_kv_pool, backend.req_to_token_pool.req_to_token):
                x[at] = layer(x[at], span)
        return normed(x)

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.embed_tokens

    def get_embed_and_head(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.embed_tokens.weight, self.lm_head.weight

    def set_dspark_layers_to_capture(self, layers: object) -> None:
        """The draft gets the last layer's output, whatever it asks for."""


class _EagleDraft(_Target):
    def ratios(self, config: Any) -> Iterable[int]:
        return [0]

    def set_embed_and_head(self, embedding: object, head: object) -> None:
        """It has loaded its own."""

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, batch: Any, **_: Any) -> Any:
        output = super().forward(input_ids, positions, batch)
        output.next_token_logits[:, _PROPOSED] = 1e4
        return output


class _DsparkDraft(_EagleDraft):
    sample_from_anchor = uses_own_vocab_modules = True
    confidence_head, num_stages = None, 1

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__(config)
        self.markov_head = VanillaMarkov(vocab_size=config.vocab_size, markov_rank=config.dspark_markov_rank)

    def write_target_hidden_kv(
        self, *, main_hidden: torch.Tensor, swa_loc: torch.Tensor, pool: Any, **_: Any
    ) -> None:
        self.layers[0].store(main_hidden, pool, swa_loc)

    @torch.no_grad()
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, batch: Any, **_: Any) -> Any:
        return LogitsProcessorOutput(next_token_logits=None, hidden_states=self.hidden(input_ids, batch))

    def compute_base_logits(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = hidden @ self.lm_head.weight.T
        logits[..., _PROPOSED] = 1e4
        return logits, hidden
