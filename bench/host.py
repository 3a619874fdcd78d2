"""The scheduler's host time for a decode step at batch 64, and kvguard's part of it.

python bench/host.py

On a GPU, a guard slows a step mainly through the time that it takes on the host. So here a real server runs
with its device work taken out (host_probe.py): the model returns constant logits, and the gate an empty
report. That also leaves out the gate's one Triton launch and one small copy, which bench/gpu.py times.
"""

import json
import os
import tempfile
from pathlib import Path

from results import open_policy, plot, save, spread

from kvguard.testing import serve, tiny_model
from kvguard.testing.server import greedy

BATCH, STEPS = 64, 400
CONTEXTS = (1_000, 10_000, 100_000)
TARGET = 0.05


def measure(policy_path: Path | None, key: str, folder: str) -> dict[int, list[dict[str, float]]]:
    model = tiny_model(
        vocab_size=512, num_hidden_layers=1, num_key_value_heads=1, head_dim=8, max_position_embeddings=131072
    )
    pool = BATCH * (max(CONTEXTS) + 2 * STEPS)
    flags = ("--max-total-tokens", str(pool), "--max-running-requests", str(BATCH), "--page-size", "16")
    flags += ("--mem-fraction-static", "0.5")
    prefill = ("--chunked-prefill-size", "-1", "--max-prefill-tokens", "1000000", "--skip-tokenizer-init")
    log = Path(folder, "steps.jsonl")
    path = os.pathsep.join(filter(None, [folder, str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    steps = {}
    with serve(
        model, *flags, *prefill, policy=policy_path, env={"PYTHONPATH": path, "PROBE_LOG": str(log)}
    ) as server:
        for number, context in enumerate(CONTEXTS):
            log.write_text("")
            prompts = [[3 + number, 3 + request] + [7] * (context - 2) for request in range(BATCH)]
            server.post("/generate", key, greedy([], STEPS) | {"input_ids": prompts}).raise_for_status()
            steps[context] = [s for s in map(json.loads, log.read_text().splitlines()) if s["batch"] == BATCH]
    return steps


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "host_probe-0.dist-info")
        record.mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: host-probe\nVersion: 0\n")
        (record / "entry_points.txt").write_text("[sglang.srt.plugins]\nhost_probe = host_probe:register\n")
        policy = open_policy(folder)
        guarded, stock = (measure(path, policy.tenant_keys["t0"], folder) for path in (policy.path, None))
    results = {
        f"{context:,} tokens": {
            "steps": len(steps),
            "hooks_us": spread([step["hooks"] for step in steps]),
            "step_us": spread([step["step"] for step in steps]),
            "stock_step_us": spread([step["step"] for step in stock[context]]),
            "hooks_to_rest_of_step": spread(
                [step["hooks"] / (step["step"] - step["hooks"]) for step in steps]
            ),
        }
        for context, steps in guarded.items()
    }
    save("host", {"contexts": results, "target": TARGET})
    shares = {name: result["hooks_to_rest_of_step"] for name, result in results.items()}
    plot("host", "share of the scheduler's host time", {"kvguard's hooks": shares}, TARGET)


if __name__ == "__main__":
    main()
