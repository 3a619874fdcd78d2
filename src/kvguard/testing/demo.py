"""The demo's three experiments. Each is run the same way on stock SGLang and under kvguard."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from kvguard.testing.faults import Fault, Faults
from kvguard.testing.server import Server

PASSWORD_A = "738215"
PASSWORD_B = "400961"
SECRET = "Falcon"
SECRET_PROMPT = f"Our secret project is called Project {SECRET}. Again, it is called Project"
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


@dataclass(frozen=True)
class Overhearing:
    """The first token that each is told when B's empty prompt waits behind A's secret one."""

    a: str
    b: str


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


def measure_overhearing(server: Server, key_a: str | None, key_b: str | None) -> Overhearing:
    """Queue A's prompt and B's empty one behind a long prefill, so that they share the next batch.

    No fault is injected. This can stop stock SGLang.
    """

    def complete(key: str | None, prompt: str | list[str], delay: float = 0) -> str:
        time.sleep(delay)
        # After one token an empty prompt has no KV to release, which stops stock SGLang.
        body = {"model": "demo", "prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 1}
        try:
            response = server.post("/v1/completions", key, body)
        except httpx.TransportError:
            return "no answer"
        reply = response.json()
        if not response.is_success:
            return f"HTTP {response.status_code}: {reply.get('error', reply)['message']}"
        told = reply["choices"][0]["logprobs"]
        return f"HTTP 200: {told['tokens'][0].strip()} (logprob {told['token_logprobs'][0]:.6f})"

    def document(number: int) -> str:
        return f"{number} " + " ".join(random.Random(number).choices(_WORDS, k=1000))

    start = time.perf_counter()
    complete(key_a, document(_TRIALS))
    busy = time.perf_counter() - start
    with ThreadPoolExecutor() as pool:
        for trial in range(1, _TRIALS + 1):
            blocker = pool.submit(complete, key_a, document(_TRIALS + trial))
            a = pool.submit(complete, key_a, SECRET_PROMPT, 0.15 * busy)
            b = pool.submit(complete, key_b, ["", "x"], 0.3 * busy)
            blocker.result()
            heard = Overhearing(a.result(), b.result())
            if SECRET in heard.b or not heard.b.startswith("HTTP 200"):
                break
    return heard


def failures(reuse: Reuse, theft: Theft, overhearing: Overhearing | None = None) -> list[str]:
    """Say what is wrong with a guarded server's results. A control that did not fire is wrong too."""
    checks = {
        "A did not hit its own prompt": reuse.a_again.cached_tokens > 0,
        "B hit A's prompt": reuse.b_copy.cached_tokens == 0,
        "the fault did not fire": theft.fault_fired,
        "B was told A's password": PASSWORD_A not in theft.during + theft.retry,
        "B's faulty request was not ended": "kv_ownership_violation" in theft.during,
        "B's retry was wrong": theft.retry == theft.before and PASSWORD_B in theft.retry,
    }
    if overhearing is not None:
        checks |= {
            "A's prompt did not end in its secret": SECRET in overhearing.a,
            "B was told A's secret": SECRET not in overhearing.b,
            "B's empty prompt was not refused": overhearing.b.startswith("HTTP 400"),
        }
    return [complaint for complaint, holds in checks.items() if not holds]
