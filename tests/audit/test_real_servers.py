"""The audit, with every check, against real SGLang with and without kvguard."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import pytest

from kvguard.audit import Caller, Settings, Verdict
from kvguard.audit.client import Client
from kvguard.audit.reuse import check_reuse
from kvguard.audit.routes import Route
from kvguard.audit.statistics import Plan
from kvguard.policy.files import create
from kvguard.testing import serve, tiny_model

pytestmark = pytest.mark.long

# Features that the audit has a check for are on, but for streaming sessions, which kvguard refuses.
FLAGS = ("--enable-response-store", "--enable-return-hidden-states", "--schedule-policy", "lpm")
CHECKS = {
    *("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/score"),
    *("/api/chat", "/api/generate", "response order", "request id, reused", "request id, prefix"),
    *("request id, abort", "session", "stored response", "no key", "operator routes"),
    "batch: empty prompt",
}
# Stock SGLang gets these wrong only under a retraction, or for a prompt that is cut into chunks.
BATCH_VALUES = {"batch: prompt logprobs", "batch: hidden states"}
# One server has no routing that could leak.
ROUTING = {"routing: /v1/completions", "routing: /v1/chat/completions"}


def audit(server, key_a, key_b):
    """Return the exit code, and the checks by verdict."""
    path = server.folder / "audit.json"
    command = [sys.executable, "-c", "from kvguard.cli import main; main()", "audit", "--url", server.url]
    keys = {"KVGUARD_KEY_A": key_a, "KVGUARD_KEY_B": key_b}
    code = subprocess.run([*command, "--batch-outputs", "--json", path], env=os.environ | keys).returncode
    findings = json.loads(path.read_text())["findings"]
    return code, {verdict: {f["check"] for f in findings if f["verdict"] == verdict} for verdict in Verdict}


def test_the_audit_finds_every_leak_of_stock_sglang():
    with serve(tiny_model(), *FLAGS, "--enable-streaming-session") as server:
        code, checks = audit(server, "key-of-a", "key-of-b")
    assert code == 1
    assert checks[Verdict.LEAK] >= CHECKS | {"streaming session"}
    assert checks[Verdict.ISOLATED] <= BATCH_VALUES | ROUTING


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    created = create(tmp_path_factory.mktemp("policy"), ["acme", "globex", "forgetful"])
    with created.path.open("a") as policy:
        policy.write('scope = "request"\n')
    with serve(tiny_model(), *FLAGS, policy=created.path) as server:
        yield server, created.tenant_keys


def test_the_audit_finds_kvguard_isolated(guarded):
    server, keys = guarded
    code, checks = audit(server, keys["acme"], keys["globex"])
    assert code == 0
    assert checks[Verdict.ISOLATED] >= CHECKS | BATCH_VALUES | ROUTING


@pytest.mark.parametrize(
    ("a", "b", "expected"), [("forgetful", "globex", Verdict.INCONCLUSIVE), ("acme", "acme", Verdict.LEAK)]
)
def test_a_dead_control_or_one_namespace_is_not_isolated_on_kvguard(guarded, a, b, expected):
    server, keys = guarded
    settings = Settings(server.url, Caller(keys[a]), Caller(keys[b]), max_trials=40, alpha=1e-5)

    async def check():
        async with contextlib.aclosing(Client(settings)) as client:
            return await check_reuse(client, Route("/generate", None), Plan.of(settings, 1), lambda: None)

    assert asyncio.run(check()).verdict is expected
