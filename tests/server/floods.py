"""A batch of requests that runs in the background, and how far it has come."""

import contextlib
import json
import secrets
import threading

from traffic import eventually, prompt

from kvguard.testing.server import bearer, greedy


class Flood:
    def __init__(self, prompts):
        self.prompts = prompts
        self.latest = {}
        """The last event of each request, by its place in the batch."""
        self.ended = []
        self.errors = []
        self.begun_at_first_end = None

    def read(self, response):
        if response.status_code != 200:
            self.errors.append(response.status_code)
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                if "error" in event:
                    self.errors.append(event["error"])
                    continue
                self.latest[event["index"]] = event
                if event["meta_info"]["finish_reason"]:
                    self.begun_at_first_end = self.begun_at_first_end or len(self.latest)
                    self.ended.append(event["index"])

    def wait(self):
        eventually(lambda: self.errors or len(self.ended) == len(self.prompts), 300)
        assert not self.errors
        return [self.latest[index] for index in range(len(self.prompts))]

    def retractions(self):
        return sum(event["meta_info"]["num_retractions"] for event in list(self.latest.values()))


def prompts(seed, count, length=16):
    return [prompt(seed * 1000 + number, length) for number in range(count)]


@contextlib.contextmanager
def flood(server, key, batch, new_tokens, begun=1, **params):
    """Enter once `begun` of its requests have a token. Leaving ends what is left of it."""
    rids = [secrets.token_hex(16) for _ in batch]
    body = greedy([], new_tokens) | {"input_ids": batch, "rid": rids, "stream": True}
    body["sampling_params"] |= params
    state = Flood(batch)

    def run():
        with server.http.stream("POST", "/generate", json=body, headers=bearer(key)) as response:
            state.read(response)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        eventually(lambda: len(state.latest) >= begun or not thread.is_alive())
        yield state
    finally:
        for index in reversed(range(len(batch))):
            if index not in state.ended:
                server.post("/abort_request", key, {"rid": rids[index]})
        thread.join()
