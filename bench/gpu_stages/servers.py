"""A stock server and a guarded one on the same GPU, both with the overlap scheduler and CUDA graphs."""

import contextlib
import importlib.metadata
import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gpu_stages.report import Report
from kvguard.policy.files import Created, create
from kvguard.testing import Server, serve
from kvguard.testing.server import bearer

T = TypeVar("T")

# These need only Triton. A flag that comes later wins.
_FLAGS = ("--attention-backend", "triton", "--sampling-backend", "pytorch", "--mem-fraction-static", 0.9)
# The interpreter's time goes by the number of programs.
_REHEARSAL_FLAGS = ("--triton-attention-num-kv-splits", 1, "--decode-log-interval", 1, "--skip-server-warmup")
_NOTED = ("attention_backend", "dtype", "kv_cache_dtype", "page_size", "max_total_num_tokens")


@dataclass(frozen=True)
class Pair:
    stock: Server
    ours: Server
    policy: Created

    def settings(self, server: Server) -> dict[str, Any]:
        """Return the arguments as SGLang resolved them."""
        return server.get("/server_info", self.policy.admin_key).raise_for_status().json()

    def status(self) -> dict[str, Any]:
        return self.ours.get("/kvguard/status", self.policy.admin_key).raise_for_status().json()

    def incidents(self) -> list[dict[str, Any]]:
        lines = self.policy.path.with_name("events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == "incident"]


@contextlib.contextmanager
def start(
    report: Report,
    model: Path,
    flags: Sequence[object],
    *,
    guarded: bool = True,
    fused: bool = False,
    check_bytes: bool = False,
    faults: bool = False,
) -> Iterator[Pair]:
    """The policy is written beside `model`. Without `guarded`, both servers are stock."""
    if not importlib.metadata.entry_points(group="sglang.srt.plugins", name="kvguard"):
        raise SystemExit("SGLang finds kvguard by its entry point: run `pip install --no-deps .` first")
    policy = create(model.parent, ["acme", "globex"])
    guard = f"\n[guard]\ncheck_bytes = {json.dumps(check_bytes)}\n"
    policy.path.write_text('event_log = "events.jsonl"\n' + policy.path.read_text() + guard)
    common = [*map(str, (*_FLAGS, *_REHEARSAL_FLAGS * report.simulated, *flags))]
    theirs, ours = (("--attention-backend", name) * fused for name in ("triton", "kvguard"))
    servers = (
        serve(model, *common, *theirs, gpu=True),
        serve(model, *common, *ours, policy=policy.path if guarded else None, faults=faults, gpu=True),
    )
    with contextlib.ExitStack() as stack:
        pair = Pair(*together(*(lambda s=server: stack.enter_context(s) for server in servers)), policy)
        named = {"stock": pair.stock, "ours": pair.ours}
        settings = {name: pair.settings(server) for name, server in named.items()}
        report.note(servers={name: {key: settings[name][key] for key in _NOTED} for name in named})
        try:
            yield pair
        except Exception as error:
            error.add_note("\n".join(f"{name}'s log ends:\n{s.log()[-3000:]}" for name, s in named.items()))
            raise
        for name, server in named.items():
            overlap = not settings[name]["disable_overlap_schedule"]
            graphs = bool(re.search("Decode batch.*cuda graph: True", server.log()))
            result = {"what": f"{name} server", "overlap": overlap, "graphs": graphs}
            line = f"{name} server: overlap {overlap}, graphs replayed {graphs}"
            report.add(result | {"right": overlap and graphs}, line)


def together(*calls: Callable[[], T]) -> list[T]:
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def stream(server: Server, key: str, body: bytes) -> Iterator[dict[str, Any]]:
    """Yield a streamed answer's events. An answer that fails before its first token is one plain error."""
    headers = bearer(key) | {"Content-Type": "application/json"}
    with server.http.stream("POST", "/generate", content=body, headers=headers) as response:
        if response.status_code != 200:
            yield json.loads(response.read())
            return
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def streamed(body: dict[str, Any]) -> bytes:
    return json.dumps(body | {"stream": True}).encode()
