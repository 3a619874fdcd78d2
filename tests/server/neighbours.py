"""Pairs of requests whose replies SGLang lets depend on each other, and how to compare them with being alone.

The injector queues a pair longest first. Both come from one key, so that no order among tenants applies.
"""

import itertools
import math
from dataclasses import dataclass

from traffic import prompt, together

from kvguard.testing import Fault, Faults
from kvguard.testing.server import greedy

_salts = (f"neighbours-{number}" for number in itertools.count())
_PROMPT_LOGPROBS = {"return_logprob": True, "logprob_start_len": 0}
_STATES = {"return_hidden_states": True}
_FAVOURITES = {"501": 40, "502": 38.7, "503": 37.1}
_PENALTIES = {"frequency_penalty": 1.9, "presence_penalty": 0.7, "repetition_penalty": 1.1}
_WATCH = {"return_logprob": True, "token_ids_logprob": [501, 502, 503]}
_OUTPUTS = (
    *("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs", "hidden_states"),
    *("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs", "finish_reason"),
)


def body(length, new_tokens=4, sampling=None, **fields):
    plain = greedy(prompt(length, length), new_tokens)
    return plain | {"sampling_params": plain["sampling_params"] | (sampling or {})} | fields


def drawing(length):
    """A request that takes its batch off the greedy path, yet always gets the same tokens."""
    return body(length, sampling={"temperature": 1, "logit_bias": {"500": 100}})


@dataclass(frozen=True)
class Pair:
    first: dict
    second: dict
    retracted_at: int | None = None
    """The step of `first` whose result finds it retracted."""


def pairs(chunk):
    """`chunk` is the server's chunked prefill size, of two pages or more."""
    penalized = {"sampling": _PENALTIES | {"logit_bias": _FAVOURITES}, **_WATCH}
    return {
        "prompt logprobs behind a retracted row": Pair(
            body(14, **_PROMPT_LOGPROBS), body(10, **_PROMPT_LOGPROBS), retracted_at=0
        ),
        "hidden states in chunks that a neighbour shifts": Pair(
            body(2 * chunk + chunk // 2), body(chunk + chunk // 4, 1, **_STATES)
        ),
        "hidden states of a decode step in a mixed batch": Pair(
            body(2 * chunk, 6, **_STATES), body(2 * chunk - 3)
        ),
        "hidden states across a retraction": Pair(body(14, 6, **_STATES), body(10, 6), retracted_at=2),
        "no new tokens beside some": Pair(body(14), body(10, 0, **_WATCH)),
        "a greedy row's temperature": Pair(
            drawing(14), body(10, sampling={"top_k": 1, "temperature": 0.3}, **_WATCH)
        ),
        "a tiny probability": Pair(
            drawing(14), body(10, sampling={"logit_bias": {"500": 100, "501": -100}}, **_WATCH)
        ),
        "penalties behind a neighbour's prefill": Pair(body(chunk, 6, **penalized), body(10)),
        "penalties across a retraction": Pair(body(14, 8, **penalized), body(10, 8), retracted_at=4),
    }


def mixed_options():
    """Requests that ask for different parts of one batch's result."""
    return [
        body(14, **_PROMPT_LOGPROBS, top_logprobs_num=1),
        body(13, **_STATES),
        body(12, return_logprob=True, logprob_start_len=5, token_ids_logprob=[7, 9]),
        body(11, 0, **_PROMPT_LOGPROBS),
        body(10, sampling={"min_new_tokens": 3, "sampling_seed": 5}, **_STATES),
        body(9, **_PROMPT_LOGPROBS, **_STATES),
    ]


def barred(length):
    """A request whose grammar allows only the end of its text, which `min_new_tokens` forbids."""
    return body(length, 8, {"temperature": 1, "top_k": 5, "regex": "a", "min_new_tokens": 6})


def send_together(server, key, *bodies):
    Faults(server).gather(len(bodies))
    salt = {"cache_salt": next(_salts)}
    return together(*(lambda one=one: server.post("/generate", key, one | salt) for one in bodies))


def differences(server, key, bodies, responses):
    """Name the fields in which the responses differ from what their requests get alone."""
    found = set()
    for one, response in zip(bodies, responses, strict=True):
        alone = outputs(server.post("/generate", key, one | {"cache_salt": next(_salts)}))
        found |= {name for name, value in outputs(response).items() if not close(value, alone[name])}
    return found


def pair_differences(server, key, pair):
    if pair.retracted_at is not None:
        Faults(server).arm(Fault("none", pair.first["input_ids"], step=pair.retracted_at, retract=True))
    responses = send_together(server, key, pair.first, pair.second)
    assert responses[0].json()["meta_info"]["num_retractions"] == (pair.retracted_at is not None)
    return differences(server, key, [pair.first, pair.second], responses)


def outputs(response):
    reply = response.raise_for_status().json()
    return {"output_ids": reply["output_ids"]} | {name: reply["meta_info"].get(name) for name in _OUTPUTS}


def close(one, other):
    """A batch changes the last bits, and a pool of few bits enlarges that. A wrong value is off by ones."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, abs_tol=0.1)
    return one == other
