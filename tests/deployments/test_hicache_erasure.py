"""Purge and expiry in HiCache's storage, on SGLang's real controller and backends, with no model.

Two harnesses on one folder are two servers that share their storage, or one server and its restart.
"""

import contextlib
import functools
import hmac
import os
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_hicache_races import (
    ACME,
    CONTEXT,
    FORMAT1,
    PAGE,
    POLICY_TEXT,
    PROMPT,
    STORED_PAGES,
    file_of,
    put,
    start,
    stored,
)

# isort: split
from sglang.srt.mem_cache.hicache_storage import HiCacheFile

from kvguard import Policy
from kvguard.policy import CacheSettings
from kvguard.sglang.features.hicache import eraser, storage
from kvguard.sglang.features.hicache.file_store import RECORDS_FOLDER
from kvguard.sglang.features.hicache.tiers import Tiers
from kvguard.testing.host_faults import host_census

__all__ = ["start", "stored"]  # fixtures

pytestmark = pytest.mark.long

POLICY = Policy.from_bytes(
    POLICY_TEXT + b'[tenants.globex]\nkeys = ["sha256:%s"]\n' % (b"6f" * 32), FORMAT1 / "kvguard.toml"
)
GLOBEX = POLICY.namespace("globex")
FORMAT2 = Path(__file__).parent / "hicache_format2"
HOUR = 3600.0
BRIEF = {ACME.share: CacheSettings(idle_ttl=HOUR), GLOBEX.share: CacheSettings()}


class OwnBackend(HiCacheFile):
    """kvguard knows of it only SGLang's interface: it cannot list, delete or overwrite."""


OWN = {"backend_name": "own", "module_path": "test_hicache_erasure", "class_name": "OwnBackend"}
BACKENDS = {"file": {}, "dynamic": {"storage": "dynamic", "config": OWN}}
both_backends = pytest.mark.parametrize("kind", BACKENDS)


@pytest.fixture
def server(start):
    return lambda kind="file", **settings: start(**{"policy": POLICY, **BACKENDS[kind], **settings})


@pytest.fixture
def clock(monkeypatch):
    """The time by which pages are named. It begins as one period of `HOUR` does."""
    clock = SimpleNamespace(now=1_800_000_000.0)
    monkeypatch.setattr(storage, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def progress(harness, share=ACME.share):
    return harness.runtime.feature(Tiers).purge_progress([share])


def receipt(harness, share=ACME.share):
    until(lambda: not progress(harness, share)["storage_busy"])
    return progress(harness, share)["storage"]


def purge(harness):
    harness.cache.purge([ACME.share])
    return receipt(harness)


def keep(harness, *namespaces, prompt=PROMPT):
    """Leave the prompt's pages in storage and nowhere else."""
    for namespace in namespaces:
        harness.serve(namespace, prompt)
    harness.demote()
    harness.flush()


def hits(harness, *namespaces):
    found = [harness.load(namespace) for namespace in namespaces]
    harness.flush()
    return found


def pages(stored):
    return {file.name: file.read_bytes() for file in stored.glob("*.bin")}


def restore(stored, files):
    for name, content in files.items():
        (stored / name).write_bytes(content)


def backend_of(harness):
    return harness.runtime.feature(Tiers).storage._backend


@contextlib.contextmanager
def stalled(harness, method, after=False):
    """Stop SGLang's thread in its next call of the backend's `method`. Yields a wait for it to get there."""
    backend, arrived, released = backend_of(harness), threading.Event(), threading.Event()
    original = getattr(backend, method)

    def stall(*args):
        delattr(backend, method)
        result = original(*args) if after else None
        arrived.set()
        assert released.wait(30)
        return result if after else original(*args)

    def step():
        harness.runtime.settle_result(harness.guard.last_step)
        harness.cache.check_hicache_events()
        return arrived.is_set()

    setattr(backend, method, stall)
    try:
        yield lambda: until(step)
    finally:
        released.set()


@both_backends
def test_no_server_loads_a_purged_page_and_others_keep_their_hits(server, stored, kind):
    first, second = server(kind), server(kind)
    keep(first, ACME, GLOBEX)
    assert hits(second, ACME, GLOBEX) == [16, 16]
    before = pages(stored)
    done = purge(first)
    assert done["deleted"] == (kind == "file")
    assert ("could not be listed or deleted" in done["not_covered"]) == (kind == "dynamic")
    assert len(before.keys() & pages(stored).keys()) == (4 if kind == "file" else 8)
    restore(stored, before)  # so that it is not the deletion that makes them miss
    for harness in (first, second, server(kind)):
        assert hits(harness, ACME, GLOBEX) == [0, 16]


@both_backends
def test_a_tenant_goes_on_storing_after_each_purge(server, kind):
    servers = [server(kind), server(kind)]
    for _ in range(4):
        keep(servers[0], ACME)
        assert hits(servers[1], ACME) == [16]
        purge(servers[1])
        assert hits(servers[0], ACME) == [0]
        servers.reverse()


def test_a_purge_reaches_every_user_model_and_earlier_epoch(server, stored):
    later = Policy.from_bytes(POLICY_TEXT + b"epoch = 1\n", POLICY.path)
    keep(server(model={"model_path": "org/other"}), ACME, POLICY.namespace("acme", cache_salt="a"), GLOBEX)
    harness, acme = server(policy=later), later.namespace("acme")
    keep(harness, acme)
    assert len(pages(stored)) == 16
    harness.cache.purge([acme.share])
    assert receipt(harness, acme.share)["deleted"]
    assert len(pages(stored)) == 4


@both_backends
def test_a_purge_keeps_pages_of_format_1_from_coming_back(server, stored, kind):
    put(stored, STORED_PAGES)
    harness = server(kind)
    harness.cache.purge([GLOBEX.share])
    receipt(harness, GLOBEX.share)
    assert hits(harness, ACME) == [16]
    done = purge(harness)
    assert not done["deleted"]
    assert ("4 pages of format 1" in done["not_covered"]) == (kind == "file")
    assert hits(harness, ACME) == hits(server(kind), ACME) == [0]


def test_a_prompt_may_be_stored_partly_in_each_format(server, stored):
    harness = server()
    keep(harness, ACME)
    new = sorted(stored.iterdir())
    put(stored, STORED_PAGES)
    for file in new[::2]:
        file.unlink()
    assert hits(harness, ACME) == [16]


def test_a_purge_waits_for_a_write_in_flight_and_drops_those_behind_it(server, stored):
    harness = server()
    with stalled(harness, "batch_set") as arrival:
        harness.serve(ACME, PROMPT[::-1])
        harness.serve(ACME, PROMPT)
        harness.serve(GLOBEX, PROMPT)
        arrival()
        until(lambda: harness.cache.check_hicache_events() or len(harness.cache.ongoing_backup) == 3)
        harness.cache.purge([ACME.share])
        until(lambda: any(stored.glob(f"{RECORDS_FOLDER}/*")))
        time.sleep(0.2)
        assert progress(harness) == {"storage_busy": True, "storage": None}
    assert receipt(harness)["deleted"]
    keep(harness)
    assert len(pages(stored)) == 4
    assert hits(harness, ACME, GLOBEX) == [0, 16]


def test_a_write_that_was_queued_before_a_purge_is_dropped_whatever_the_clock_says(
    server, stored, monkeypatch
):
    harness = server()
    monkeypatch.setattr(eraser, "time", SimpleNamespace(time_ns=lambda: 0, monotonic=time.monotonic))
    with stalled(harness, "batch_set") as arrival:
        harness.serve(GLOBEX, PROMPT)
        arrival()
        harness.serve(ACME, PROMPT)
        harness.runtime.settle_result(harness.guard.last_step)
        until(lambda: harness.cache.check_hicache_events() or len(harness.cache.ongoing_backup) == 2)
        assert purge(harness)["deleted"]
    keep(harness)
    assert len(pages(stored)) == 4
    assert hits(harness, ACME, GLOBEX) == [0, 16]


def test_another_server_takes_back_a_write_that_a_purge_overtook(server, stored):
    purging, other = server(), server()
    with stalled(other, "batch_set") as arrival:
        other.serve(ACME, PROMPT)
        arrival()
        purge(purging)
    other.drain()
    assert not pages(stored)


def test_another_server_does_not_store_what_it_cached_before_the_purge(server, stored):
    purging, other = server(), server(write="write_back")
    other.serve(ACME, PROMPT)
    other.serve(GLOBEX, PROMPT)
    purge(purging)
    keep(other)
    assert len(pages(stored)) == 4
    assert hits(purging, ACME, GLOBEX) == [0, 16]


@pytest.mark.parametrize("through", ["the same server", "another server", None])
def test_a_prefetch_that_has_read_its_pages_when_the_purge_comes_loads_none(server, stored, through):
    harness = server()
    keep(harness, ACME)
    before = pages(stored)
    with stalled(harness, "get", after=True) as arrival:
        harness.prefetch(harness.request(ACME, PROMPT))
        arrival()
        if through:
            purge(harness if through == "the same server" else server())
        restore(stored, before)
    harness.drain()
    harness.cache.check_hicache_events()
    assert host_census(harness.cache) == {
        "host_cached": 0 if through else 4,
        "host_lost": 0,
        "host_residue": 0,
    }


@both_backends
def test_an_unrecorded_purge_gets_no_receipt_shuts_the_storage_and_is_tried_again(
    server, stored, monkeypatch, kind
):
    monkeypatch.setattr(eraser, "RETRY_SECONDS", 0.05)
    harness = server(kind)
    keep(harness, ACME, GLOBEX)
    before = pages(stored)
    (stored / RECORDS_FOLDER).touch()  # no folder can be made there
    backend_of(harness).batch_set = lambda *args: True
    assert purge(harness) is None
    restore(stored, before)
    assert hits(harness, ACME) == [0]
    (stored / RECORDS_FOLDER).unlink()
    del backend_of(harness).batch_set
    until(lambda: receipt(harness))
    assert hits(server(kind), ACME, GLOBEX) == [0, 16]


def test_the_receipt_counts_pages_that_could_not_be_deleted(server, stored):
    harness = server()
    keep(harness, ACME)
    file = min(stored.iterdir())
    file.unlink()
    file.mkdir()
    done = purge(harness)
    assert not done["deleted"] and "at least 1 of the pages" in done["not_covered"]


def test_restoring_the_whole_storage_undoes_a_purge_only_for_a_server_that_never_saw_it(server, stored):
    harness = server()
    keep(harness, ACME)
    before = pages(stored)
    purge(harness)
    shutil.rmtree(stored / RECORDS_FOLDER)
    restore(stored, before)
    assert hits(stranger := server(), ACME) == [16]
    assert hits(harness, ACME) == [0]
    assert receipt(harness)["deleted"]
    assert hits(stranger, ACME) == [0]


def test_a_share_that_leaves_the_policy_is_purged_so_a_newcomer_finds_nothing(server, stored):
    harness = server()
    keep(harness, ACME, GLOBEX)
    harness.cache.configure(POLICY.shares, None)
    assert hits(harness, ACME) == [16]
    harness.cache.configure({GLOBEX.share: CacheSettings()}, None)
    harness.cache.configure(POLICY.shares, None)
    assert receipt(harness)["deleted"] and len(pages(stored)) == 4
    assert hits(harness, ACME, GLOBEX) == [0, 16]


def test_deleted_pages_no_longer_count_towards_the_size_limit(server):
    harness = server(config={"max_size": 9 * (512 + 41), "eviction_ratio": 1, "enable_metadata_cache": True})
    keep(harness, GLOBEX)
    keep(harness, ACME)
    purge(harness)
    keep(harness, ACME)
    assert hits(harness, ACME, GLOBEX) == [16, 16]


@both_backends
def test_a_page_older_than_its_time_to_live_is_a_miss_and_can_be_stored_again(server, clock, kind):
    harness = server(kind, shares=BRIEF)
    keep(harness, ACME, prompt=PROMPT[: 3 * PAGE + 1])
    clock.now += HOUR / 2
    assert harness.load() == 12
    keep(harness, ACME, GLOBEX)
    clock.now += HOUR / 2 - 1
    assert hits(harness, ACME) == [16]  # from two periods
    clock.now += 1
    assert hits(harness, ACME, GLOBEX) == [0, 16]
    keep(harness, ACME)
    assert hits(harness, ACME) == [16]


@pytest.mark.parametrize(("kind", "age", "hit"), [("file", 0.9, 16), ("file", 1.1, 0), ("dynamic", 0, 0)])
def test_under_a_time_to_live_a_page_of_format_1_must_be_known_to_be_young(server, stored, kind, age, hit):
    put(stored, STORED_PAGES)
    for file in stored.iterdir():
        os.utime(file, (time.time() - age * HOUR,) * 2)
    assert hits(server(kind, shares=BRIEF), ACME) == [hit]


@pytest.mark.parametrize("listed", [True, False])
def test_expired_pages_are_deleted_without_any_request(server, stored, listed):
    harness, unlisted = server(), CacheSettings()
    owner = ACME if listed else POLICY.keyring.derive("initech", "unlisted/0/initech", "tenant")
    harness.cache.configure(POLICY.shares, unlisted)
    keep(harness, GLOBEX)
    put(stored, STORED_PAGES)
    others = pages(stored)
    keep(harness, owner, prompt=PROMPT[::-1])
    for file in stored.iterdir():
        os.utime(file, (time.time() - HOUR,) * 2)
    old = pages(stored)
    keep(harness, owner, prompt=list(range(17)))
    young = pages(stored).keys() - old.keys()
    assert (len(old), len(young)) == (12, 4)
    harness.cache.configure(*((BRIEF, unlisted) if listed else (POLICY.shares, BRIEF[ACME.share])))
    until(lambda: len(list(stored.iterdir())) <= 12)
    harness.runtime.feature(Tiers).storage.eraser.close()  # waits for the rest of the sweep
    assert pages(stored).keys() == others.keys() | young


def test_the_scheduler_s_thread_does_no_storage_io(server, monkeypatch):
    harness, threads = server(shares=BRIEF), {}
    store = harness.runtime.feature(Tiers).storage._store

    def noting(name, method, *args):
        threads.setdefault(name, set()).add(threading.current_thread())
        return method(*args)

    for name in ("count", "read", "write", "records", "add_record", "pages"):
        monkeypatch.setattr(store, name, functools.partial(noting, name, getattr(store, name)))
    keep(harness, ACME)
    assert hits(harness, ACME) == [16]
    purge(harness)
    assert len(threads) == 6 and threading.current_thread() not in set().union(*threads.values())


def mac(label, *fields):
    secret = bytes.fromhex((FORMAT1 / "policy.secret").read_text())
    key = hmac.digest(hmac.digest(b"kvguard/v1", secret, "sha256"), b"ids\x01", "sha256")
    return hmac.digest(
        key, b"".join(len(f).to_bytes(8, "big") + f for f in (b"kvguard/v1", label, *fields)), "sha256"
    )


@pytest.mark.parametrize(("shares", "period"), [(POLICY.shares, b""), (BRIEF, b"3600000/2000000")])
def test_pages_stored_in_format_2_still_load_and_are_named_as_documented(
    server, stored, clock, shares, period
):
    shutil.copytree(FORMAT2 / RECORDS_FOLDER, stored / RECORDS_FOLDER)
    put(stored, {file.stem: file.read_bytes() for file in FORMAT2.glob("*.bin")})
    harness = server(shares=shares)
    assert harness.load() == 16
    record = (FORMAT2 / RECORDS_FOLDER / mac(b"purge record", b"tenant/0/acme", b"0").hex()).read_bytes()
    series = mac(b"stored series", CONTEXT, period, record)
    label = mac(b"stored owner", b"tenant", b"acme")[:8] + bytes(4) + b"kvg2"
    [node] = harness.cache.root_node.children.values()
    for page_hash in node.hash_value:
        head = mac(b"stored page 2", series, bytes.fromhex(page_hash))[:16]
        tail = bytes(a ^ b for a, b in zip(label, mac(b"stored label", head)[:16], strict=True))
        assert (stored / file_of((head + tail).hex())).exists()


def test_names_show_neither_a_tenant_nor_which_pages_have_one_owner(server, stored):
    harness = server()
    purge(harness)
    keep(harness, ACME)
    files = [file for file in stored.rglob("*") if file.is_file()]
    assert len(files) == 5
    assert not any(b"acme" in file.name.encode() + file.read_bytes() for file in files)
    for at in range(0, 64, 8):
        assert len({file.name[at : at + 8] for file in files}) == 5
