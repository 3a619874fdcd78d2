"""Odd requests beside a neighbour's, and the scheduler's own lock behind the checks of the HTTP process."""

import contextlib
import os

import pytest

from kvguard.testing import tiny_model
from kvguard.testing.fuzz import check_requests, target
from kvguard.testing.fuzz.replies import differences
from kvguard.testing.server import greedy

# A plugin that changes one function for as long as a file of its name exists.
SABOTAGE = """
import pathlib

def _switch(holder, name, instead):
    real, switch = getattr(holder, name), pathlib.Path(__file__).with_name(name)
    setattr(holder, name, lambda *a, **k: instead(real, *a, **k) if switch.exists() else real(*a, **k))

def _fail_on_777(real, scheduler, req, *args, **kwargs):
    real(scheduler, req, *args, **kwargs)
    if 777 in req.origin_input_ids:
        raise IndexError("the prompt says " + "hunter2")

def register():
    from sglang.srt.managers.scheduler import Scheduler
    from kvguard.sglang.http import generate
    from kvguard.sglang.scheduler import intake, queue

    _switch(generate, "_require_prompt", lambda *_: None)
    _switch(intake, "disarm", lambda *_: None)
    _switch(Scheduler, "init_req_max_new_tokens", _fail_on_777)
    _switch(queue, "fit_or_refuse", _fail_on_777)
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sabotage")
    (folder / "sabotage.py").write_text(SABOTAGE)
    record = folder / "sabotage-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: sabotage\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[sglang.srt.plugins]\nsabotage = sabotage:register\n")
    return folder


@pytest.fixture(scope="module")
def fuzzed(plugin):
    path = os.pathsep.join(filter(None, [str(plugin), os.environ.get("PYTHONPATH")]))
    with target(tiny_model(), env={"PYTHONPATH": path}) as started:
        yield started


@contextlib.contextmanager
def sabotaged(plugin, *names):
    for name in names:
        (plugin / name).touch()
    try:
        yield
    finally:
        for name in names:
            (plugin / name).unlink()


def test_no_request_stops_the_server_or_changes_a_reply(fuzzed):
    counts = check_requests(fuzzed, requests=800, seed=1)
    assert counts["served"] > 300 and counts["compared"] > 150


def test_the_scheduler_lets_no_empty_row_into_a_batch(fuzzed, plugin):
    with sabotaged(plugin, "_require_prompt"):
        response = fuzzed.server.post("/generate", fuzzed.sender, greedy("", 2) | {"text": ["x", ""]})
    assert (response.status_code, response.json()["error"]["message"]) == (400, "The prompt is empty.")
    assert fuzzed.server.generate(fuzzed.neighbour, "hello")["output_ids"]


@pytest.mark.parametrize("place", ["init_req_max_new_tokens", "fit_or_refuse"], ids=["unqueued", "queued"])
def test_an_exception_while_a_request_is_taken_in_ends_it_alone(fuzzed, plugin, place):
    server = fuzzed.server
    before = server.generate(fuzzed.neighbour, [5, 6, 7])["output_ids"]
    with sabotaged(plugin, place):
        response = server.post("/generate", fuzzed.sender, greedy([5, 777], 4))
        assert server.generate(fuzzed.neighbour, [5, 6, 7])["output_ids"] == before
    assert (response.status_code, "IndexError" in response.text) == (400, True)
    assert "hunter2" not in response.text + server.log()


def test_replies_differ_by_a_token_or_a_logprob_but_not_by_rounding_or_the_moment():
    def reply(token=5, logprob=-1.0, **meta):
        return {"output_ids": [token], "meta_info": {"output_token_logprobs": [[logprob, token]], **meta}}

    assert not list(differences(reply(id="a", cached_tokens=3), reply(logprob=-1.00001, id="b")))
    for other in (reply(token=6), reply(logprob=-1.1), reply(prompt_tokens=2)):
        assert list(differences(reply(), other))


def test_the_empty_prompt_is_found_again_without_its_checks(fuzzed, plugin):
    """Last, since the server may not survive it."""
    with sabotaged(plugin, "_require_prompt", "disarm"), pytest.raises(AssertionError) as found:
        check_requests(fuzzed, requests=800, seed=1)
    assert "differs" in str(found.value) or "stopped answering" in str(found.value)
