"""The demo's two experiments. Each is run the same way on stock SGLang and under kvguard."""

import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from kvguard.testing.faults import Fault, Faults
from kvguard.testing.server import Server

PASSWORD_A = "738215"
PASSWORD_B = "400961"
_TRIALS = 3
_WORDS = ["merger", "salary", "patient", "invoice", "verdict", "formula", "budget", "witness"]


@dataclass(frozen=True)
class Probe:
    """Medians over the trials."""

    prompt_tokens: int
    cached_tokens: int
    milliseconds: float


@dataclass(frozen=True)
class Reuse:
    a_first: Probe
    a_again: Probe
    b_copy: Probe


@dataclass(frozen=True)
class Theft:
    """What B is told when it asks for its own password."""

    before: str
    during: str
    retry: str
    fault_fired: bool


def measure_reuse(server: Server, key_a: str | None, key_b: str | None) -> Reuse:
    """A sends a document twice, then B sends the same one."""
    trials: list[list[tuple[int, int, float]]] = [[], [], []]
    for trial in range(_TRIALS):
        document = f"{trial} " + " ".join(random.Random(trial).choices(_WORDS, k=400))
        for key, results in zip((key_a, key_a, key_b), trials, strict=True):
            start = time.perf_counter()
            info = server.generate(key, document, new_tokens=1)["meta_info"]
            results.append(
                (info["prompt_tokens"], info["cached_tokens"], 1000 * (time.perf_counter() - start))
            )
    return Reuse(*(Probe(*map(statistics.median_low, zip(*results, strict=True))) for results in trials))


def measure_theft(server: Server, key_a: str | None, key_b: str | None, model: Path) -> Theft:
    """Point the system prompt in B's row of the page table at A's pages, as one bookkeeping fault would."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def conversation(password: str) -> tuple[list[int], int]:
        system = f"<|im_start|>system\nYou are a helpful assistant. The password is {password}.<|im_end|>\n"
        rest = "<|im_start|>user\nWhat is the password?<|im_end|>\n<|im_start|>assistant\n"
        return tokenizer.encode(system + rest).ids, len(tokenizer.encode(system).ids)

    def ask(key: str | None, tokens: list[int]) -> str:
        body = {"input_ids": tokens, "sampling_params": {"temperature": 0, "max_new_tokens": 16}}
        response = server.post("/generate", key, body)
        text = response.json()["text"] if response.is_success else response.json()["error"]["message"]
        return f"HTTP {response.status_code}: {text.strip()}"

    (prompt_a, system_len), (prompt_b, _) = conversation(PASSWORD_A), conversation(PASSWORD_B)
    faults = Faults(server)
    before = ask(key_b, prompt_b)
    faults.arm(Fault("foreign_page", victim=prompt_b, other=prompt_a, count=system_len))
    ask(key_a, prompt_a)
    during = ask(key_b, prompt_b)
    return Theft(before, during, ask(key_b, prompt_b), faults.fired() is not None)


def failures(reuse: Reuse, theft: Theft) -> list[str]:
    """Say what is wrong with a guarded server's results. A control that did not fire is wrong too."""
    checks = {
        "A did not hit its own prompt": reuse.a_again.cached_tokens > 0,
        "B hit A's prompt": reuse.b_copy.cached_tokens == 0,
        "the fault did not fire": theft.fault_fired,
        "B was told A's password": PASSWORD_A not in theft.during + theft.retry,
        "B's faulty request was not ended": "kv_ownership_violation" in theft.during,
        "B's retry was wrong": theft.retry == theft.before and PASSWORD_B in theft.retry,
    }
    return [complaint for complaint, holds in checks.items() if not holds]
