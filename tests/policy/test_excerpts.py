"""Reloading and editing through an excerpt give exactly what they give through the whole file."""

import dataclasses
import itertools
import random
import tomllib
from collections import Counter, defaultdict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvguard import Policy, PolicyError
from kvguard.cli.review import review_edit
from kvguard.policy import Caller, PolicyWatcher, edits, key_digest, schema
from kvguard.policy.lookalikes import Lookalikes
from kvguard.policy.rereading import reread
from kvguard.policy.tightening import tighten

SIZE = 14
ADMIN = f'admin_keys = ["{key_digest("admin")}"]\n'
SHARED = "[defaults]\nweight = 2\n[plans.p]\nmax_sessions = 3\n[groups.g]\nepoch = 1\n[gateway]\nepoch = 1\n"
USUAL = ["", "", "", "", 'group = "g"\n', 'plan = "p"\n', "external = true\nweight = 3\n", "# a comment\n"]
HIDDEN = f'\n[tenants.t3]\nkeys = ["{key_digest("k3")}"]\n'
PREFIX = '[[public_prefixes]]\nname = "y"\ntext = """\nwords\n"""\n'
ODD = [
    "[guard]\nscrub = true\n",
    "  [limits]\nmedia = 'inline'\n",
    "[groups.h]\n",
    "[groups.T4]\n",
    "[plans.q]\n",
    "[tenants]\n",
    "[tenants]\ndotted.keys = []\n",
    "  [tenants.indented]\nkeys = []\n",
    '[tenants."café"]\nkeys = []\n',
    "[tenants.T5]\nkeys = []\n",
    "[tenants.split]\nscope = 'user'\n[tenants.between]\nkeys = []\n[[tenants.split.keys]]\n"
    f"digest = '{key_digest('split')}'\n",
    f"[[tenants.t6.keys]]\ndigest = '{key_digest('late')}'\n",
    f'[tenants.twin]\nkeys = ["{key_digest("k7")}"]\n',
    f'[tenants.void]\nkeys = ["{key_digest("")}"]\n',
    '[tenants.same]\nid = "i8"\nkeys = []\n',
    "[tenants.i9]\nkeys = []\n",
    f'[tenants.n]\nid = "{key_digest("k2")[7:]}"\nkeys = []\n',
    *(f"[[public_prefixes]]\nname = 'x'\ntext = {q}a{HIDDEN * 3}[tenants.z]\n{q}\n" for q in ('"""', "'''")),
    PREFIX,
    "suspended = true\n",
    "colour = 1\n",
    'lora_adapters = ["""\n',
    '"""]\n',
    "[tenants.t1\n",
    "# end of policy\n",
    "\r",
]
REPLACEMENTS = [
    ("weight = 2", "weight = 4"),
    ("max_sessions = 3", "max_sessions = 4"),
    ("[plans.p]", "[plans.r]"),
    ("[groups.g]\nepoch = 1", "[groups.g]\nepoch = 2"),
    ("[groups.g]\n", "[groups.g]\nscope = 'user'\n"),
    ("[groups.g]", "[groups.f]"),
    ("[gateway]\nepoch = 1", "[gateway]\nepoch = 2"),
    ("[gateway]\n", "[gateway]\nunlisted_tenants = 'defaults'\n"),
    (ADMIN, ""),
    (ADMIN, f'admin_keys = ["{key_digest("k4")}"]\n'),
    (ADMIN, ADMIN + "anonymous_tenant = 't2'\n"),
    (ADMIN, ADMIN + "tenants = {}\n"),
    (ADMIN, ADMIN + "tenants.first.keys = []\n"),
]
seeds = given(st.integers(0, 2**32))
reusing_files = settings(suppress_health_check=list(HealthCheck))


def table(rng, number):
    name = rng.choice([f"t{number}"] * 5 + [f'"t{number}"'])
    id = rng.choice([f'id = "i{number}"\n'] * 5 + [""])
    keys = ", ".join(f'"{key_digest(f"{k}{number}")}"' for k in rng.choice(["k", "k", "k", "kl", ""]))
    return f"\n[tenants.{name}]\n{id}{rng.choice(USUAL)}keys = [{keys}]\n"


def changed(rng, parts):
    parts = list(parts)
    for _ in range(rng.choice([1, 1, 2])):
        at, other, kind = rng.randrange(1, len(parts)), rng.randrange(1, len(parts)), rng.randrange(10)
        if kind == 0:
            del parts[at]
        elif kind == 1:
            parts[at], parts[other] = parts[other], parts[at]
        elif kind == 2:
            parts.insert(at, parts[other])
        elif kind == 3:
            parts.insert(at, table(rng, rng.randrange(3 * SIZE)))
        elif kind == 4:
            parts[at] = table(rng, at - 1)
        elif kind < 7:
            pair = rng.choice(REPLACEMENTS)
            parts = [part.replace(*pair) for part in parts]
        else:
            parts.insert(rng.choice([at, at, 1, len(parts)]), rng.choice(ODD))
    return parts


def versions(rng, head):
    """Two files, of which either may be invalid."""
    first = [head + ADMIN, *(table(rng, number) for number in range(SIZE))]
    first.insert(rng.choice([1, 1, 5, SIZE + 1]), SHARED)
    first = changed(rng, first) if rng.random() < 0.6 else first
    line_end = rng.choice(["\n", "\n", "\r\n"])
    return ["".join(parts).replace("\n", line_end).encode() for parts in (first, changed(rng, first))]


def everything(policy):
    """Every field, and the order of the tenants and of each holder's keys."""
    fields = {field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)}
    held = defaultdict(list)
    for digest, (caller, _) in policy.keys.items():
        held[caller].append(digest)
    opaque = {"roster": vars(policy.roster), "keyring": policy.keyring.storage_key()}
    return fields | opaque, list(policy.tenants), held


def outcome(call):
    try:
        return call()
    except PolicyError as error:
        return str(error)


def reloads(seed, path, head):
    return compare_reload(*versions(random.Random(seed), head), path)


def compare_reload(first, second, path):
    """Compares one reload with a full load. Says whether it used the last policy."""
    if isinstance(last := outcome(lambda: Policy.from_bytes(first, path)), str):
        return False
    whole = outcome(lambda: everything(Policy.from_bytes(second, path)))
    quick = outcome(lambda: reread(last, second))
    assert whole == (quick if isinstance(quick, str) else everything(quick))
    assert everything(last) == everything(Policy.from_bytes(first, path))
    return not isinstance(quick, str) and any(last.tenants.get(n) is t for n, t in quick.tenants.items())


def edit_of(rng):
    name = rng.choice([f"t{rng.randrange(SIZE)}"] * 6 + ["new", "new", "T3", "i4", "café"])
    digest = key_digest(f"k{rng.randrange(SIZE)}")[: rng.choice([8, 9, 71])]
    values = rng.choice([{}, {"scope": "user"}, {"group": "g"}, {"group": "t5"}, {"id": "i6"}, {"id": "t7"}])
    return rng.choice(
        [
            lambda path: edits.add_tenant(path, "new", values),
            lambda path: edits.add_tenant(path, name, values),
            lambda path: edits.set_tenant(path, name, values, ["group"] if not values else []),
            lambda path: edits.set_suspended(path, name, True),
            lambda path: edits.remove_tenant(path, name, bar=bool(values)),
            lambda path: edits.add_key(path, Caller("tenant", name)),
            lambda path: edits.add_key(path, Caller("gateway" if values else "metrics")),
            lambda path: edits.revoke(path, digest, None),
            lambda path: edits.revoke(path, digest, 1000),
        ]
    )


def edits_alike(seed, path, head):
    """Compares one edit with the same edit of the whole file. Says whether tables were set aside."""
    rng = random.Random(seed)
    content, change, results, runs = rng.choice(versions(rng, head)), edit_of(rng), [], []
    put_back, key = Lookalikes.put_back, rng.choice(["made"] * 5 + ["k3"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: None)
        patch.setattr(edits, "generate_id", lambda: "made")
        patch.setattr(edits, "generate_key", lambda: key)
        patch.setattr(Lookalikes, "put_back", lambda *given: runs.append(put_back(*given)) or runs[-1])
        for _ in range(2):
            path.write_bytes(content)
            results.append((outcome(lambda: change(path)), path.read_bytes()))
            patch.setattr(Lookalikes, "find", lambda *_: None)
    assert results[0] == results[1]
    return any(runs)


@pytest.fixture
def place(write, monkeypatch):
    """The limit is so low that some of the files pass it."""
    monkeypatch.setattr(schema, "MAX_TENANTS", SIZE + 1)
    path = write("")
    return path, path.read_text()


@reusing_files
@seeds
def test_a_reload_gives_the_policy_or_the_error_of_a_full_load(place, seed):
    for number in range(30):
        reloads(f"{seed}/{number}", *place)


@reusing_files
@seeds
def test_an_edit_gives_the_bytes_or_the_error_of_an_edit_of_the_whole_file(place, seed):
    for number in range(12):
        edits_alike(f"{seed}/{number}", *place)


@pytest.mark.parametrize("compare", [reloads, edits_alike])
def test_the_comparisons_take_both_ways(place, compare):
    ways = Counter(compare(seed, *place) for seed in range(50))
    assert min(ways[True], ways[False]) >= 8


def plain(*numbers):
    return "".join(f'\n[tenants.t{n}]\nid = "i{n}"\nkeys = ["{key_digest(f"k{n}")}"]\n' for n in numbers)


def in_a_string(text):
    return f'[[public_prefixes]]\nname = "x"\ntext = """{text}"""\n'


@pytest.mark.parametrize(
    "pair",
    [
        ("[defaults]\nweight = 2\n" + plain(1, 2, 3), "[defaults]\nweight = 3\n" + plain(1, 2, 3)),
        (plain(1, 2, 3), "tenants = {}\n" + plain(1, 2, 3)),
        (plain(1, 2, 3, 4, 5, 6), plain(1) + in_a_string(plain(2, 3, 4)) + plain(5, 6)),
        *((SHARED + plain(1, 2, 3, 4), SHARED + plain(1, 2) + odd + plain(3, 4)) for odd in ODD),
    ],
    ids=lambda _: "",
)
def test_each_odd_part_may_come_stay_and_go(place, pair):
    path, head = place
    contents = [(head + text + more).encode() for text in pair for more in ("", plain(12))]
    for first, second in itertools.permutations(contents, 2):
        compare_reload(first, second, path)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (("tenants.t3", "tenants.T2"), "only by case"),
        (('"i3"', '"i2"'), "is also the id"),
        ((key_digest("k3"), key_digest("k2")), "repeats a key"),
        ((key_digest("k3"), key_digest("")), "an empty key"),
    ],
)
def test_an_edit_finds_a_mistake_among_tables_that_look_alike(write, mistake, cause):
    with pytest.raises(PolicyError, match=cause):
        edits.add_tenant(write(plain(*range(8)).replace(*mistake)), "new", {})


@pytest.mark.parametrize(
    "change",
    [
        lambda path: edits.add_tenant(path, "new", {"group": "new group"}),
        lambda path: edits.revoke_key(path, key_digest("k500")),
        lambda path: edits.revoke_key(path, key_digest("admin")),
        lambda path: edits.set_suspended(path, "t500", True),
        lambda path: edits.remove_tenant(path, "member"),
    ],
)
def test_one_change_parses_a_small_part_of_a_large_file(write, monkeypatch, change):
    members = "".join(f"\n[tenants.{name}]\ngroup = 'g'\nkeys = []\n" for name in ("stays", "member"))
    path = write(ADMIN + "anonymous_tenant = 't7'\n" + SHARED + members + plain(*range(1000)) + PREFIX)
    watcher, loads, parsed = PolicyWatcher(Policy.load(path), settle=0), tomllib.loads, []
    with monkeypatch.context() as patch:
        patch.setattr(tomllib, "loads", lambda text: parsed.append(len(text)) or loads(text))
        change(path)
        assert review_edit(path, tenant="t9").tenant("t9") == watcher.policy.tenant("t9")
        policy = watcher.poll()
    assert sum(parsed) < len(policy.content) / 4
    assert everything(policy) == everything(Policy.load(path))


def test_a_tightened_policy_lends_nothing_to_a_reload(load):
    whole = load(plain(0, 1, 2, 3))
    tightened = tighten(whole, whole.content.replace(key_digest("k1").encode(), b"").replace(b'""', b""))
    assert not tightened.authenticate("k1")
    assert reread(tightened, whole.content + b"\n").authenticate("k1")
