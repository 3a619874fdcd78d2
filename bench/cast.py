"""What FP8 decode pages cost in accuracy on SmolLM2, with BF16 or with FP8 pages on the prefill server.

unshare --net --map-root-user sh -c 'ip link set lo up && python bench/cast.py'

The prompts are passages of Python's own language reference. The model in float32, with no server around it,
scores each answer. So an answer that has gone another way is still compared token for token.
"""

import pydoc_data.topics
import tempfile

import torch
import transformers
from results import open_policy, save

from kvguard.sglang.flags.cast import VARIABLE
from kvguard.testing import real_model
from kvguard.testing.pair import serve_pair

PASSAGES, LENGTH, NEW_TOKENS = 12, 192, 48


def answers(prefill_pages: str, prompts: list[list[int]]) -> list[list[list]]:
    """Return the logprob and the id of each token."""
    with tempfile.TemporaryDirectory() as folder:
        policy = open_policy(folder)
        with serve_pair(
            real_model(),
            *("--page-size", "16", "--num-reserved-decode-tokens", str(NEW_TOKENS)),
            policy=policy.path,
            prefill_flags=("--kv-cache-dtype", prefill_pages),
            decode_flags=("--kv-cache-dtype", "fp8_e4m3"),
            env={VARIABLE: "fp8_e4m3"},
        ) as pair:
            key = policy.tenant_keys["t0"]
            made = pair.threads.map(
                lambda tokens: pair.router.generate(key, tokens, NEW_TOKENS, return_logprob=True), prompts
            )
            return [answer["meta_info"]["output_token_logprobs"] for answer in made]


@torch.inference_mode()
def judge(model: torch.nn.Module, prompts: list[list[int]], made: list[list[list]]) -> dict:
    errors, agreed = [], []
    for prompt, answer in zip(prompts, made, strict=True):
        theirs, ids = (torch.tensor([entry[field] for entry in answer]) for field in (0, 1))
        right = (
            model(torch.tensor([prompt + ids[:-1].tolist()]), logits_to_keep=len(ids))
            .logits[0]
            .log_softmax(1)
        )
        errors.append((right.gather(1, ids[:, None])[:, 0] - theirs).abs().mean())
        agreed.append((right.argmax(1) == ids).float().mean())
    by_passage = torch.stack(errors)
    return {
        "mean_logprob_error": round(float(by_passage.mean()), 4),
        "its_standard_error": round(float(by_passage.std() / len(errors) ** 0.5), 4),
        "top1_agreement": round(float(torch.stack(agreed).mean()), 4),
    }


def main() -> None:
    text = " ".join(pydoc_data.topics.topics["specialnames"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(real_model()).encode(text[: 8 * PASSAGES * LENGTH])
    prompts = [tokens[at * LENGTH : (at + 1) * LENGTH] for at in range(PASSAGES)]
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model(), dtype=torch.float32)
    scores = {pages: judge(model, prompts, answers(pages, prompts)) for pages in ("bfloat16", "fp8_e4m3")}
    save("cast", {"tokens_scored": PASSAGES * NEW_TOKENS, "by_prefill_pages": scores})


if __name__ == "__main__":
    main()
