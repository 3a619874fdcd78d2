"""What the docs name exists, and the README's commands work as they are written."""

import ast
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from traffic import eventually

from kvguard import cli
from kvguard.testing import tiny_model
from kvguard.testing.ports import free_port

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("threat_model/*.md")])
THREAT_MODEL = (ROOT / "threat_model/README.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def lines_of(reference):
    """Count the lines of a `file` or a `file::name`. None if there is no such thing."""
    file, _, name = reference.partition("::")
    for path in filter(Path.exists, (ROOT / top / file for top in ("src/kvguard", "kernels", "tests"))):
        if not name:
            return len(path.read_text().splitlines())
        node = ast.parse(path.read_text())
        for part in name.split("."):
            node = next((n for n in getattr(node, "body", ()) if getattr(n, "name", None) == part), None)
        return node and node.end_lineno - node.lineno + 1
    return None


def is_defined(reference):
    return lines_of(reference) is not None


def test_the_reading_order_comes_first_covers_g1_to_g5_and_is_at_most_1500_lines():
    heading, _, order = THREAT_MODEL.split("\n## ")[1].partition("\n")
    assert heading == "Reading order"
    steps = order[order.index("\n1. ") :]
    assert set(re.findall(r"G\d+", steps)) == {"G1", "G2", "G3", "G4", "G5"}
    lines = {reference: lines_of(reference) for reference in re.findall(r"`(\S+\.py\S*)`", steps)}
    assert [reference for reference, count in lines.items() if not count] == []
    assert sum(lines.values()) <= 1500


def test_every_guarantee_names_a_function_and_a_test_that_exist():
    sections = dict(re.findall(r"### G(\d+)\.(.*?)(?=\n##)", THREAT_MODEL, re.DOTALL))
    assert list(sections) == [str(number) for number in range(1, 15)]
    assert all("::test_" in text and re.search("::(?!test_)", text) for text in sections.values())
    assert [r for r in re.findall(r"`(\S+\.py::\S+)`", THREAT_MODEL) if not is_defined(r)] == []
    assert not is_defined("sglang/hooks.py::verify_nothing")


def test_the_tests_that_show_sglangs_faults_or_a_features_level_exist():
    text = (ROOT / "SECURITY.md").read_text() + (ROOT / "docs/support.md").read_text()
    cited = re.findall(r"`(\S+\.py::\S+)`", text)
    assert cited and [reference for reference in cited if not is_defined(reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_have_their_options(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for line in "\n".join(blocks(text, "sh")).replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "kvguard" and words[0] != "serve":  # whose flags are SGLang's
            command = typer.main.get_command(cli.app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {option for parameter in command.params for option in parameter.opts}
            ours = itertools.takewhile("--".__ne__, words)
            assert {word for word in ours if word.startswith("--")} <= known, line


@pytest.mark.long
def test_the_readmes_walk_through_works(tmp_path):
    """On the tiny model and a free port, with a coarser audit. Keys are exported as the README says."""
    text = (ROOT / "README.md").read_text().split("## Use it")[1].split("\n## ")[0]
    port = free_port()
    text = text.replace("30000", str(port)).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model()))
    text = text.replace("--prompt-tokens 64", "--effect 0.9")  # so short a prompt takes it no time
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for set_by_conftest in ("TRITON_INTERPRET", "SGLANG_PLATFORM", "TORCHDYNAMO_DISABLE"):
        env.pop(set_by_conftest, None)

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (init, serve), operate = (block.splitlines() for block in blocks(text, "sh"))
    printed = run("sh", "-c", init).splitlines()
    for name, variable in (("acme", "KEY_A"), ("globex", "KEY_B"), ("admin", "ADMIN_KEY")):
        env[f"KVGUARD_{variable}"] = next(line.split()[-1] for line in printed if name in line.split())
    with open(tmp_path / "log", "w") as log:
        server = subprocess.Popen(
            serve, shell=True, cwd=tmp_path, env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        eventually(lambda: server.poll() is not None or "fired up" in (tmp_path / "log").read_text(), 400)
        assert server.poll() is None, (tmp_path / "log").read_text()
        assert run(sys.executable, "-c", *blocks(text, "python")).strip()
        added, audited, purged = (run("sh", "-c", line) for line in operate)
        assert added.startswith("kvg_") and "initech" in run("kvguard", "tenant", "list")
        assert "isolated" in audited.lower() and '"ok": true' in purged
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_kernels_example_runs():
    (example,) = blocks((ROOT / "docs/kernels.md").read_text(), "python")
    names = {}
    exec(example, names)
    q, k, v = names["q"][0], names["k"][names["slots"], 0], names["v"][names["slots"], 0]
    torch.testing.assert_close(names["out"][0], (q @ k.T / 8).softmax(1) @ v, atol=5e-3, rtol=5e-3)
