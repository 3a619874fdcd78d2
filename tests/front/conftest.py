"""One generation server, with as much switched on as it takes, shared by the tests of the HTTP process."""

import contextlib
import json
import os
import random
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import jwt
import pytest
import tomlkit
from cryptography.hazmat.primitives.asymmetric import ec

from kvguard.policy import Policy, generate_key, key_digest
from kvguard.testing import Server, serve, tiny_model
from kvguard.testing.faults import Fault, Faults
from kvguard.testing.server import bearer, greedy

HOOK = """
async def identify(headers):
    badge = headers.get("x-badge")
    if badge == "broken":
        raise RuntimeError("cannot read the badge hunter2")
    return {"a": "acme", "g": "globex", "u": ("peruser", "ann"), "p": "peruser", "odd": 7}.get(badge)
"""


@dataclass
class Site:
    """A policy folder, and the server that runs on it."""

    folder: Path
    keys: dict[str, str]
    document: dict
    server: Server = None

    @classmethod
    def create(cls, folder):
        keys = defaultdict(generate_key)

        def tenant(name, **settings):
            return {"keys": [key_digest(keys[name])], **settings}

        document = {
            "version": 1,
            "secret_file": str(folder / "secret"),
            "event_log": str(folder / "events.jsonl"),
            "admin_keys": [key_digest(keys["admin"])],
            "metrics_keys": [key_digest(keys["metrics"])],
            "gateway": {"keys": [key_digest(keys["gateway"])], "identity_hook": "badges:identify"},
            "groups": {"corp": {}},
            "tenants": {
                "acme": tenant("acme", lora_adapters=["legal"]),
                "globex": tenant("globex"),
                "peruser": tenant("peruser", scope="user"),
                "brief": tenant("brief", scope="request"),
                "small": tenant("small", max_running_requests=2),
                "paused": tenant("paused", suspended=True),
                "prod": tenant("prod", group="corp", lora_adapters=["legal"]),
                "staging": tenant("staging", group="corp"),
                'o"dd\\ñame {x}': tenant("odd"),
            },
        }
        (folder / "secret").write_text(os.urandom(32).hex())
        (folder / "secret").chmod(0o600)
        (folder / "badges.py").write_text(HOOK)
        site = cls(folder, keys, document)
        site.write(tomlkit.dumps(document))
        site.path.symlink_to("data/kvguard.toml")
        return site

    @property
    def path(self):
        return self.folder / "kvguard.toml"

    @contextlib.contextmanager
    def running(self, model, *flags, **env):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))
        with serve(model, *flags, policy=self.path, env=env, faults=True) as self.server:
            yield self

    def write(self, text):
        """As Kubernetes updates a mounted volume: a new folder, then one swap of a symlink."""
        version = self.folder / f"version-{time.monotonic_ns()}"
        version.mkdir()
        (version / "kvguard.toml").write_text(text)
        (self.folder / "next").symlink_to(version.name)
        (self.folder / "next").replace(self.folder / "data")

    def save(self):
        self.write(tomlkit.dumps(self.document))

    def reload(self):
        self.save()
        wanted = Policy.load(self.path).fingerprint
        self.until(lambda: self.status()["policy"] | {"tenants": 0} == _in_force(wanted))

    def add_tenant(self, **settings):
        name = f"t{random.getrandbits(48)}"
        self.document["tenants"][name] = {"keys": [key_digest(self.keys[name])], **settings}
        self.reload()
        return name

    @staticmethod
    def until(condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "it did not happen in time"
            time.sleep(0.1)
        return result

    def post(self, path, who, body=None, **headers):
        return self.server.post(path, who and self.keys[who], body, **headers)

    def get(self, path, who):
        return self.server.get(path, who and self.keys[who])

    def status(self):
        return self.get("/kvguard/status", "metrics").raise_for_status().json()

    def events(self):
        return [json.loads(line) for line in (self.folder / "events.jsonl").read_text().splitlines()]

    def usage(self, tenant, count):
        """A tenant's lines of the usage log, once there are that many."""

        def lines():
            whole = (self.folder / "usage.jsonl").read_text().split("\n")[:-1]
            found = [line for line in map(json.loads, whole) if line["tenant"] == tenant]
            return len(found) >= count and found

        return self.until(lines)

    @staticmethod
    def prompt(words=60):
        return " ".join(random.choices(["red", "dog", "sea", "old", "run", "two", "map", "sky"], k=words))

    def ask(self, who, prompt, headers=None, **fields):
        return self.post("/generate", who, greedy(prompt, 2) | fields, **(headers or {}))

    def hit(self, who, prompt, headers=None, **fields):
        return (
            self.ask(who, prompt, headers, **fields).raise_for_status().json()["meta_info"]["cached_tokens"]
        )

    def first_hit(self, send):
        """The cached tokens of the first prefill that `send` causes, by the scheduler's own log."""
        self.status()  # a round trip to the scheduler, after which it has logged all earlier work
        before = len(self.server.log())
        send()
        return int(self.until(lambda: re.search(r"#cached-token: (\d+)", self.server.log()[before:]))[1])

    @contextlib.contextmanager
    def stream(self, who, headers=None, tokens=8000, **fields):
        """The events of a generation that has begun, and that lasts until something ends it."""
        body = greedy(self.prompt(), tokens) | {"stream": True} | fields
        sent = bearer(self.keys[who]) | (headers or {})
        with self.server.http.stream("POST", "/generate", json=body, headers=sent) as response:
            assert response.status_code == 200, response.read()
            events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            assert "error" not in next(events)
            yield events

    @contextlib.contextmanager
    def fault(self, step):
        """The next request's row names a page beyond the pool."""
        self.until(lambda: not any(usage["running"] for usage in self.status()["tenants"].values()))
        faults = Faults(self.server)
        faults.pool()  # waits until the scheduler is idle
        faults.arm(Fault("index", victim=[], step=step, position=-2, value=10**6))
        yield
        assert faults.fired()

    @staticmethod
    def goes_on(events, steps=40):
        """Whether a stream outlives whatever has been done so far: it yields tokens made after now."""
        began = time.monotonic()
        for seen, event in enumerate(events):
            if "error" in event or event["meta_info"]["finish_reason"]:
                return False
            if seen >= steps and time.monotonic() - began > 0.5:
                return True
        return False


def _in_force(fingerprint):
    return {"fingerprint": fingerprint, "tenants": 0, "error": None}


def _adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    shapes = {"q_proj": (128, 256), "k_proj": (128, 128), "v_proj": (128, 128)}
    weights = {}
    for layer in range(2):
        for name, (inputs, outputs) in shapes.items():
            stem = f"base_model.model.model.layers.{layer}.self_attn.{name}"
            weights[f"{stem}.lora_A.weight"] = torch.randn(8, inputs, generator=generator) * 0.3
            weights[f"{stem}.lora_B.weight"] = torch.randn(outputs, 8, generator=generator) * 0.3
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": list(shapes)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


class Provider:
    """An identity provider: its signing keys by id, and the policy's table that trusts it."""

    def __init__(self):
        self.keys = defaultdict(lambda: ec.generate_private_key(ec.SECP256R1()))
        self.table = {"issuer": "https://id.example.com", "audience": "inference", "jwks_file": "jwks.json"}
        self.table |= {"tenant_claim": "org", "user_claim": "sub", "plan_claim": "plan"}

    def jwks(self, *ids):
        public = (jwt.algorithms.ECAlgorithm.to_jwk(self.keys[id].public_key(), as_dict=True) for id in ids)
        return json.dumps({"keys": [key | {"kid": id} for id, key in zip(ids, public, strict=True)]})

    def claims(self, org, **more):
        usual = {"iss": self.table["issuer"], "aud": "inference", "exp": int(time.time()) + 3600, "org": org}
        return {name: value for name, value in (usual | more).items() if value is not None}

    def token(self, org, kid="one", **more):
        # Signed as bytes, since PyJWT would not write the odd claims that some tests need.
        payload = json.dumps(self.claims(org, **more)).encode()
        return jwt.PyJWS().encode(payload, self.keys[kid], "ES256", {"kid": kid})


@pytest.fixture(scope="session")
def provider():
    return Provider()


@pytest.fixture(scope="session")
def new_site(tmp_path_factory):
    return lambda: Site.create(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="session")
def site(new_site):
    site = new_site()
    adapters = [
        f"{name}={_adapter(site.folder / name, seed)}" for seed, name in enumerate(["legal", "merger"])
    ]
    with site.running(
        tiny_model(),
        *("--served-model-name", "tiny", "--max-total-tokens", "32768"),
        *("--enable-metrics", "--enable-response-store", "--enable-priority-scheduling"),
        *("--log-requests", "--log-requests-level", "3"),
        *("--enable-lora", "--lora-backend", "torch_native", "--lora-paths", *adapters),
        SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES="1",
    ):
        yield site
