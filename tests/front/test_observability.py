import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

import kvguard
from kvguard.policy import Policy

ROOT = Path(__file__).parents[2]
ODD = 'o"dd\\ñame {x}'


def samples(site):
    families = text_string_to_metric_families(site.get("/metrics", "metrics").raise_for_status().text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_usage_is_counted_under_the_keys_tenant(site):
    prompt, before = site.prompt(), samples(site)
    metas = [site.ask("odd", prompt, custom_labels={"tenant": "acme"}).json()["meta_info"] for _ in range(2)]
    site.get("/server_info", "odd")
    after = samples(site)

    def rise(*key):
        return after[key] - before.get(key, 0)

    assert rise("kvguard_requests_total", ODD) == 2
    assert rise("kvguard_prompt_tokens_total", ODD) == sum(meta["prompt_tokens"] for meta in metas)
    assert rise("kvguard_cached_tokens_total", ODD) == sum(meta["cached_tokens"] for meta in metas) > 50
    assert rise("kvguard_refusals_total", "route_closed") == 1
    assert rise("kvguard_pages_checked_total") > 0
    assert after["kvguard_cache_tokens", ODD] > 50
    assert any(name.startswith("sglang:") for name, *_ in after)
    usage = site.status()["tenants"][ODD]
    assert usage["cached_tokens"] == after["kvguard_cached_tokens_total", ODD]
    assert usage["cache_tokens"] == after["kvguard_cache_tokens", ODD]


def test_the_status_names_versions_policy_and_what_is_guarded(site):
    status = site.status()
    assert status["active"]
    assert status["kvguard"] == kvguard.__version__
    assert status["sglang"] == site.get("/server_info", "admin").json()["version"]
    assert status["policy"]["fingerprint"] == Policy.load(site.path).fingerprint
    assert status["guarded"]


def test_a_clients_text_becomes_no_label_and_no_event(site):
    for who in (None, "odd"):
        site.get("/made-up-path", who)
    site.get("/v1/responses/resp_made-up", "odd")
    site.ask("gateway", "hello", {"X_Tenant_Id": "made-up"})
    site.ask("peruser", "hello", {"X_User_Id": "made-up"}).raise_for_status()
    site.post("/flush_cache", "odd")
    assert "made-up" not in site.get("/metrics", "metrics").text + json.dumps(site.events())
    expected = {"event": "refusal", "reason": "route_closed", "tenant": ODD, "route": "/flush_cache"}
    assert site.events()[-1].items() >= expected.items()


def test_every_metric_in_the_alerts_dashboard_and_docs_exists(site):
    site.hit("acme", "hello")
    served = {name for name, *_ in samples(site) if name.startswith("kvguard_")}
    groups = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"]
    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    for expressions in (
        [rule["expr"] for group in groups for rule in group["rules"]],
        [target["expr"] for panel in panels for target in panel["targets"]],
    ):
        for expression in expressions:
            assert set() < set(re.findall(r"kvguard_\w+", expression)) <= served, expression
    assert set(re.findall(r"\| `(kvguard_\w+)`", (ROOT / "docs/operating.md").read_text())) == served
