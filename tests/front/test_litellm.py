"""The hook in deploy/, in a real LiteLLM proxy. LITELLM names its program."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from kvguard.testing import tiny_model
from kvguard.testing.ports import free_port
from kvguard.testing.server import bearer

pytestmark = [
    pytest.mark.long,
    pytest.mark.matrix,
    pytest.mark.skipif("LITELLM" not in os.environ, reason="`make test-matrix` installs LiteLLM"),
]

HOOK = Path(__file__).parents[2] / "deploy" / "kvguard_litellm.py"
# LiteLLM's own keys need a database. This gives the hook the same record of the caller.
KEYS = """
from litellm.proxy._types import UserAPIKeyAuth

TEAMS = {"sk-first": ("first", "pro"), "sk-second": ("second", "free"), "sk-none": (None, None)}

async def check(request, api_key):
    team, plan = TEAMS[api_key]
    return UserAPIKeyAuth(api_key=api_key, team_id=team, team_metadata={"kvguard_plan": plan})
"""
OFFLINE = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


@pytest.fixture(scope="module")
def site(new_site):
    site = new_site()
    site.document |= {"usage_log": "usage.jsonl", "plans": {"free": {}, "pro": {}}}
    site.document["gateway"] |= {"unlisted_tenants": "defaults", "plan_header": "X-Tenant-Plan"}
    site.save()
    with site.running(tiny_model(), "--served-model-name", "tiny"):
        yield site


@pytest.fixture(scope="module")
def litellm(site):
    def model(name, served):
        where = {"api_base": f"{site.server.url}/v1", "api_key": "os.environ/KVGUARD_GATEWAY_KEY"}
        return {"model_name": name, "litellm_params": {"model": f"hosted_vllm/{served}", **where}}

    config = {
        # kvguard refuses the second, which names an adapter that nobody has. That makes a fallback run.
        "model_list": [model("tiny", "tiny"), model("failing", "tiny:none")],
        "litellm_settings": {"callbacks": "kvguard_litellm.hook", "telemetry": False, "num_retries": 0},
        "general_settings": {"master_key": f"sk-{os.urandom(24).hex()}", "custom_auth": "keys.check"},
    }
    shutil.copy(HOOK, site.folder)
    (site.folder / "keys.py").write_text(KEYS)
    (site.folder / "config.yaml").write_text(yaml.safe_dump(config))
    env = {f"LITELLM_LOCAL_{name}": "True" for name in OFFLINE}
    env |= {"KVGUARD_GATEWAY_KEY": site.keys["gateway"], "HOME": str(site.folder), "HF_HUB_OFFLINE": "1"}
    env |= {"PATH": os.environ["PATH"], "PYTHONPATH": str(site.folder), "LITELLM_TELEMETRY": "False"}
    port, log = str(free_port()), site.folder / "litellm.log"
    command = [os.environ["LITELLM"], "--config", "config.yaml", "--host", "127.0.0.1", "--port", port]
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=site.folder, env=env, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):

        def is_up():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return http.get("/health/liveliness").is_success

        try:
            site.until(is_up, seconds=300)
            yield http
        finally:
            process.kill()


def test_behind_litellm_a_customer_cannot_name_another_tenant_or_plan(site, litellm):
    prompt = site.prompt()
    chat = {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "max_tokens": 2}

    def send(key, headers=None, path="/v1/chat/completions", body=chat, **fields):
        return litellm.post(path, json=body | fields, headers=bearer(key) | (headers or {}))

    assert [send("sk-first").status_code for _ in range(2)] == [200, 200]
    assert [(line["plan"], line["cached_tokens"] > 50) for line in site.usage("first", 2)] == [
        ("pro", False),
        ("pro", True),
    ]
    theirs = {"X-Tenant-Id": "first", "X-Tenant-Plan": "pro"}
    lower = {name.lower(): value for name, value in theirs.items()}
    served = [
        send("sk-second", extra_headers=theirs),
        send("sk-second", extra_headers=lower),
        send("sk-second", theirs),
        send("sk-second", body=chat | {"headers": lower}),
        send(
            "sk-second",
            provider_specific_header={"custom_llm_provider": "hosted_vllm", "extra_headers": theirs},
        ),
        send("sk-second", extra_headers=theirs, stream=True),
        send("sk-second", extra_headers=theirs, model="failing", fallbacks=["tiny"]),
        send("sk-second", None, "/v1/completions", {"model": "tiny", "prompt": "hi"}, extra_headers=theirs),
        send("sk-second", None, "/v1/messages", extra_headers=theirs),
    ]
    assert [response.status_code for response in served] == [200] * len(served), [r.text for r in served]
    refused = [
        send("sk-second", model="failing", fallbacks=[{"model": "tiny", "extra_headers": theirs}]),
        send("sk-second", extra_headers=[list(pair) for pair in theirs.items()]),
        send("sk-none", extra_headers=theirs),
    ]
    assert [response.status_code for response in refused] == [400, 400, 403], [r.text for r in refused]
    lines = site.usage("second", len(served) + 1)  # and the request that was made to fail
    assert (lines[0]["cached_tokens"], {line["plan"] for line in lines}) == (0, {"free"})
    assert len(site.usage("first", 2)) == 2
