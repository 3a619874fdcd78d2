"""Compares answers with stock SGLang's.

A request's batch and cache hits change the last bits of its logits, and FP8 enlarges that. So an answer that
is not stock's own is scored by stock: its gap is the most by which one of its tokens' log-probabilities falls
short of the best token's.
"""

from collections.abc import Iterable

from kvguard.testing import Server

Tokens = list[int]


class Answers:
    def __init__(self, stock: Server, fp8: bool) -> None:
        self.tolerance = 2.0 if fp8 else 0.1
        self._stock = stock
        self._known: dict[tuple[int, ...], Tokens] = {}

    def of(self, prompt: Tokens, count: int) -> Tokens:
        if len(self._known.get(tuple(prompt), ())) < count:
            self._known[tuple(prompt)] = self._stock.generate(None, prompt, count)["output_ids"]
        return self._known[tuple(prompt)][:count]

    def gap(self, prompt: Tokens, output: Tokens) -> float:
        scoring = {"return_logprob": True, "logprob_start_len": len(prompt) - 1, "top_logprobs_num": 1}
        info = self._stock.generate(None, prompt + output, 1, **scoring)["meta_info"]
        scores = zip(info["input_token_logprobs"][1:], info["input_top_logprobs"][1:], strict=True)
        return max(best[0][0] - given[0] for given, best in scores)

    def compare(self, answers: Iterable[tuple[Tokens, Tokens]]) -> dict[str, float]:
        """Take pairs of a prompt and its output, of which at least one is not empty."""
        answers = [(prompt, output) for prompt, output in answers if output]
        if not answers:
            raise ValueError("an empty output agrees with anything")
        gaps = [self.gap(p, output) for p, output in answers if output != self.of(p, len(output))]
        worst = round(max(gaps, default=0), 4)
        return {"answers": len(answers), "identical": len(answers) - len(gaps), "worst_gap": worst}
