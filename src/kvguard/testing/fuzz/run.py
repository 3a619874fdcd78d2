"""Sends each round of scripts together, then one at a time, and compares the replies."""

import contextlib
import json
import random
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import hypothesis
from hypothesis import strategies as st

from kvguard.policy.files import create
from kvguard.testing.fuzz.edges import OWN
from kvguard.testing.fuzz.replies import Reply, differences, read
from kvguard.testing.fuzz.scripts import MODEL, Call, Script, Scripts
from kvguard.testing.server import Server, bearer, greedy, serve

_FLAGS = ("--served-model-name", MODEL, "--enable-response-store", "--enable-return-hidden-states")
_ENVIRONMENT = {"SGLANG_MAX_NEW_TOKENS_LIMIT": "8"}  # or a drawn `max_tokens: null` runs for minutes
_SENDERS, _NEIGHBOURS = 8, 3
_ROUNDS_PER_SEED = 10
_ANSWER_SECONDS = 120
_MOST_SHOWN = 10


@dataclass(frozen=True)
class Target:
    """A guarded server, with the keys of two tenants and of its operator."""

    server: Server
    sender: str = field(repr=False)
    neighbour: str = field(repr=False)
    admin: str = field(repr=False)
    vocabulary: int


@contextlib.contextmanager
def target(model: Path, *flags: str, env: Mapping[str, str] | None = None, **more: Any) -> Iterator[Target]:
    """Takes the arguments of `serve`. The policy is a new one, which allows only inline media."""
    config = json.loads((Path(model) / "config.json").read_bytes())
    vocabulary = config.get("text_config", config)["vocab_size"]
    with tempfile.TemporaryDirectory(prefix="kvguard-") as folder:
        made = create(folder, ["sender", "neighbour"])
        environment = _ENVIRONMENT | dict(env or {})
        with serve(model, *_FLAGS, *flags, policy=made.path, env=environment, **more) as server:
            sender, neighbour = made.tenant_keys.values()
            yield Target(server, sender, neighbour, made.admin_key, vocabulary)


def check_requests(target: Target, requests: int = 2000, seed: int | None = None) -> Counter[str]:
    """Send at least so many requests, and raise AssertionError with all that went wrong.

    The server must live, no status may be a server error, and each reply must equal that request's reply
    when it is alone. Returns how many were `sent`, how many of those `served`, and how many replies were
    `compared` in full; a request that samples at random is compared by its status.
    """
    run = _Run(target)
    document = target.server.get("/openapi.json", target.admin).raise_for_status().json()
    model = target.server.get("/model_info", target.admin).raise_for_status().json()
    scripts = Scripts(document, target.vocabulary, model["is_generation"], model["has_image_understanding"])
    senders = st.lists(scripts.of_sender(), min_size=_SENDERS, max_size=_SENDERS)
    neighbours = st.lists(scripts.of_neighbour(), min_size=_NEIGHBOURS, max_size=_NEIGHBOURS)
    seed = secrets.randbits(32) if seed is None else seed
    seeds = random.Random(seed)

    # Findings are kept and not shrunk: which requests share a batch is a matter of timing.
    @hypothesis.settings(
        max_examples=_ROUNDS_PER_SEED,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(senders, neighbours)
    def rounds(own: list[Script], others: list[Script]) -> None:
        if run.alive and run.counts["sent"] < requests:
            run.play(own, others)

    with run.threads:
        while run.alive and run.counts["sent"] < requests:
            hypothesis.seed(seeds.getrandbits(64))(rounds)()
    if run.findings:
        shown = "\n\n".join(list(run.findings.values())[:_MOST_SHOWN])
        raise AssertionError(f"{len(run.findings)} findings, seed {seed}, {dict(run.counts)}:\n\n{shown}")
    return run.counts


class _Run:
    def __init__(self, target: Target) -> None:
        self.alive = True
        self.counts: Counter[str] = Counter()
        self.findings: dict[str, str] = {}
        """The first finding of each kind."""
        self.threads = ThreadPoolExecutor(_SENDERS + _NEIGHBOURS + 1)
        self._target = target
        self._known: dict[str, list[Reply]] = {}
        """The replies that the neighbour's requests get alone.

        It has few distinct requests, so they are kept.
        """
        self._filler = random.Random(0)

    def play(self, own: list[Script], others: list[Script]) -> None:
        target = self._target
        cast = [(target.sender, script) for script in own]
        for place, script in enumerate(others):
            cast.insert(3 * place, (target.neighbour, script))
        try:
            # While the scheduler works on this long prompt the others queue, and so share the next batch.
            filler = greedy(self._filler.choices(range(3, 999), k=600), 1)
            path = others[0][0].path
            blocker = self.threads.submit(self._send, target.neighbour, [Call(path, filler)])
            together = list(self.threads.map(lambda part: self._send(*part), cast))
            blocker.result()
            # A wrong entry in the cache would otherwise give the same wrong reply again.
            target.server.post("/flush_cache?timeout=30", target.admin).raise_for_status()
            for (key, script), replies in zip(cast, together, strict=True):
                self._judge(script, replies, self._alone(key, script), own)
        except httpx.HTTPError as error:
            self.alive = self._answers()
            what = "A request got no answer" if self.alive else "The server stopped answering"
            finding = f"{what} ({error!r}) in {own}\n{target.server.log()[-6000:]}"
            self.findings = {what: finding} | self.findings

    def _answers(self) -> bool:
        try:
            return self._target.server.post("/flush_cache?timeout=30", self._target.admin).is_success
        except httpx.HTTPError:
            return False

    def _alone(self, key: str, script: Script) -> list[Reply]:
        if key == self._target.sender:
            return self._count(self._send(key, script))
        if repr(script) not in self._known:
            [reply] = self._known[repr(script)] = self._count(self._send(key, script))
            if reply.status != 200:  # a server that refused everything would otherwise pass
                self.findings.setdefault("refused", f"The neighbour was refused: {reply}\n  in {script}")
        return self._known[repr(script)]

    def _count(self, replies: list[Reply]) -> list[Reply]:
        self.counts["sent"] += len(replies)
        self.counts["served"] += sum(reply.status == 200 for reply in replies)
        return replies

    def _send(self, key: str, script: Script) -> list[Reply]:
        own, replies = secrets.token_hex(6), []
        for call in script:
            response = self._target.server.http.request(
                call.method,
                call.path.replace(OWN, own),
                content=None if call.body is None else json.dumps(call.body).replace(OWN, own),
                headers=bearer(key) | {"content-type": "application/json"},
                timeout=_ANSWER_SECONDS,
            )
            reply = read(response)
            replies.append(Reply(reply.status, json.loads(json.dumps(reply.content).replace(own, OWN))))
        return replies

    def _judge(self, script: Script, together: list[Reply], alone: list[Reply], beside: list[Script]) -> None:
        repeatable = True
        for call, one, other in zip(script, self._count(together), alone, strict=True):
            if failed := next((reply for reply in (one, other) if reply.status >= 500), None):
                kind = f"{call.path} gave {failed.status}: {failed.content!s:.200}"
                self.findings.setdefault(kind, f"{kind}\n  in {script}")
                return
            if one.status != other.status and repeatable:
                found = f"status {one.status} ({one.content!s:.200}), and {other.status} alone"
            elif one.status == 200 and (repeatable := repeatable and _is_repeatable(call)):
                self.counts["compared"] += 1
                found = next(differences(one.content, other.content), "")
            else:
                continue
            if found:
                kind = f"{call.path} differs: {found}"
                self.findings.setdefault(kind[:50], f"{kind}\n  in {script}\n  beside {beside}")
                return


def _is_repeatable(call: Call) -> bool:
    """Whether a call must get the same reply twice.

    One that generates must be greedy and not in the background.
    """
    body = call.body or {}
    if call.path == "/open_session":
        return isinstance(body.get("session_id"), str)
    if call.path == "/vertex_generate":
        body = body["parameters"] if isinstance(body["parameters"], dict) else {}
    params = body.get("sampling_params", body.get("options", body))
    given = {"sampling_params", "options", "temperature"} & body.keys()
    if call.path == "/vertex_generate" or given:
        return isinstance(params, dict) and params.get("temperature") == 0 and not body.get("background")
    return True
