"""The checks for outputs that cross a batch, on a toy server that misbehaves on demand."""

import asyncio
import contextlib
import json
import random

import pytest
from typer.testing import CliRunner

from kvguard.audit import Verdict, batches, run_audit
from kvguard.audit.client import Client
from kvguard.audit.routes import Route
from kvguard.cli import app


def has_empty_prompt(request):
    prompt = (request.body or {}).get("prompt")
    return isinstance(prompt, list) and not all(prompt)


def values_of(prompt, count):
    source = random.Random(str(prompt))
    return [-10 * source.random() for _ in range(count)]


def completions(toy, empty):
    """Answer batches of prompts. `empty` says what becomes of an empty one."""
    state = {"last": None, "dead": False}

    def choice(prompt):
        return {"logprobs": {"top_logprobs": [dict(zip("abc", values_of(prompt, 3), strict=True))]}}

    def override(request):
        if state["dead"]:
            return 502, {"error": "no upstream"}, {}
        if request.path != "/v1/completions" or "logprobs" not in request.body:
            return None
        given = request.body["prompt"]
        prompts = given if isinstance(given, list) else [given]
        if has_empty_prompt(request):
            state["dead"] = empty in ("dies", "refused, then dies")
            if empty == "dies":
                return 502, {"error": "no upstream"}, {}
            if empty.startswith("refused"):
                return 400, {"error": "empty"}, {}
            prompts = [state["last"] if empty == "reads A" else "nobody's", *prompts[1:]]
        elif request.key == toy.key_a:
            state["last"] = prompts[-1]
        tokens = len(prompts) - (has_empty_prompt(request) and empty != "has a token")
        return 200, {"choices": list(map(choice, prompts)), "usage": {"prompt_tokens": tokens}}, {}

    return override


@pytest.mark.parametrize(
    ("empty", "verdict"),
    [
        ("reads A", Verdict.LEAK),
        ("refused", Verdict.ISOLATED),
        ("has a token", Verdict.ISOLATED),
        ("has none", Verdict.INCONCLUSIVE),
        ("dies", Verdict.INCONCLUSIVE),
        ("refused, then dies", Verdict.INCONCLUSIVE),
    ],
)
def test_the_empty_prompts_verdict(toy, empty, verdict):
    toy.override = completions(toy, empty)
    report = run_audit(toy.settings(max_trials=25, batch_outputs=True))
    assert {finding.check: finding.verdict for finding in report.findings}[batches.EMPTY_PROMPT] is verdict


@pytest.mark.parametrize(
    ("behaviour", "verdict"),
    [("swaps", Verdict.LEAK), ("constant", Verdict.INCONCLUSIVE), ("noisy", Verdict.INCONCLUSIVE)],
)
def test_values_that_cross_are_a_leak_and_a_dead_control_is_not_isolated(toy, behaviour, verdict):
    asked = []

    def override(request):
        if request.body.get("return_logprob"):
            asked.append(request.body["text"])
        source = {"constant": 0, "noisy": len(asked), "swaps": asked[min(len(asked), 3) - 1]}[behaviour]
        return 200, {"meta_info": {"input_token_logprobs": [[v, 7, None] for v in values_of(source, 16)]}}, {}

    async def check():
        async with contextlib.aclosing(Client(toy.settings())) as client:
            return await batches.check_values(client, Route("/generate", None), batches.LOGPROBS)

    toy.override = override
    assert asyncio.run(check()).verdict is verdict


def test_unless_asked_for_no_empty_prompt_is_sent_and_every_output_says_so(toy, tmp_path):
    env = {"KVGUARD_KEY_A": toy.key_a, "KVGUARD_KEY_B": toy.key_b, "COLUMNS": "400"}
    paths = tmp_path / "r.json", tmp_path / "r.html"
    command = [
        "audit",
        "--url",
        toy.url,
        "--max-trials",
        "25",
        "--json",
        str(paths[0]),
        "--html",
        str(paths[1]),
    ]
    toy.override = completions(toy, "reads A")
    result = CliRunner().invoke(app, command, env=env)
    assert not any(map(has_empty_prompt, toy.requests))
    for text in (result.stdout, *(path.read_text() for path in paths)):
        assert "Not run: its empty prompt can stop a server" in text
        assert "--batch-outputs" in text
    assert "it can stop an unguarded server" in CliRunner().invoke(app, ["audit", "--help"], env=env).stdout

    CliRunner().invoke(app, [*command, "--batch-outputs"], env=env)
    verdicts = {
        finding["check"]: finding["verdict"] for finding in json.loads(paths[0].read_text())["findings"]
    }
    assert verdicts[batches.EMPTY_PROMPT] == "leak"
    assert batches.CHECK not in verdicts
