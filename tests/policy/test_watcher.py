import gc
import os
import time
import weakref
from types import SimpleNamespace

import pytest

from kvguard import Policy, PolicyError
from kvguard.policy import PolicyWatcher, reading
from kvguard.policy import watcher as watcher_module

TENANT = "[tenants.a]\nkeys = []\n"


@pytest.fixture
def watch(load):
    return lambda tables=TENANT: PolicyWatcher(load(tables), settle=0)


@pytest.fixture
def clock(monkeypatch):
    """The wall clock stands before every file's change time, so only `now` lets a file settle."""
    clock = SimpleNamespace(now=0.0, time=lambda: 0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(watcher_module, "time", clock)
    return clock


def test_a_change_is_reported_once_and_an_unchanged_file_never(watch, write):
    watcher = watch()
    assert watcher.poll() is None
    write(TENANT)
    assert watcher.poll() is None
    write(TENANT + "suspended = true\n")
    assert watcher.poll().tenant("a").suspended
    assert watcher.poll() is None


def test_a_change_between_loading_and_watching_is_not_lost(load, write):
    policy = load(TENANT)
    write("")
    assert not PolicyWatcher(policy, settle=0).poll().tenants


def test_a_rewrite_with_the_same_size_and_mtime_is_seen(write):
    path = write(TENANT + "epoch = 1\n")
    before, watcher = path.stat(), PolicyWatcher(Policy.load(path), settle=0.05)
    time.sleep(0.06)
    assert watcher.poll() is None
    write(TENANT + "epoch = 2\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.06)
    assert watcher.poll().share_of("a") == "tenant/2/a"


def test_a_kubernetes_symlink_swap_is_seen(write, tmp_path):
    mount = tmp_path / "mount"
    for epoch in "12":
        (mount / epoch).mkdir(parents=True)
        os.utime(write(f"{TENANT}epoch = {epoch}\n").rename(mount / epoch / "kvguard.toml"), (0, 0))
        (mount / epoch / "kvguard.secret").write_text("ab" * 32)
    (mount / "..data").symlink_to("1")
    for name in ("kvguard.toml", "kvguard.secret"):
        (mount / name).symlink_to(f"..data/{name}")
    watcher = PolicyWatcher(Policy.load(mount / "kvguard.toml"), settle=0)
    assert watcher.poll() is None
    (mount / "..next").symlink_to("2")
    (mount / "..next").replace(mount / "..data")
    assert watcher.poll().share_of("a") == "tenant/2/a"


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ("[tenants.b", "not valid TOML"),
        (TENANT + "epoch = 12\n[guard]\nscrub = false\n", "guard: a change needs a restart"),
        (TENANT, "epoch: fell from 12 to 0"),
        (TENANT + "epoch = 1", "half written"),
    ],
)
def test_a_bad_version_raises_once_and_a_mended_one_is_taken(watch, write, tables, cause):
    good = TENANT + "epoch = 12\n"
    watcher = watch(good)
    write(tables)
    with pytest.raises(PolicyError, match=cause):
        watcher.poll()
    assert (watcher.poll(), watcher.failing) == (None, True)
    write(good)
    assert watcher.poll().share_of("a") == "tenant/12/a"
    assert (watcher.poll(), watcher.failing) == (None, False)


def test_a_new_secret_needs_a_restart(watch, tmp_path):
    watcher = watch()
    assert watcher.poll() is None
    (tmp_path / "kvguard.secret").write_text("ab" * 32)
    with pytest.raises(PolicyError, match="a new secret needs a restart"):
        watcher.poll()


def test_a_deleted_file_raises_once_and_may_come_back(watch, write):
    watcher = watch()
    write(TENANT).unlink()
    with pytest.raises(PolicyError, match="No such file"):
        watcher.poll()
    assert (watcher.poll(), watcher.failing) == (None, True)
    write(TENANT + "suspended = true\n")
    assert watcher.poll().tenant("a").suspended


def test_a_version_that_names_a_secret_file_not_yet_there_is_taken_when_it_arrives(watch, tmp_path, clock):
    watcher, path = watch(), tmp_path / "kvguard.toml"
    path.write_text(path.read_text().replace("kvguard.secret", "moved.secret"))
    with pytest.raises(PolicyError, match="No such file"):
        watcher.poll()
    (tmp_path / "moved.secret").write_bytes((tmp_path / "kvguard.secret").read_bytes())
    assert watcher.poll().secret_path.name == "moved.secret"


def test_a_half_written_file_that_is_valid_does_not_lift_a_suspension(load, write, clock):
    policy = load(TENANT + "suspended = true\n")
    watcher, hasty = PolicyWatcher(policy), PolicyWatcher(policy, settle=0)
    write(TENANT)
    with pytest.raises(PolicyError, match="may be half written"):
        hasty.poll()
    for clock.now in (0.0, 0.9):
        assert watcher.poll() is None
    write(TENANT + "suspended = true\nepoch = 1\n")
    for clock.now in (1.0, 1.9):
        assert watcher.poll() is None
    clock.now = 2.0
    assert watcher.poll().tenant("a").suspended


@pytest.mark.parametrize("ending", ["\n", ""])
def test_deleting_the_last_tenant_by_hand_is_not_taken_for_a_half_written_file(watch, write, ending):
    watcher = watch(TENANT + "[tenants.b]\nkeys = []\n")
    write(TENANT.rstrip() + ending)
    assert list(watcher.poll().tenants) == ["a"]


def test_the_next_poll_is_due_when_a_changed_file_has_settled(load, write, clock):
    watcher = PolicyWatcher(load(TENANT))
    assert watcher.pause(0.5) == 0.5
    write(TENANT + "suspended = true\n")
    assert (watcher.poll(), watcher.pause(0.5)) == (None, 0.5)
    clock.now = 0.8
    assert (watcher.poll(), watcher.pause(0.5)) == (None, pytest.approx(0.2, abs=0.02))
    clock.now += watcher.pause(0.5)
    assert (watcher.poll().tenant("a").suspended, watcher.pause(0.5)) == (True, 0.5)


@pytest.mark.parametrize(("leaving", "freezes"), [(1, 0), (500, 1)])
def test_only_a_mass_departure_is_kept_from_the_collector(watch, write, monkeypatch, leaving, freezes):
    watcher, calls = watch("".join(f"[tenants.t{n}]\nkeys = []\n" for n in range(leaving))), []
    monkeypatch.setattr(reading, "_MANY_OBJECTS", 1000)
    monkeypatch.setattr(gc, "freeze", lambda: calls.append(1))
    write("")
    gc.collect(0)
    assert not watcher.poll().tenants
    assert len(calls) == freezes


def test_cycles_that_are_frozen_with_a_large_policy_do_not_pile_up(watch, write, monkeypatch):
    class Request:
        def __init__(self):
            self.cycle = self

    watcher, requests = watch(TENANT), weakref.WeakSet()
    monkeypatch.setattr(reading, "_MANY_OBJECTS", -1)
    try:
        for weight in range(1, 41):
            requests.add(in_flight := Request())
            write(f"{TENANT}weight = {weight}\n")
            assert watcher.poll().tenant("a").weight == weight
            del in_flight
        gc.collect()
        assert len(requests) <= 20
    finally:
        gc.unfreeze()


def test_a_pause_that_starts_as_another_ends_leaves_the_collector_running(monkeypatch):
    other, is_enabled = reading.collector_paused(), gc.isenabled

    def other_thread_finishes():
        answer = is_enabled()
        other.__exit__(None, None, None)
        return answer

    other.__enter__()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(gc, "isenabled", other_thread_finishes)
            with reading.collector_paused():
                pass
        assert gc.isenabled()
    finally:
        gc.enable()
