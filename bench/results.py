"""What every benchmark here records: the machine, the spread, a JSON file and a plot."""

import importlib.metadata
import json
import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

OUT = Path(__file__).parent / "out"


def spread(values: Sequence[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": round(median, 4), "q1": round(low, 4), "q3": round(high, 4)}


def hardware() -> dict[str, object]:
    import torch

    info = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(": ")[1] for line in info if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load_average": round(os.getloadavg()[0], 1),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        **{name: importlib.metadata.version(name) for name in ("kvguard", "sglang", "torch")},
    }


def save(name: str, results: Mapping[str, object]) -> None:
    OUT.mkdir(exist_ok=True)
    text = json.dumps({"hardware": hardware(), **results}, indent=2)
    (OUT / f"{name}.json").write_text(text + "\n")
    print(text, flush=True)


def plot(
    name: str, label: str, series: Mapping[str, Mapping[str, object]], target: float | None = None
) -> None:
    """Draw grouped bars. A value is a number, or a `spread`, whose quartiles become error bars."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for number, (legend, values) in enumerate(series.items()):
        bars = [
            v if isinstance(v, dict) else dict.fromkeys(("median", "q1", "q3"), v) for v in values.values()
        ]
        errors = [[b["median"] - b["q1"] for b in bars], [b["q3"] - b["median"] for b in bars]]
        places = [at - 0.4 + (number + 0.5) * width for at in range(len(bars))]
        axes.bar_label(
            axes.bar(places, [b["median"] for b in bars], width, yerr=errors, label=legend), fmt="%.4g"
        )
        axes.set_xticks(range(len(bars)), list(values))
    if target is not None:
        axes.axhline(target, color="black", linestyle=":", label="target")
    axes.set_ylabel(label)
    figure.legend(loc="outside upper center", ncols=4)
    figure.savefig(OUT / f"{name}.png", dpi=120)


def open_policy(folder: str, settings: str = ""):
    """Return a policy's files, with its tenants "t0" to "t49" and a gateway that may name any other."""
    from kvguard.policy import generate_key, key_digest
    from kvguard.policy.files import create

    created = create(folder, [f"t{number}" for number in range(50)])
    gateway = f'\n[gateway]\nkeys = ["{key_digest(generate_key())}"]\nunlisted_tenants = "defaults"\n'
    created.path.write_text('event_log = "events.jsonl"\n' + created.path.read_text() + gateway + settings)
    return created
