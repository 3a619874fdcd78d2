"""FP8 pages under guard: how many more tokens fit, and what they cost in accuracy, on SmolLM2.

python bench/fp8.py

The text is Python's own language reference. Each passage is cached first and scored on a second request,
so that its first half is read from pages that another request wrote.
"""

import math
import pydoc_data.topics
import tempfile

import torch
from results import open_policy, plot, save
from tokenizers import Tokenizer

from kvguard.pages import Ledger
from kvguard.testing import Server, real_model, serve

PASSAGES, LENGTH = 8, 512


def score(server: Server, key: str, passages: list[list[int]]) -> dict:
    logprobs, best = [], []
    for tokens in passages:
        server.generate(key, tokens[: LENGTH // 2], 1)
        info = server.generate(
            key, tokens, 1, return_logprob=True, logprob_start_len=LENGTH // 2, top_logprobs_num=1
        )["meta_info"]
        if info["cached_tokens"] != LENGTH // 2:
            raise RuntimeError(f"the passage hit {info['cached_tokens']} tokens, not its first half")
        logprobs += [entry[0] for entry in info["input_token_logprobs"][1:]]
        best += [entry[0][1] for entry in info["input_top_logprobs"][1:]]
    return {"logprobs": logprobs, "best": best}


def pool_bytes_per_token(model, dtype: torch.dtype) -> float:
    """Measured on SGLang's own pool for this model."""
    import transformers
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    config = transformers.AutoConfig.from_pretrained(model)
    sizes = {
        "head_num": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "layer_num": config.num_hidden_layers,
    }
    pool = MHATokenToKVPool(1023, 1, dtype, device="cpu", enable_memory_saver=False, **sizes)
    return sum(buffer.nbytes for buffer in (*pool.k_buffer, *pool.v_buffer)) / 1024


def main() -> None:
    from kvguard.testing.harness import Harness

    model = real_model()
    text = "\n".join(pydoc_data.topics.topics[name] for name in ("specialnames", "compound", "types"))
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(" ".join(text.split())).ids
    passages = [tokens[at * LENGTH : (at + 1) * LENGTH] for at in range(PASSAGES)]
    scores = {}
    with tempfile.TemporaryDirectory() as folder:
        policy = open_policy(folder)
        for pages in ("bfloat16", "fp8_e4m3"):
            for name, path in (("stock", None), ("kvguard", policy.path)):
                with serve(
                    model, "--kv-cache-dtype", pages, policy=path, gpu=torch.cuda.is_available()
                ) as server:
                    scores[name, pages] = score(server, policy.tenant_keys["t0"], passages)

    Harness(None)  # SGLang's pools read the arguments that this publishes
    tag = Ledger(1024, 1, 1, "cpu").tags.nbytes / 1024  # pages of one token, the worst case
    bf16, fp8 = (pool_bytes_per_token(model, dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
    perplexity = {
        name: {
            p: round(math.exp(-sum(s["logprobs"]) / len(s["logprobs"])), 4)
            for (n, p), s in scores.items()
            if n == name
        }
        for name in ("stock", "kvguard")
    }
    pairs = list(
        zip(scores["kvguard", "bfloat16"]["best"], scores["kvguard", "fp8_e4m3"]["best"], strict=True)
    )
    save(
        "fp8",
        {
            "bytes_per_token": {"bfloat16": bf16, "fp8_e4m3": fp8, "ledger": tag},
            "guarded_fp8_tokens_to_stock_bf16": round(bf16 / (fp8 + tag), 4),
            "tokens_scored": len(pairs),
            "perplexity": perplexity,
            "top1_agreement_fp8_with_bf16": round(sum(a == b for a, b in pairs) / len(pairs), 4),
            "guarded_equals_stock": {
                p: scores["kvguard", p] == scores["stock", p] for p in ("bfloat16", "fp8_e4m3")
            },
        },
    )
    plot("fp8", "perplexity", perplexity)


if __name__ == "__main__":
    main()
