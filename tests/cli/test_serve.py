import os
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch


@pytest.fixture
def launch(kvguard, keys, monkeypatch):
    """Runs `kvguard serve` up to the exec, and returns SGLang's flags and environment."""
    for name in ("SGLANG_PLATFORM", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    Path("model").mkdir()
    calls = []
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))

    def launch(*flags: str, gpu: bool = False):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: gpu)
        result = kvguard("serve", *flags)
        assert result.code == 0, result.err
        program, arguments, environment = calls.pop()
        assert program == sys.executable
        return arguments[arguments.index("serve") + 1 :], environment

    return launch


def last(flags: list[str], name: str) -> str:
    return flags[len(flags) - flags[::-1].index(name)]


def test_on_a_gpu_every_flag_passes_through_and_only_kvguard_is_added(launch):
    given = ["--model-path", "org/name", "--tp-size=2", "--random-seed", "-1", "--lora-paths", "a=b", "c d"]
    flags, environment = launch(*given[:2], "--policy", "kvguard.toml", *given[2:], gpu=True)
    assert flags == [*given, "--model-type", "llm", "--radix-cache-backend", "kvguard"]
    assert environment == {**os.environ, "KVGUARD_POLICY": str(Path.cwd() / "kvguard.toml")}


def test_without_a_gpu_the_cpu_is_used_and_the_users_flags_win(launch):
    flags, environment = launch("model", "--max-total-tokens", "99")
    assert environment["SGLANG_PLATFORM"] == "kvguard_cpu"
    chosen = [last(flags, name) for name in ("--model-path", "--device", "--dtype", "--max-total-tokens")]
    assert chosen == ["model", "cpu", "float32", "99"]
    assert "--sleep-on-idle" in flags
    assert "TRITON_INTERPRET" not in environment


def test_the_fused_kernels_run_interpreted_on_the_cpu(launch):
    flags, environment = launch("--model=model", "--device=cpu", "--attention-backend=kvguard", gpu=True)
    assert (environment["TRITON_INTERPRET"], last(flags, "--dtype")) == ("1", "float16")


def test_a_hub_name_becomes_a_folder_on_the_cpu_and_stays_the_served_name(launch, monkeypatch):
    Path("model/model.safetensors").touch()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"org/name": "model"}[name])
    flags, _ = launch("--model-path", "org/name")
    assert (last(flags, "--model-path"), last(flags, "--served-model-name")) == ("model", "org/name")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["model", "--policy", "gone.toml"], "gone.toml: No such file"),
        (["model", "--radix-cache-backend", "other"], "unguarded"),
        (["./gone", "--device", "cpu"], "no folder ./gone"),
        ([], "Hugging"),
    ],
)
def test_a_wrong_call_starts_nothing(kvguard, launch, flags, cause):
    result = kvguard("serve", *flags)
    assert (result.code, cause in result.err) == (2, True)
