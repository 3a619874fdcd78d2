"""Edits, cuts, refusals and rollbacks, through the real tenancy and reloader, against a model of rights."""

import asyncio
import copy
import itertools
import json
import random
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from kvguard import IdentityError, Policy, PolicyError
from kvguard.cache.shares import Shares
from kvguard.policy import departures, key_digest
from kvguard.policy.cuts import END_LINE
from kvguard.serving import reloading
from kvguard.serving.tenancy import Tenancy

NAMES = ("acme", "globex", "initech", "umbrella")
ROLES = ("admin", "metrics", "gateway")
CHOICES = {
    "suspended": [True, False],
    "scope": ["tenant", "user", "request"],
    "lora_adapters": [[], ["x"], ["x", "y"]],
    "max_running_requests": [1, 2, 30],
    "max_sessions": [0, 5],
    "reserved_tokens": [0, 100],
}
START = {
    "admin": ["admin-0"],
    "metrics": ["metrics-0"],
    "gateway": ["gateway-0"],
    "unlisted": False,
    "defaults": {},
    "tenants": {
        "acme": {"keys": ["acme-0", "acme-1"], "lora_adapters": ["x"], "id": "a1", "epoch": 12},
        "globex": {"keys": ["globex-0"], "scope": "user", "max_running_requests": 2},
        "initech": {"keys": ["initech-0"], "suspended": True, "id": "i1"},
    },
}
FAULTS = {
    "needs a restart": ("", "[guard]\nscrub = false\n"),
    "unknown table": ("", "[gaurd]\nscrub = true\n"),
    "unknown setting": ("colour = 1\n", ""),
    "wrong type": ("", "[limits]\nmax_body_bytes = 'big'\n"),
    "syntax at the top": ("what is this\n", ""),
    "syntax at the end": ("", "[limits\n"),
    "unclosed list": ("", "[guard]\nscrub = [1,\n"),
    "event log": ("event_log = 'no/such/folder'\n", ""),
    "no replica has room": ("", "[groups.big]\nreserved_tokens = 9000\n"),
    "one replica has no room": ("", "[groups.big]\nreserved_tokens = 3000\n"),
    "hook": ("", ""),
    "secret": ("", ""),
}


def render(plan, order, keys_last=(), fault=None):
    def table(name, values):
        lines = [
            f"{setting} = {json.dumps(value)}\n" for setting, value in values.items() if setting != "keys"
        ]
        keys = [f"keys = {digests(values['keys'])}\n"] if "keys" in values else []
        lines = lines + keys if name in keys_last else order.sample(lines + keys, len(lines + keys))
        return f"[{name}]\n{''.join(lines)}"

    def digests(keys):
        return json.dumps([key_digest(key) for key in keys], indent=order.choice([None, 2]))

    gateway = {"keys": plan["gateway"]} | ({"unlisted_tenants": "defaults"} if plan["unlisted"] else {})
    if fault == "hook":
        gateway["identity_hook"] = "no_such_module:identify"
    tables = [table("defaults", plan["defaults"]), table("gateway", gateway)]
    tables += [table(f"tenants.{name}", values) for name, values in plan["tenants"].items()]
    order.shuffle(tables)
    top, end = FAULTS.get(fault, ("", ""))
    head = f"version = 1\nsecret_file = '{'other' if fault == 'secret' else 'secret'}'\n{top}"
    head += f"admin_keys = {digests(plan['admin'])}\nmetrics_keys = {digests(plan['metrics'])}\n"
    return head + "\n".join(tables) + end


def as_rights(suspended, scope, ids_shared, adapters, running, sessions):
    facts = {
        "is served": not suspended,
        "requests share a cache": scope != "request",
        "users share a cache": scope == "tenant",
        "users share ids": ids_shared,
        **{f"runs {count}": running is None or count <= running for count in (1, 2, 3, 30, 31)},
        **{f"opens {count}": count <= sessions for count in (1, 5, 6)},
    }
    return {fact for fact, holds in facts.items() if holds} | {f"uses {name}" for name in adapters}


def planned(plan, name):
    """The model: what a tenant of this name may do."""
    if name not in plan["tenants"] and not plan["unlisted"]:
        return set()
    get = (plan["defaults"] | plan["tenants"].get(name, {})).get
    scope = get("scope", "tenant")
    limits = get("max_running_requests"), get("max_sessions", 1000)
    return as_rights(get("suspended"), scope, scope != "user", get("lora_adapters", []), *limits)


def planned_keys(plan):
    holders = {role: plan[role] for role in ROLES} | {
        n: table["keys"] for n, table in plan["tenants"].items()
    }
    return {(key, holder) for holder, keys in holders.items() for key in keys}


def granted(policy, name):
    try:
        tenant = policy.tenant(name)
    except IdentityError:
        return set()
    ids_shared = policy.handle_holder(name, "ann") == policy.handle_holder(name, "bob")
    limits = tenant.max_running_requests, tenant.max_sessions
    return as_rights(tenant.suspended, tenant.settings.scope, ids_shared, tenant.lora_adapters, *limits)


class Replicas:
    """Two schedulers with unequal pools. As a real one does, each erases a share that it is not told of."""

    def __init__(self):
        self.pools = [Shares(8000, 1), Shares(2000, 1)]
        self.cached = [set(), set()]
        self.awake = asyncio.Event()
        self.awake.set()
        self.tasks = set()

    def keep(self, task):
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def erase_sessions(self, prefix):
        """The model has no sessions."""

    async def try_out(self, policy):
        await self.awake.wait()
        for pool in self.pools:
            pool.room_beside(policy.shares, 0)

    async def reload(self, policy):
        await self.awake.wait()
        refusals = []
        for pool, cached in zip(self.pools, self.cached, strict=True):
            try:
                pool.configure(policy.shares, policy.unlisted_settings, 0)
                cached &= set(policy.shares)
            except PolicyError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]


class Reloads(RuleBasedStateMachine):
    now = 0.0

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        (self.folder / "secret").write_text("ab" * 32)
        (self.folder / "other").write_text("cd" * 32)
        self.path, self.loop = self.folder / "kvguard.toml", asyncio.new_event_loop()
        self.plan, self.serial = copy.deepcopy(START), itertools.count(2)
        self.removed = {}
        self.all_keys = {key for key, _ in planned_keys(START)}
        self.in_force = render(self.plan, random.Random(0))
        self.path.write_text(self.in_force)
        self.replicas = Replicas()
        self.tenancy = Tenancy(self.replicas, Policy.load(self.path))
        self.reloader = reloading.Reloader(self.tenancy, settle=0)
        self.known = {}
        """Each tenant that is listed or within its grace: its last rights, keys, identity and share."""
        self.absent = set()
        self.note_tenants(whole=True)
        self.whole = self.rights(), self.keys()

    def teardown(self):
        self.loop.close()
        shutil.rmtree(self.folder)

    def rights(self):
        return {name: granted(self.tenancy.policy, name) for name in NAMES}

    def keys(self):
        callers = {key: self.tenancy.policy.authenticate(key) for key in self.all_keys}
        return {(key, caller.tenant or caller.role) for key, caller in callers.items() if caller}

    def text(self, order, fault=None):
        """A new tenant has its keys last, as the command writes it: nothing else tells that it was cut."""
        new = [
            f"tenants.{name}"
            for name, table in self.plan["tenants"].items()
            if name not in self.known or self.known[name].keys.isdisjoint(table["keys"])
        ]
        return render(self.plan, random.Random(order), new, fault)

    def poll(self):
        async def poll():
            await self.reloader.poll()
            while self.replicas.awake.is_set() and self.replicas.tasks:
                await asyncio.sleep(0)

        self.loop.run_until_complete(poll())

    def write(self, text, late=False):
        """Returns whether the file was taken whole."""
        # The old file lives until the new one is there, so the two differ in their inodes.
        (self.folder / "next").write_text(text)
        (self.folder / "next").replace(self.path)
        if late:
            self.replicas.awake.clear()
            self.poll()
            self.meanwhile = self.rights(), self.keys()
            self.note_tenants(whole=self.tenancy.policy.content == text.encode())
            self.replicas.awake.set()
            self.poll()
        self.poll()
        if taken := self.reloader.error is None:
            assert self.tenancy.policy.content == text.encode()
            self.in_force, self.whole = text, (self.rights(), self.keys())
        self.note_tenants(whole=taken)
        return taken

    def note_tenants(self, whole):
        """Every tenant stores a response and caches a prompt. A newcomer must have found neither."""
        policy = self.tenancy.policy
        listed = {name: t for name, t in policy.tenants.items() if t.identity.startswith("tenant/")}
        for name, tenant in listed.items():
            keys, before = {key for key, holder in self.keys() if holder == name}, self.known.get(name)
            if before is not None and before.identity == tenant.identity:
                returns = before.keys & keys if before.keys else not keys
                if name in self.absent and not returns:
                    before = None
                elif not whole:
                    keys = before.keys
            if before is None:
                assert tenant.identity not in self.tenancy.stored_responses
                assert not any(tenant.share in cached for cached in self.replicas.cached)
                self.tenancy.stored_responses[tenant.identity] = {}
                for cached in self.replicas.cached:
                    cached.add(tenant.share)
            else:
                assert (tenant.identity, tenant.share) == (before.identity, before.share)
            rights = granted(policy, name)
            self.known[name] = SimpleNamespace(
                rights=rights, keys=keys, identity=tenant.identity, share=tenant.share
            )
        self.absent = self.known.keys() - listed.keys()

    @rule(name=st.sampled_from([*NAMES, None]), setting=st.sampled_from(list(CHOICES)), data=st.data())
    def change_a_setting(self, name, setting, data):
        if name is None and setting in ("suspended", "reserved_tokens"):
            self.plan["unlisted"] = not self.plan["unlisted"]
            return
        table = self.plan["defaults"] if name is None else self.plan["tenants"].get(name, {})
        table[setting] = data.draw(st.sampled_from([None, *CHOICES[setting]]))
        if table[setting] is None:
            del table[setting]

    @rule(holder=st.sampled_from([*NAMES, *ROLES]), add=st.booleans())
    def change_keys(self, holder, add):
        keys = self.plan[holder] if holder in ROLES else self.plan["tenants"].get(holder, {}).get("keys", [])
        if add:
            keys.append(f"{holder}-{next(self.serial)}")
            self.all_keys.add(keys[-1])
        elif keys:
            keys.pop(0)

    @rule(name=st.sampled_from(NAMES), newcomer=st.booleans())
    def remove_or_add(self, name, newcomer):
        tenants = self.plan["tenants"]
        if name in tenants:
            self.removed[name] = tenants.pop(name)
            return
        tenants[name] = self.removed.pop(name, {"keys": []})
        if newcomer:
            tenants[name]["keys"] = []
            self.change_keys(name, add=True)

    @rule(order=st.integers(0, 999), late=st.booleans())
    def write_whole(self, order, late):
        text = self.text(order)
        if not self.write(text, late):
            assert END_LINE in self.reloader.error
            assert self.write(f"{text}{END_LINE}\n")
        assert self.rights() == {name: planned(self.plan, name) for name in NAMES}
        assert self.keys() == planned_keys(self.plan)

    @rule(order=st.integers(0, 999), fault=st.sampled_from(list(FAULTS)), late=st.booleans())
    def write_with_a_fault(self, order, fault, late):
        rights, keys, listed = self.rights(), self.keys(), self.known.keys() - self.absent
        assert not self.write(self.text(order, fault), late)
        assert self.keys() == keys & planned_keys(self.plan)
        for name, now in self.rights().items():
            allowed = rights[name] & planned(self.plan, name)
            assert now == allowed if name in listed and name in self.plan["tenants"] else now <= allowed
        if late:
            assert self.meanwhile == (self.rights(), self.keys())

    @rule(
        order=st.integers(0, 999), lengths=st.lists(st.floats(0, 1), min_size=1, max_size=3), at=st.booleans()
    )
    def write_in_pieces(self, order, lengths, at):
        text = self.text(order)
        for length in sorted(lengths):
            piece = text[: int(len(text) * length)]
            before, keys, known = self.rights(), self.keys(), dict(self.known)
            defaults = self.tenancy.policy.defaults
            self.write(piece[: piece.rfind("\n") + 1] if at else piece)
            assert self.keys() <= keys | planned_keys(self.plan)
            # A looser default is an order, and nothing tells that an exception to it was about to follow.
            inherited = planned({"defaults": self.plan["defaults"], "tenants": {}, "unlisted": True}, "")
            formerly = {"defaults": defaults.model_dump(exclude_unset=True), "tenants": {}, "unlisted": True}
            ordered = inherited - planned(formerly, "")
            for name in known.keys() & self.plan["tenants"].keys():
                if known[name].keys.isdisjoint(self.plan["tenants"][name]["keys"]):
                    continue
                allowed = before[name] | known[name].rights | planned(self.plan, name) | ordered
                assert self.rights()[name] <= allowed

    @rule(text=st.sampled_from(["", "\n", "# nothing yet\n", "<html>502</html>\n", "\0" * 99]))
    def write_nothing_useful(self, text):
        before = self.rights(), self.keys()
        assert not self.write(text)
        assert (self.rights(), self.keys()) == before

    @rule(late=st.booleans())
    def restore(self, late):
        whole = self.whole
        assert self.write(self.in_force, late)
        assert (self.rights(), self.keys()) == whole

    @rule()
    def let_the_grace_pass(self):
        self.poll()
        Reloads.now += departures.GRACE_SECONDS + 1
        self.poll()
        if self.reloader.error is None:
            for name in self.absent:
                gone = self.known.pop(name)
                assert gone.identity not in self.tenancy.stored_responses
                assert not any(gone.share in cached for cached in self.replicas.cached)
            self.absent = set()

    @invariant()
    def nothing_is_destroyed(self):
        for tenant in self.known.values():
            assert tenant.identity in self.tenancy.stored_responses
            assert all(tenant.share in cached for cached in self.replicas.cached)


@pytest.mark.parametrize("examples", [60, pytest.param(1000, marks=pytest.mark.long)])
def test_reloads_follow_the_model(monkeypatch, examples):
    monkeypatch.delenv("KVGUARD_SECRET", raising=False)
    monkeypatch.setattr(reloading, "SCHEDULER_SECONDS", 0.002)
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.002)
    monkeypatch.setattr(departures, "time", SimpleNamespace(monotonic=lambda: Reloads.now))
    options = {"deadline": None, "derandomize": True, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        Reloads, settings=settings(max_examples=examples, stateful_step_count=30, **options)
    )
