"""The host's time in the scheduler and in the HTTP process, over stock's.

python bench/host.py steps requests             a decode step; a one-token request
python bench/host.py --trace conversation_trace.jsonl        whole requests of the trace that replay.py reads

On a GPU, a guard slows a server mainly through the time that it takes on the host. So here real servers run
with the device's work taken out (host_probe.py), and abreast of each other (abreast.py).
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import abreast
from results import open_policy, plot, save

from kvguard.testing import Server, tiny_model
from kvguard.testing.server import bearer, greedy

TARGETS = {"steps": 1.02, "requests": 1.03, "trace": 1.03}
STEPS, CONTEXT = 400, 128
BLOCK, RUNNING, TRACE_ROUND = 512, 64, 192
PROMPT = "What is the capital city of France?"
BODIES = {
    "/generate": greedy(PROMPT, 1),
    "/v1/chat/completions": {
        "model": "m",
        "messages": [{"role": "user", "content": PROMPT}],
        "max_tokens": 1,
    },
}


def block(name: int) -> list[int]:
    return [3 + name // 250_000, 3 + name // 500 % 500, 3 + name % 500] + [7] * (BLOCK - 3)


def steps(servers: abreast.Servers, keys: list[str], rounds: int) -> dict:
    """A round's time, less that of the same requests with 8 steps, is the time of the other steps."""
    results = {}
    for batch in (64, 256):

        def decode(count: int, batch: int = batch):
            def work(server: Server, number: int) -> None:
                prompts = [[3 + count, 3 + number, 3 + at] + [7] * (CONTEXT - 3) for at in range(batch)]
                server.post(
                    "/generate", keys[0], greedy([], count) | {"input_ids": prompts}
                ).raise_for_status()

            return abreast.measure(servers, work, rounds)

        long, short = decode(STEPS + 8), decode(8)
        seconds = {
            name: [
                {"scheduler": a["scheduler"] - b["scheduler"]}
                for a, b in zip(long[name], short[name], strict=True)
            ]
            for name in servers
        }
        results[f"decode step, batch {batch}"] = abreast.compare(seconds, "scheduler", STEPS)
    return results


def requests(servers: abreast.Servers, keys: list[str], rounds: int) -> dict:
    results, count = {}, 100
    for path, body in BODIES.items():

        def work(server: Server, number: int, path: str = path, body: dict = body) -> None:
            for at in range(count):
                server.post(path, keys[at % len(keys)], body).raise_for_status()

        results[f"HTTP process, {path}"] = abreast.compare(
            abreast.measure(servers, work, rounds), "http", count
        )
    return results


def trace(servers: abreast.Servers, keys: list[str], rounds: int, lines: list[str]) -> dict:
    sent = []
    for request in map(json.loads, lines[: (rounds + 1) * TRACE_ROUND]):
        tokens = [token for name in request["hash_ids"] for token in block(name)][: request["input_length"]]
        key = keys[sum(request["hash_ids"][:2]) % len(keys)]
        sent.append((key, json.dumps(greedy(tokens, max(request["output_length"], 1)))))

    def work(server: Server, number: int) -> None:
        def send(request: tuple[str, str]) -> None:
            headers = bearer(request[0]) | {"Content-Type": "application/json"}
            server.http.post("/generate", content=request[1], headers=headers).raise_for_status()

        with ThreadPoolExecutor(RUNNING) as threads:
            list(threads.map(send, sent[number * TRACE_ROUND :][:TRACE_ROUND]))

    seconds = abreast.measure(servers, work, rounds)
    return {f"trace, {part}": abreast.compare(seconds, part, TRACE_ROUND) for part in ("scheduler", "http")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="steps|requests")
    parser.add_argument("--trace", type=argparse.FileType())
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    if (
        set(options.parts) - {"steps", "requests"}
        or not (options.parts or options.trace)
        or options.rounds < 2
    ):
        parser.error("give steps, requests or --trace, and 2 rounds or more")
    sizes = {
        "num_hidden_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": 131072,
    }
    flags = ("--max-total-tokens", "1370000", "--max-running-requests", "256", "--page-size", "16")
    flags += ("--mem-fraction-static", "0.5", "--chunked-prefill-size", "8192", "--log-level-http", "error")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "host_probe-0.dist-info")
        record.mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: host-probe\nVersion: 0\n")
        (record / "entry_points.txt").write_text("[sglang.srt.plugins]\nhost_probe = host_probe:register\n")
        path = os.pathsep.join(
            filter(None, [folder, str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        )
        policy = open_policy(folder, f'[[public_prefixes]]\nname = "system"\ntoken_ids = {block(0)}\n')
        keys, shared = list(policy.tenant_keys.values()), {"policy": policy.path, "env": {"PYTHONPATH": path}}
        if "steps" in options.parts or options.trace:
            # A small vocabulary keeps the sampler's arithmetic out too.
            model = tiny_model(vocab_size=512, **sizes)
            with abreast.start(model, *flags, "--skip-tokenizer-init", **shared) as servers:
                results |= steps(servers, keys, options.rounds) if "steps" in options.parts else {}
                results |= trace(servers, keys, options.rounds, list(options.trace)) if options.trace else {}
        if "requests" in options.parts:
            with abreast.start(tiny_model(**sizes), *flags, **shared) as servers:
                results |= requests(servers, keys, options.rounds)
    save("host", {"runs": results, "targets": TARGETS})
    plot("host", "CPU time over stock's", abreast.bars(results), target=1)


if __name__ == "__main__":
    main()
