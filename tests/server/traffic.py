"""What the real-server tests share: seeded prompts, stock's answers, and a policy to serve."""

import concurrent.futures
import contextlib
import json
import random
import time

from kvguard.policy.files import create
from kvguard.testing.server import bearer, greedy

CHECK_BYTES = "\n[guard]\ncheck_bytes = true\n"


def prompt(seed, length):
    return random.Random(seed).choices(range(100, 40000), k=length)


def make_policy(folder, tenants, extra=""):
    """`tenants` maps each name to its settings, as TOML."""
    created = create(folder, tenants)
    text = 'event_log = "events.jsonl"\n' + created.path.read_text()
    for name, settings in tenants.items():
        text = text.replace(f"[tenants.{name}]\n", f"[tenants.{name}]\n{settings}\n")
    created.path.write_text(text + extra)
    return created


def events(policy, kind):
    lines = (policy.path.parent / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def together(*calls):
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@contextlib.contextmanager
def started_together(*servers):
    with contextlib.ExitStack() as stack:
        yield together(*(lambda server=server: stack.enter_context(server) for server in servers))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_until_pinned(server, admin_key, tokens):
    """A scheduler that is computing a prefix can miss the status's deadline, and then has no new figures."""

    def pinned():
        status = server.get("/kvguard/status", admin_key).raise_for_status().json()
        return status["active"] and {each["public_tokens"] for each in status["replicas"]} == {tokens}

    eventually(pinned)


def stream(server, key, body):
    """Return a streamed answer's chunks. One that fails before its first token is a plain error."""
    with server.http.stream(
        "POST", "/generate", json=body | {"stream": True}, headers=bearer(key)
    ) as response:
        if response.status_code != 200:
            error = json.loads(response.read())
            assert error["error"]["code"] == response.status_code
            return [error]
        return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


class Stock:
    """Stock SGLang's greedy answers."""

    # The batch that a request runs in changes the last bits of its logits, and rounding to the pool's
    # format enlarges that. So where stock's best two tokens are this close, either is right.
    NEAR_TIE = 0.05

    def __init__(self, server):
        self._server = server
        self._known = {}

    def learn(self, prompts, new_tokens):
        body = greedy([], new_tokens) | {"input_ids": prompts, "return_logprob": True, "top_logprobs_num": 2}
        for tokens, answer in zip(prompts, self._server.post("/generate", None, body).json(), strict=True):
            self._keep(tokens, answer["meta_info"])

    def _keep(self, tokens, meta):
        """Keep each chosen token and its best rival. In an exact tie, the rival may be listed first."""
        steps = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        self._known[tuple(tokens)] = [
            (chosen, next(other for other in top if other[1] != chosen[1])) for chosen, top in steps
        ]

    def tokens(self, given, count):
        if len(self._known.get(tuple(given), ())) < count:
            self.learn([given], count)
        return [best[1] for best, _ in self._known[tuple(given)][:count]]

    def agrees(self, given, output):
        if not output:
            raise ValueError("an empty output agrees with anything")
        for at, (ours, theirs) in enumerate(zip(output, self.tokens(given, len(output)), strict=True)):
            if ours != theirs:
                best, second = self._known[tuple(given)][at]
                near = second[1] == ours and best[0] - second[0] < self.NEAR_TIE
                rest = output[at + 1 :]
                return near and (not rest or self.agrees([*given, *output[: at + 1]], rest))
        return True
