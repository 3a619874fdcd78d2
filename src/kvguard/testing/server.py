"""A real SGLang server on loopback, guarded or stock, for the length of a `with` block."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import httpx

from kvguard.errors import KvguardError
from kvguard.testing import forkserver
from kvguard.testing.ports import free_port

# Flags that the caller repeats come later on the command line, and win.
_FLAGS = ("--host", "127.0.0.1", "--random-seed", "0", "--enable-cache-report", "--sleep-on-idle")
_CPU_FLAGS = ("--device", "cpu", "--dtype", "float32", "--max-total-tokens", "8192")
_ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",  # or SGLang looks for an outside address
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # several times faster when processes share few cores
    "HF_HUB_OFFLINE": "1",
    # A server that stalls for longer than this closes a connection whose next request has already arrived.
    "SGLANG_TIMEOUT_KEEP_ALIVE": "600",
}
# Well below any server's limit, or a request can meet a connection that is just being closed.
_LIMITS = httpx.Limits(max_connections=100, keepalive_expiry=1)
_CRASH = "Scheduler hit an exception"
_SIMULATED = "SIMULATED_CUDA"
"""Set for the simulated device of kvguard's own tests. Unlike a GPU, it survives a fork."""
_READY = "The server is fired up"


class StartError(KvguardError):
    """The server did not come up. The message ends with its log."""


@dataclass(frozen=True)
class Server:
    url: str
    folder: Path
    """Scratch space that lasts as long as the server."""
    process: subprocess.Popen[bytes]
    http: httpx.Client

    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def get(self, path: str, key: str | None = None) -> httpx.Response:
        return self.http.get(path, headers=bearer(key))

    def post(self, path: str, key: str | None, body: Any = None, **headers: str) -> httpx.Response:
        """Send JSON. In a header's name, an underscore stands for a hyphen."""
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.http.post(path, json=body, headers=bearer(key) | named)

    def generate(
        self, key: str | None, prompt: str | Sequence[int], new_tokens: int = 4, **fields: Any
    ) -> dict[str, Any]:
        """Decode greedily through `/generate`, and raise unless the answer is 200."""
        response = self.post("/generate", key, greedy(prompt, new_tokens) | fields)
        return dict(response.raise_for_status().json())


def bearer(key: str | None) -> dict[str, str]:
    return {} if key is None else {"Authorization": f"Bearer {key}"}


def greedy(prompt: str | Sequence[int], new_tokens: int) -> dict[str, Any]:
    """Return a `/generate` body that decodes exactly `new_tokens` tokens, the same ones each time."""
    given = {"text": prompt} if isinstance(prompt, str) else {"input_ids": list(prompt)}
    return {**given, "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}}


@contextlib.contextmanager
def serve(
    model: Path,
    *flags: str,
    policy: Path | None = None,
    env: Mapping[str, str] | None = None,
    faults: bool = False,
    stand_ins: bool = False,
    gpu: bool = False,
    spawn: bool = False,
    timeout: float = 600,
) -> Iterator[Server]:
    """Run SGLang, on the CPU unless `gpu`: under kvguard with a `policy`, stock without one.

    With `faults`, the server loads the injector that `kvguard.testing.Faults` talks to. On the CPU its
    processes are forked, which starts faster, unless `spawn` asks for SGLang's own way. If the variable
    KVGUARD_FORK_SERVERS names a folder, the server is itself forked from a process that has imported SGLang.

    The tiny MiniMax M3 and DeepSeek V4 need `stand_ins`, which replace their GPU kernels.
    """
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGUARD_")}
    environment.pop("TRITON_INTERPRET", None)
    environment |= _ENVIRONMENT
    arguments = ["--model-path", str(model), "--port", str(port)]
    if not gpu:
        environment["SGLANG_PLATFORM"] = "kvguard_cpu"
        arguments += _CPU_FLAGS
    if policy is not None:
        environment["KVGUARD_POLICY"] = str(policy)
        arguments += ["--radix-cache-backend", "kvguard"]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory(prefix="kvguard-") as folder,
        httpx.Client(base_url=url, timeout=300, trust_env=False, limits=_LIMITS) as http,
    ):
        environment |= env or {}
        if faults:
            _offer_plugin("injector", Path(folder), environment)
            environment["KVGUARD_INJECTOR_FOLDER"] = folder
        if stand_ins:
            _offer_plugin("stand_ins", Path(folder), environment)
        if _SIMULATED in environment:
            environment.pop("SGLANG_PLATFORM", None)
            environment["TRITON_INTERPRET"] = "1"
        spawn = spawn or (gpu and _SIMULATED not in environment)
        process = _start([*arguments, *_FLAGS, *flags], environment, Path(folder, "server.log"), spawn)
        try:
            server = Server(url, Path(folder), process, http)
            _wait_until_ready(server, timeout)
            try:
                yield server
            finally:
                if _CRASH in (text := server.log()):  # the log is about to be deleted
                    print(text[text.index(_CRASH) :][:16000], file=sys.stderr)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _start(arguments: list[str], env: dict[str, str], log: Path, spawn: bool) -> subprocess.Popen[bytes]:
    """Start a group of its own: when SGLang fails it kills its whole tree, and we end exactly that group."""
    module = "sglang.launch_server" if spawn else "kvguard.testing.forking"
    log.touch()
    sockets = os.environ.get("KVGUARD_FORK_SERVERS")
    if sockets and not spawn and env.get("SGLANG_PLATFORM", "kvguard_cpu") == "kvguard_cpu":
        try:
            return cast(
                "subprocess.Popen[bytes]", forkserver.fork(Path(sockets), module, arguments, env, log)
            )
        except ChildProcessError as error:
            raise StartError(str(error)) from None
    with open(log, "wb") as output:
        return subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _offer_plugin(name: str, folder: Path, environment: dict[str, str]) -> None:
    """Declare a test tool as a plugin, to this server alone. An installed kvguard has no way to load it."""
    record = folder / f"kvguard_{name}-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvguard_{name}\nVersion: 0\n")
    (record / "entry_points.txt").write_text(
        f"[sglang.srt.plugins]\nkvguard_{name} = kvguard.testing.{name}:register\n"
    )
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(folder)]))


def _wait_until_ready(server: Server, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while _READY not in server.log():
        if server.process.poll() is not None:
            raise StartError(f"the server exited with {server.process.returncode}:\n{server.log()[-8000:]}")
        if time.monotonic() > deadline:
            raise StartError(f"the server was not ready in {timeout:.0f} s:\n{server.log()[-8000:]}")
        time.sleep(0.05)
