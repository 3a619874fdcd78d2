"""The Helm chart, as the real `helm` renders it. No test has a cluster."""

import base64
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from kvguard import cli
from kvguard.policy import Caller, Policy, edits
from kvguard.policy.files import create
from kvguard.testing.fleet import BLIND_FLAGS, find_nginx
from kvguard.testing.ports import free_port

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/kvguard"


@pytest.fixture(scope="module")
def helm(tmp_path_factory):
    if not shutil.which("helm"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs helm")
    created = create(tmp_path_factory.mktemp("policy"), ["acme", "café"])
    edits.add_key(created.path, Caller("router"))
    bare = created.path.with_name("bare.toml")
    bare.write_text(re.sub("(?m)^secret_file.*\n", "", created.path.read_text()))

    def run(*command, more=()):
        values = ["--set=image=kvguard:test", "--set=replicas.args={--model-path,/model,--tp-size,2}"]
        values += [f"--set-file=policy={bare}", "--set=secret.routerKey=k", "--set=replicas.count=3"]
        values += [f"--set-file=secret.master={created.path.with_name('kvguard.secret')}"]
        return subprocess.run(["helm", *command, CHART, *values, *more], capture_output=True, text=True)

    run.created, run.bare = created, bare
    return run


@pytest.fixture(scope="module")
def made(helm):
    done = helm("template", "llm")
    assert done.returncode == 0, done.stderr
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(done.stdout)}


def pods(made):
    return [
        one["spec"]["template"] for (kind, _), one in made.items() if kind in ("Deployment", "StatefulSet")
    ]


def containers(made):
    return {one["name"]: one for pod in pods(made) for one in pod["spec"]["containers"]}


def test_helm_finds_no_fault(helm):
    done = helm("lint", "--strict")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--set=image=", "set image"),
        ("--set=secret.routerKey=", "secret.routerKey"),
        ("--set=replicas.count=0", "count"),
        ("--set=router.module=other", "module"),
        ("--set-file=policy={path}", "remove secret_file"),
    ],
)
def test_a_bad_value_is_refused_by_name(helm, change, cause):
    done = helm("template", "llm", more=[change.format(path=helm.created.path)])
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


def test_the_pods_get_the_policy_byte_for_byte_and_its_secret(helm, made, monkeypatch):
    content = base64.b64decode(made["ConfigMap", "llm-policy"]["binaryData"]["kvguard.toml"])
    assert content == helm.bare.read_bytes()
    whole = Policy.load(helm.created.path)
    monkeypatch.setenv("KVGUARD_SECRET", base64.b64decode(made["Secret", "llm"]["data"]["secret"]).decode())
    assert Policy.load(helm.bare).keyring.same_secret(whole.keyring)
    holders = {name for name, one in containers(made).items() if "KVGUARD_SECRET" in str(one.get("env"))}
    assert holders == {"sglang", "edge"}


def test_the_files_that_a_policy_names_lie_beside_it_and_its_logs_cannot(helm, tmp_path):
    (keys := tmp_path / "keys").write_text('{"keys": []}')
    done = helm("template", "llm", more=[rf"--set-file=files.jwks\.json={keys}"])
    (folder,) = (one["binaryData"] for one in yaml.safe_load_all(done.stdout) if "binaryData" in one)
    assert base64.b64decode(folder["jwks.json"]) == keys.read_bytes()
    for path, refused in (("usage.jsonl", True), ("/logs/usage.jsonl", False)):
        (policy := tmp_path / "policy").write_text(f'usage_log = "{path}"\n{helm.bare.read_text()}')
        done = helm("template", "llm", more=[f"--set-file=policy={policy}"])
        assert (done.returncode, "absolute paths" in done.stderr) == (refused, refused)


def test_the_commands_are_those_that_the_tests_and_the_docs_run(made):
    named, commands = containers(made), typer.main.get_command(cli.app).commands
    assert tuple(named["router"]["args"]) == BLIND_FLAGS
    assert " ".join(BLIND_FLAGS) in " ".join(
        (ROOT / "docs/fleets.md").read_text().replace("\\\n", "").split()
    )
    assert named["sglang"]["args"] == ["--model-path", "/model", "--tp-size", "2"]
    for name in ("edge", "register"):
        commands[name].make_context(name, named[name]["command"][2:] + named[name].get("args", []))
    for name in ("sglang", "router", "nginx", "edge"):
        assert {"readinessProbe", "livenessProbe"} <= named[name].keys()


def test_every_pod_has_a_network_policy_and_only_nginx_is_open(made):
    policies = [one["spec"] for (kind, _), one in made.items() if kind == "NetworkPolicy"]
    covered = [policy["podSelector"]["matchLabels"] for policy in policies]
    assert all(pod["metadata"]["labels"] in covered for pod in pods(made))
    rules = [rule for policy in policies for rule in policy["ingress"]]
    assert [rule["ports"] for rule in rules if not rule["from"]] == [[{"port": 8080}]]
    assert all(peer["podSelector"]["matchLabels"] in covered for rule in rules for peer in rule["from"])


def test_nginx_accepts_its_configuration_and_each_name_in_it_is_a_service(made, tmp_path):
    if (nginx := find_nginx()) is None:
        pytest.skip("needs nginx")
    files = made["ConfigMap", "llm-nginx"]["data"]
    hosts = re.findall(r"server (llm[\w-]+):", files["kvguard-upstreams.conf"])
    assert len(hosts) == 4 and all(("Service", host) in made for host in hosts)
    for name, text in files.items():
        text = re.sub(r"server llm[\w-]+:", "server 127.0.0.1:", text).replace("/tmp/", f"{tmp_path}/")
        text = text.replace("listen 8080", f"listen 127.0.0.1:{free_port()}").replace("/dev/stdout", "off")
        (tmp_path / name).write_text(text)
    subprocess.run([nginx, "-t", "-c", tmp_path / "nginx.conf", "-e", "stderr"], check=True)
