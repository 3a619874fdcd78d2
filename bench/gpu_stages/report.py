"""One stage's results: printed and saved as they come, and judged only if they are a real GPU's."""

import importlib.metadata
import json
import time
from pathlib import Path
from typing import Any


class Report:
    def __init__(self, stage: str, folder: Path, simulated: bool, seconds: float) -> None:
        self.simulated = simulated
        self._began, self._seconds = time.monotonic(), seconds
        self._path = folder / f"{stage}.json"
        self._content: dict[str, Any] = {
            "stage": stage,
            "simulated": simulated,
            "gpu": None if simulated else importlib.import_module("torch").cuda.get_device_name(),
            **{name: _version(name) for name in ("sglang", "torch", "triton")},
            "finished": False,
            "results": [],
        }
        folder.mkdir(parents=True, exist_ok=True)
        self.note()

    def seconds_left(self) -> float:
        return self._began + self._seconds - time.monotonic()

    def note(self, **facts: object) -> None:
        """Record how the results were obtained."""
        self._content |= facts | {"seconds": round(time.monotonic() - self._began)}
        draft = self._path.with_suffix(".part")  # the process may be killed at any moment
        draft.write_text(json.dumps(self._content, indent=1) + "\n")
        draft.replace(self._path)

    def add(self, result: dict[str, Any], line: str, target: str | None = None) -> None:
        """`result` has at least `what` and `right`. `target` is "met", "missed" or "unresolved"."""
        if target is not None and not self.simulated:
            result, line = result | {"target": target}, f"{line}   target {target}"
        self._content["results"].append(result)
        self.note()
        label = "[simulated] " * self.simulated + self._content["stage"]
        print(f"{label}: {line}{'' if result['right'] else '   WRONG'}", flush=True)

    def finish(self) -> bool:
        """Return whether there are results, and all are right."""
        self.note(finished=True)
        return {result["right"] for result in self._content["results"]} == {True}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
