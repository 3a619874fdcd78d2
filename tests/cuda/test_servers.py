"""Real servers on the simulated device: right tokens, no race, no stall, and what a step costs."""

import ast
import collections
import itertools
import re
from pathlib import Path

import pytest
from simulated_cuda import judge
from simulated_cuda.trace import Lend, Wait
from simulated_servers import CHUNK, PAGE, prompt, serve_simulated
from traffic import Stock, stream, together

import kvguard
import kvguard_kernels
from kvguard.testing import Fault
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

BACKENDS = ["triton", "kvguard"]
# Every hit on these ends where a chunk does. Attention reads its own chunk before it is rounded to FP8, so
# other cuts would give other tokens.
VICTIM, OTHER = prompt(1, 2 * CHUNK + 3), prompt(2, 3 * CHUNK)
NEW_TOKENS = 4
salts = map(str, itertools.count())


def on_recordings(names):
    return pytest.mark.parametrize("recording", names, indirect=True)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with serve_simulated(tmp_path_factory.mktemp("stock"), "--skip-server-warmup") as server:
        stock = Stock(server)
        for tokens in (VICTIM, OTHER):
            stock.learn([tokens], NEW_TOKENS + 1)
        yield stock


@pytest.mark.parametrize("backend", BACKENDS)
def test_tokens_are_stocks_with_graphs_replayed_and_steps_overlapped(sites, stock, backend):
    def traffic(site):
        for hit in (0, 2 * CHUNK):
            answer = site.server.generate(site.acme, VICTIM, NEW_TOKENS)
            assert answer["meta_info"]["cached_tokens"] == hit
            assert stock.agrees(VICTIM, answer["output_ids"])

    steps = sites(backend).record(traffic).steps
    assert {step.mode for step in steps if step.replayed and step.overlapped} == {"EXTEND", "DECODE"}


DRILLS = {
    "another tenant's page": {"kind": "foreign_page", "other": OTHER, "count": PAGE, "step": "chunk"},
    "own page freed": {"kind": "freed_in_use", "position": -1, "after_launch": True, "step": 1},
    "tree page freed": {"kind": "freed_in_use", "position": 3, "after_launch": True, "step": 0},
    "freed twice": {"kind": "freed_twice", "position": 3, "step": NEW_TOKENS - 1},
    "positions swapped": {"kind": "swap", "position": 3, "step": 1},
    "negative index": {"kind": "index", "position": 3, "value": -7, "step": 0},
    "index beyond the pool": {"kind": "index", "position": 3, "value": 10**8, "step": 2},
    "writes another's slot": {"kind": "foreign_write", "other": OTHER, "step": 1},
    "handed a page in use": {"kind": "handed_in_use", "other": OTHER, "step": 0},
    "retracted": {"kind": "foreign_page", "other": OTHER, "retract": True, "step": 1},
    "flipped bit": {"kind": "flipped_bit", "position": 3, "step": 0},
    "after the gate": {"kind": "kv_indices", "other": OTHER, "position": 3, "step": 0},
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [case for case in itertools.product(BACKENDS, DRILLS) if case != ("triton", "after the gate")],
)
def test_a_fault_ends_its_request_and_nothing_else(sites, stock, backend, name):
    site, fault, salt = sites(backend), Fault(victim=VICTIM, **DRILLS[name]), next(salts)
    if fault.kind == "flipped_bit":
        site.server.generate(site.globex, VICTIM[: 2 * CHUNK], 1, cache_salt=salt)
    site.faults.arm(fault)
    site.faults.gather(2)
    bystander, (*answers, end) = together(
        lambda: site.server.generate(site.acme, OTHER, NEW_TOKENS + 1, cache_salt=salt),
        lambda: stream(site.server, site.globex, greedy(VICTIM, NEW_TOKENS) | {"cache_salt": salt}),
    )

    assert site.faults.fired()["retractions"] == fault.retract
    incident = re.fullmatch(r"kv_ownership_violation: incident (\w+)", end["error"]["message"])[1]
    assert site.incidents()[-1].items() >= {"id": incident, "tenant": "globex"}.items()
    right = 0 if fault.step == "chunk" else fault.step + fault.after_launch
    for answer in answers:
        assert len(answer["output_ids"]) <= right
        assert stock.agrees(VICTIM, answer["output_ids"])
    assert stock.agrees(OTHER, bystander["output_ids"])
    assert not judge.races(site.entries())
    assert stock.agrees(VICTIM, site.server.generate(site.globex, VICTIM, 2, cache_salt=salt)["output_ids"])


RECORDINGS = ["triton churn", "kvguard churn", "hicache", "prefill role", "decode role", "window"]
# SGLang waits for each speculative step itself, so that recording can show no stall.
ALL_RECORDINGS = [*RECORDINGS, "eagle"]


@on_recordings(ALL_RECORDINGS)
def test_there_is_no_race(recording):
    assert not judge.races(recording.entries)


def waits_in_source():
    """Return each place where kvguard orders work on the device, as (module, line) by a readable name."""
    found = {}
    for package in (kvguard, kvguard_kernels):
        root = Path(package.__file__).parent
        for path in sorted(root.rglob("*.py")):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
            for node in ast.walk(ast.parse(path.read_text())) if ".testing" not in module else ():
                if isinstance(node, ast.Attribute) and node.attr in _ORDERING:
                    found[f"{module}:{node.end_lineno}-{node.attr}"] = module, node.end_lineno
    return found


_ORDERING = {"wait_stream", "wait_event", "synchronize", "record_stream"}
WAITS = waits_in_source()


def place_of(entry):
    return (entry.site.module, entry.site.line) if type(entry) in (Wait, Lend) else None


UNRECORDED = (
    "kvguard.sglang.cpu.",  # where they are replaced, since a CPU has no streams
    # These wait for an event of SGLang's own.
    "kvguard.sglang.versions:",
    "kvguard.sglang.features.disaggregation.nixl:",
    "kvguard.sglang.features.states.pool:",  # only in a pipeline, which this device has not run
)


@pytest.mark.parametrize("name", [name for name in WAITS if not name.startswith(UNRECORDED)])
def test_without_any_one_of_kvguards_waits_there_is_a_race(recordings, name):
    """If this fails, the wait is needless, or no recording has the traffic that needs it."""

    def shows(entries):
        without = [entry for entry in entries if place_of(entry) != WAITS[name]]
        return len(without) < len(entries) and judge.races(without) - judge.races(entries)

    assert any(shows(recordings(recording).entries) for recording in ALL_RECORDINGS)


@on_recordings(ALL_RECORDINGS)
def test_the_scan_finds_every_wait_that_runs(recording):
    waits = [e for e in recording.entries if type(e) is Wait and e.name in ("wait", "synchronize")]
    ours = {place_of(wait) for wait in waits if wait.site.is_kvguard}
    assert ours and ours <= set(WAITS.values())


@on_recordings(RECORDINGS)
def test_kvguard_never_waits_for_the_newest_forward(recording):
    assert not judge.stalls(recording.steps)


@on_recordings(RECORDINGS)
def test_most_steps_would_show_a_stall(recording):
    """The control for the test above: where SGLang waits for a forward itself, kvguard's wait is excused."""
    assert sum(step.overlapped for step in recording.steps) > len(recording.steps) / 2


@on_recordings(["triton decode", "kvguard decode", "window"])
def test_a_decode_step_costs_one_launch_a_pool_and_one_copy(recording, request):
    pools = 2 if request.node.callspec.id == "window" else 1
    steady = recording.steps[-4:]
    assert {step.mode for step in steady} == {"DECODE"}
    for step in steady:
        kinds = collections.Counter(work.kind for work in step.work)
        assert 1 <= kinds["kernel"] + kinds["operator"] <= pools, [work.name for work in step.work]
        assert kinds["download"] + kinds["upload"] == 1


@on_recordings(ALL_RECORDINGS)
def test_no_kernel_is_compiled_once_the_server_is_ready(recording):
    assert judge.variants(recording.entries[: recording.ready_at])
    assert not judge.variants(recording.entries[recording.ready_at :])
