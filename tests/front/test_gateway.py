import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from kvguard.testing.ports import free_port
from kvguard.testing.server import bearer, greedy

EXAMPLE = Path(__file__).parents[2] / "deploy" / "nginx.conf"


def via_gateway(tenant):
    return {"X_Tenant_Id": tenant}


def test_a_gateway_names_the_tenant_and_a_tenant_cannot(site):
    prompt = site.prompt()
    site.hit("acme", prompt)
    assert site.hit("gateway", prompt, via_gateway("acme")) > 50
    assert site.hit("gateway", prompt, via_gateway("globex")) < 5
    assert site.ask("globex", prompt, via_gateway("acme")).status_code == 400
    assert site.ask(None, prompt, via_gateway("acme")).status_code == 401
    assert site.ask("gateway", prompt).status_code == 400
    assert site.post("/flush_cache", "gateway", **via_gateway("acme")).status_code == 403


def test_a_refusal_does_not_say_which_tenants_exist(site):
    names = ("paused", "nobody", "ACME", "corp", "kvguard/system", "n" * 500)
    refusals = [site.ask("gateway", "hello", via_gateway(name)) for name in names]
    assert {(response.status_code, response.text) for response in refusals} == {(403, refusals[0].text)}


def test_unlisted_tenants_get_their_own_namespaces_and_one_label(site):
    prompt = site.prompt()
    site.document["gateway"]["unlisted_tenants"] = "defaults"
    site.reload()
    try:
        hits = [site.hit("gateway", prompt, via_gateway(name)) for name in ("walk-in", "walk-in", "other")]
        assert [hit > 50 for hit in hits] == [False, True, False]
        metrics = site.get("/metrics", "metrics").text
        assert 'kvguard_requests_total{tenant="(unlisted)"} 3.0' in metrics
        assert "walk-in" not in metrics
        site.post("/kvguard/purge", "admin", {"tenant": "walk-in"}).raise_for_status()
        assert site.hit("gateway", prompt, via_gateway("walk-in")) == 0
    finally:
        del site.document["gateway"]["unlisted_tenants"]
        site.reload()


def test_the_identity_hook_names_the_tenant_and_its_failure_refuses(site):
    prompt = site.prompt()
    site.hit("acme", prompt)
    site.hit("peruser", prompt, {"X_User_Id": "ann"})
    assert [site.hit(None, prompt, {"X_Badge": badge}) > 50 for badge in "aug"] == [True, True, False]
    for badge in ("broken", "odd", "stranger"):
        assert site.ask(None, prompt, {"X_Badge": badge}).status_code == 401
    assert site.post("/flush_cache", None, X_Badge="a").status_code == 403
    assert "the identity hook raised RuntimeError" in site.server.log()
    assert "hunter2" not in site.server.log()


@pytest.fixture
def nginx(site, tmp_path):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None and os.environ.get("CI") != "true":
        pytest.skip("needs nginx")
    address = f"127.0.0.1:{free_port()}"
    example = EXAMPLE.read_text().replace("http://127.0.0.1:30000", site.server.url)
    (tmp_path / "site.conf").write_text(example.replace("127.0.0.1:8080", address))
    (tmp_path / "kvguard-customers.conf").write_text('"Bearer first" acme;\n"Bearer second" globex;\n')
    key = site.keys["gateway"]
    (tmp_path / "kvguard-gateway-key.conf").write_text(f'proxy_set_header Authorization "Bearer {key}";\n')
    scratch = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; pid pid; events {}"
    (tmp_path / "nginx.conf").write_text(f"{main} http {{ access_log off; {scratch} include site.conf; }}")
    with (
        subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process,
        httpx.Client(
            base_url=f"http://{address}", transport=httpx.HTTPTransport(retries=6), timeout=60
        ) as http,
    ):
        try:
            yield http
        finally:
            process.terminate()


def test_behind_nginx_a_customer_cannot_name_another_tenant(site, nginx):
    def hit(token, **headers):
        response = nginx.post("/generate", json=greedy(prompt, 2), headers=bearer(token) | headers)
        return response.raise_for_status().json()["meta_info"]["cached_tokens"]

    prompt = site.prompt()
    hit("first")
    assert hit("first") > 50
    assert site.hit("acme", prompt) > 50
    assert hit("second", **{"X-Tenant-Id": "acme", "x-api-key": site.keys["acme"]}) < 5
    assert nginx.post("/generate", json={}, headers={"X-Tenant-Id": "acme"}).status_code == 401
    assert nginx.get("/server_info", headers=bearer("first")).status_code == 403
    body = greedy(prompt, 8000) | {"stream": True}
    with nginx.stream("POST", "/generate", json=body, headers=bearer("first")) as response:
        assert '"finish_reason":null' in next(response.iter_lines())
