"""Whatever the file holds, loading gives a usable policy or a PolicyError, and tightening never fails."""

import contextlib
import functools
import tomllib
from datetime import UTC
from pathlib import Path

import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from kvguard import IdentityError, Policy, PolicyError
from kvguard.policy.cuts import omissions
from kvguard.policy.departures import Departures
from kvguard.policy.tightening import tighten

PATH = Path(__file__).parent / "format1" / "policy.toml"
CONTENT = PATH.read_bytes()
ODD_VALUES = [
    0,
    -1,
    2**64,
    1e400,
    float("nan"),
    True,
    "",
    "\0",
    "a\nb",
    "corp",
    [],
    [[]],
    [{}],
    {},
    {"a": {}},
]

VALUES = st.recursive(
    st.sampled_from(ODD_VALUES)
    | st.integers()
    | st.text()
    | st.dates()
    | st.times()
    | st.datetimes(timezones=st.none() | st.just(UTC)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("aé. "), inner, max_size=3),
    max_leaves=4,
)


def places(node, path=()):
    if isinstance(node, dict | list):
        for step in node if isinstance(node, dict) else range(len(node)):
            yield (*path, step)
            yield from places(node[step], (*path, step))


PLACES = list(places(tomllib.loads(CONTENT.decode())))


@functools.cache
def in_force() -> Policy:
    return Policy.load(PATH)


def loads(content: bytes) -> bool:
    before, tightened = in_force(), tighten(in_force(), content)
    assert tightened.keys.keys() <= before.keys.keys() and tightened.shares == before.shares
    assert all(tightened.tenant(caller.tenant) for caller, _ in tightened.keys.values() if caller.tenant)
    try:
        policy = Policy.from_bytes(content, PATH)
    except PolicyError as error:
        assert all(line.startswith(f"{PATH}: ") for line in str(error).split("\n"))
        assert "0405060708" not in str(error)
        return False
    assert all("half written" in line for line in omissions(before, before, Departures(), policy))
    for name in policy.tenants:
        with contextlib.suppress(IdentityError):
            namespace = policy.namespace(name, "user")
            assert namespace.share in policy.shares
            assert policy.keyring.open_ticket(policy.keyring.issue_ticket(namespace)) == namespace
    return True


def with_value(place, value) -> bytes:
    node = tables = tomllib.loads(CONTENT.decode())
    for step in place[:-1]:
        node = node[step]
    node[place[-1]] = value
    return "".join(f"{name} = {inline(table)}\n" for name, table in tables.items()).encode()


def inline(value) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inline(name)} = {inline(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    return tomlkit.item(value).as_string()


def test_an_odd_value_in_any_setting_raises_only_policy_errors():
    assert loads(with_value(("version",), 1))
    assert {loads(with_value(place, value)) for place in PLACES for value in ODD_VALUES} == {True, False}


@given(st.sampled_from(PLACES), VALUES)
def test_fuzzed_settings_raise_only_policy_errors(place, value):
    loads(with_value(place, value))


@given(st.integers(0, len(CONTENT)), st.integers(0, 40), st.binary(max_size=8) | st.text().map(str.encode))
def test_fuzzed_bytes_raise_only_policy_errors(start, length, inserted):
    loads(CONTENT[:start] + inserted + CONTENT[start + length :])


@given(st.sampled_from([b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"]), st.binary())
def test_noise_is_refused(mark, noise):
    assert not loads(mark + noise)
