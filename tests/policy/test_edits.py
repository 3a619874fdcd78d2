import codecs
import os
import re
import struct
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomlkit

from kvguard import Policy, PolicyError
from kvguard.policy import Caller, edits, key_digest

A, B, C = (key_digest(key) for key in "abc")
LAYOUTS = {
    "tables": f"""
# about g
[groups.g]  # beside g

# about a
[tenants.a]
keys = [
    # about a's key
    "{A}",  # beside a's key
]

[tenants.b]
keys = ["{B}"]
group = "g"

# about the guard
[guard]
scrub = true

# about c
[tenants.c]
keys = ["{C}"]
group = "g"  # beside c's group
# the end""",
    "inline": f"""
[groups]
g = {{}}
[tenants]
a = {{ keys = ["{A}"] }}  # beside a
b = {{ keys = ["{B}"], group = "g" }}
# about c
c = {{ keys = ["{C}"], group = "g" }}
""",
    "dotted": f"""
[groups.g]
[tenants]
a.keys = ["{A}"]  # beside a
b.keys = ["{B}"]
b.group = "g"
# about c
c.keys = ["{C}"]
c.group = "g"
""",
    "key tables": f"""
[groups.g]
[tenants.a]
[[tenants.a.keys]]
digest = "{A}"
[tenants.b]
group = "g"
[[tenants.b.keys]]
digest = "{B}"

# about c
[tenants.c]
keys = ["{C}"]
group = "g"
""",
}


@pytest.fixture
def path(write):
    return write(LAYOUTS["tables"])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_edit_lands_and_keeps_the_comments(write, layout):
    path = write(layout)
    before = Policy.load(path)
    second = edits.add_key(path, Caller("tenant", "a"))
    brief = edits.add_key(path, Caller("tenant", "a"), expires=2000)
    edits.revoke_key(path, A, at=1000)
    edits.set_suspended(path, "a", True)
    assert Policy.load(path).tenant("a").suspended
    edits.set_suspended(path, "a", False)
    assert edits.remove_tenant(path, "b") == "g"
    new = edits.add_tenant(path, 'd "é" [x]', {"scope": "user"})
    others = {role: edits.add_key(path, Caller(role)) for role in ("admin", "metrics", "gateway")}

    after = Policy.load(path)
    assert [after.authenticate(key, now=999).tenant for key in ("a", second, brief)] == ["a"] * 3
    assert [after.authenticate(key, now=2000) for key in ("a", "b", brief)] == [None] * 3
    assert after.authenticate(new) == Caller("tenant", 'd "é" [x]')
    assert all(after.authenticate(key) == Caller(role) for role, key in others.items())
    assert after.namespace("a") == before.namespace("a")
    assert all(comment in path.read_text() for comment in re.findall("#.*", layout))
    assert "kvg_" not in path.read_text()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_key_can_be_revoked_down_to_none(write, layout):
    path = write(layout)
    second = edits.add_key(path, Caller("tenant", "a"))
    for digest in (A, B, key_digest(second)):
        edits.revoke_key(path, digest)
    assert list(Policy.load(path).keys) == [C]
    assert "# about c" in path.read_text()


def test_removing_a_member_makes_the_groups_cache_unreachable(path):
    before = Policy.load(path)
    edits.remove_tenant(path, "b")
    assert Policy.load(path).namespace("c").salt != before.namespace("c").salt


def test_a_reused_name_starts_empty(path):
    seen = set()
    for _ in range(3):
        policy = Policy.load(path)
        seen |= {policy.namespace("a").salt, policy.handle_holder("a")}
        edits.remove_tenant(path, "a")
        edits.add_tenant(path, "a", {})
    assert len(seen) == 6


def test_the_last_tenant_can_be_removed_in_any_unicode_form(write):
    path = write(unicodedata.normalize("NFD", '[tenants."é"]\nkeys = []\n'))
    edits.remove_tenant(path, "é")
    assert not Policy.load(path).tenants


def test_revoking_later_never_extends_a_keys_life(path):
    edits.revoke_key(path, A, at=1000)
    edits.revoke_key(path, A, at=2000)
    assert Policy.load(path).authenticate("a", now=1500) is None


@pytest.mark.parametrize(
    ("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")]
)
def test_an_edit_keeps_line_ends_encoding_mode_and_symlink(path, mark, encoding):
    before = mark + (path.read_text() + "\n").replace("\n", "\r\n").encode(encoding)
    path.write_bytes(before)
    path.chmod(0o640)
    link = path.with_name("link.toml")
    link.symlink_to(path.name)
    edits.add_tenant(link, "d", {})
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert path.read_bytes().startswith(before)
    assert "\n" not in path.read_bytes().decode(encoding).replace("\r\n", "")
    assert "d" in Policy.load(path).tenants


def test_edits_at_once_lose_nothing_and_readers_see_only_whole_files(path):
    start = threading.Barrier(8)

    def add(number: int) -> str:
        start.wait()
        key = edits.add_tenant(path, f"t{number}", {})
        assert Policy.load(path).authenticate(key)
        return key

    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(add, range(16)))
    policy = Policy.load(path)
    assert [policy.authenticate(key).tenant for key in keys] == [f"t{number}" for number in range(16)]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda path: edits.add_tenant(path, "a", {}), "already exists"),
        (lambda path: edits.add_tenant(path, "A", {}), "only by case"),
        (lambda path: edits.add_tenant(path, "x\n[guard]", {}), "control characters"),
        (lambda path: edits.add_tenant(path, "d", {"group": "new", "scope": "user"}), "a member takes"),
        (lambda path: edits.remove_tenant(path, "aa"), "no such tenant; did you mean a?"),
        (lambda path: edits.revoke_key(path, key_digest("d")), "no such key"),
        (lambda path: edits.revoke_key(path, "sha256:"), "3 keys have that id"),
    ],
)
def test_a_refused_edit_changes_nothing(path, edit, cause):
    before = path.read_bytes()
    with pytest.raises(PolicyError, match=re.escape(cause)):
        edit(path)
    assert path.read_bytes() == before


def test_a_layout_that_cannot_take_the_edit_is_left_alone(write):
    path = write("tenants = { a = { keys = [] } }")
    with pytest.raises(PolicyError, match="by hand"):
        edits.add_tenant(path, "b", {})
    assert list(Policy.load(path).tenants) == ["a"]


def test_a_full_disk_loses_nothing_and_leaves_nothing(path, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PolicyError, match="No space left"):
        edits.remove_tenant(path, "a")
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


FAR_APART = f"""admin_keys = ["{key_digest("admin")}"]
[[public_prefixes]]
name = "first"
text = "x"

[tenants.a]
weight = 2

# about g
[groups.g]

# about the second prefix
[[public_prefixes]]
name = "second"
text = "y"

# about a's first key
[[tenants.a.keys]]
digest = "{A}"  # beside a's first key

# about a's second key
[[tenants.a.keys]]
digest = "{B}"
# the end
"""
EXPIRY = "expires = 1970-01-01T00:16:40Z\n"


@pytest.mark.parametrize(
    ("edit", "old", "new"),
    [
        (lambda path: edits.revoke_key(path, A, at=1000), r"(beside a's first key\n)", rf"\1{EXPIRY}"),
        (lambda path: edits.revoke_key(path, B), rf".*\n.*{B}.*\n", ""),
        (lambda path: edits.revoke_key(path, key_digest("admin")), f'"{key_digest("admin")}"', ""),
        (lambda path: edits.set_suspended(path, "a", True), r"(weight.*\n)", r"\1suspended = true\n"),
        (lambda path: edits.remove_tenant(path, "a"), r"(\[+tenants|weight|digest).*\n", ""),
    ],
    ids=["expire", "revoke", "admin", "suspend", "remove"],
)
def test_an_edit_changes_only_its_own_lines_among_scattered_tables(write, edit, old, new):
    path = write(FAR_APART)
    expected = re.sub(old, new, path.read_text())
    edit(path)
    assert path.read_text().replace("\n\n", "\n") == expected.replace("\n\n", "\n")


def test_a_new_setting_goes_above_the_next_tables_comment(path):
    edits.set_suspended(path, "b", True)
    assert "suspended = true\n\n# about the guard\n[guard]" in path.read_text()


def test_a_key_table_can_follow_a_last_line_that_has_no_end(write):
    path = write(f'[tenants.a]\n[[tenants.a.keys]]\ndigest = "{A}"  # beside it')
    key = edits.add_key(path, Caller("tenant", "a"))
    assert list(Policy.load(path).keys) == [A, key_digest(key)]


@pytest.mark.parametrize("key", ["admin", "k5"])
def test_a_revocation_lays_out_only_the_holders_table(write, monkeypatch, key):
    tables = (f'# customer {n}\n[tenants."t{n}"]\nkeys = ["{key_digest(f"k{n}")}"]\n' for n in range(60))
    path = write(f'admin_keys = ["{key_digest("admin")}"]\n' + "".join(tables))
    parse, sizes = tomlkit.parse, []
    monkeypatch.setattr(tomlkit, "parse", lambda text: sizes.append(len(text)) or parse(text))
    edits.revoke_key(path, key_digest(key))
    assert Policy.load(path).authenticate(key) is None
    assert max(sizes) < 200


def test_line_ends_that_a_server_refuses_are_refused_by_an_edit(path):
    path.write_bytes(before := path.read_bytes().replace(b"\n", b"\r\r\n"))
    with pytest.raises(PolicyError, match="not valid TOML"):
        edits.add_tenant(path, "d", {})
    assert path.read_bytes() == before


def test_an_edit_keeps_the_access_control_list_by_which_a_server_reads_the_file(path):
    # A version, then a tag, permissions and an id for the owner, the server, the group, the mask and others.
    entries = [(1, 6, -1), (2, 4, 999), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("no access control lists here")
    edits.revoke_key(path, A)
    assert os.getxattr(path, "system.posix_acl_access") == acl
