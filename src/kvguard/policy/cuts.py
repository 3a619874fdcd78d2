"""Finds what a valid policy file may lack only because its writer stopped early.

The start of a TOML file is often valid TOML, so a server may read a file that is cut short and take a missing
limit for a lifted one. A table that has another after it is complete. The last table may not be, and a table
that is missing may be yet to come. If their gaps would loosen or erase something, the file is refused.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kvguard.errors import IdentityError
from kvguard.policy.departures import Departures, digests_by_tenant, is_same
from kvguard.policy.keys import key_path
from kvguard.policy.policy import Policy
from kvguard.policy.reading import decode_loosely
from kvguard.policy.salvage import dotted_key, read_toml
from kvguard.policy.schema import CacheTable
from kvguard.policy.strictness import BUILT_IN, JWT_BUILT_IN, STRICTER
from kvguard.policy.tenants import Place, Tenant
from kvguard.policy.values import setting_path

END_LINE = "# end of policy"
"""As a file's last line, it says that nothing is missing."""

_INLINE_TABLE = re.compile(r"^([^\n=#{]+=)[ \t]*\{", re.MULTILINE)
_UNFINISHED_NUMBER = re.compile(r"([^=#]+=)[ \t]*[\d._+]+")
_FROM_THE_GROUP = frozenset({"epoch", *CacheTable.model_fields})


def is_plainly_cut(content: bytes, policy: Policy) -> bool:
    """Whether this is the start of the file in force, and stops inside a line or before any key's digest."""
    last = policy.content
    if not content or content == last or not last.startswith(content):
        return False
    text = decode_loosely(content)
    rest = decode_loosely(last)[len(text) :]
    if not text.endswith("\n") and rest.partition("\n")[0].strip():
        return True
    operated = any(caller.role in ("admin", "metrics") for caller, _ in policy.keys.values())
    return operated and "sha256:" not in text.lower()


def ends_with_end_line(text: str) -> bool:
    text = text.rstrip()
    return text[text.rfind("\n") + 1 :].strip() == END_LINE


def omissions(old: Policy, whole: Policy, departures: Departures, new: Policy) -> Iterator[str]:
    """One problem for each thing that `new` leaves out, where that would loosen `old` or erase something.

    `old` is the policy in force, and `whole` the last file that was accepted in full.
    """
    if ends_with_end_line(text := decode_loosely(new.content)):
        before = decode_loosely(whole.content)
        # If the file in force has an end line in its middle, `new` may have been cut just there.
        if text.count(END_LINE) > before.count(END_LINE) - ends_with_end_line(before):
            return
    tail = _Tail(text)
    for place, written in _open_tables(old, departures, new, tail):
        for setting in sorted(written.keys() - new.roster.written[place].keys()):
            if _matters(new, place, setting, written[setting]):
                yield _left_out((*place, setting), "write the value that you want")
    yield from _lost_expiry(old, new, tail)
    yield from _unfinished_number(old, new, tail)
    yield from _back_as_unlisted(old, whole, departures, new)


class _Tail:
    """A valid file's last header, and what follows it."""

    def __init__(self, text: str) -> None:
        self.header: Place = ()
        self.text = text
        for start, line in _headers_backwards(text):
            # A line of a long string may look like a header.
            if (header := dotted_key(line)) and read_toml(text[start:]) is not None:
                self.header, self.text = header, text[start:]
                break
        self._inline = {self.place_of(key) for key in _INLINE_TABLE.findall(self.text)}

    def place_of(self, key: str) -> Place:
        return (*self.header, *(dotted_key(f"{key}0") or ("",)))

    def may_continue(self, place: Place) -> bool:
        """Whether more text at the end of the file could still add to this table."""
        shared = min(len(place), len(self.header))
        return place[:shared] == self.header[:shared] and self._inline.isdisjoint((place, place[:1]))


def _headers_backwards(text: str) -> Iterator[tuple[int, str]]:
    """Each line that starts like a header, with its offset."""
    end = len(text)
    while end > 0:
        start = text.rfind("\n", 0, end) + 1
        if (line := text[start:end]).lstrip(" \t").startswith("["):
            yield start, line
        end = start - 1


def _open_tables(
    old: Policy, departures: Departures, new: Policy, tail: _Tail
) -> Iterator[tuple[Place, Mapping[str, Any]]]:
    """Each table that may be unfinished, with what it held before."""
    written, header = new.roster.written, tail.header
    # No place has more than two parts, so a header with two leaves no need to try every tenant's.
    near = (header[:1], header[:2]) if len(header) > 1 else (p for p in written if header in ((), p[:1]))
    places = [place for place in near if place in written and tail.may_continue(place)]
    missing = [(name,) for name in ("defaults", "limits") if not new.roster.written[name,]]
    missing += [] if new.roster.written["gateway",] or new.gateway.keys else [("gateway",)]
    # Without [jwt] no token is accepted, so there its settings are not missed.
    places = [place for place in places if place != ("guard",) and (place != ("jwt",) or new.jwt is not None)]
    names = {place[1] for place in places if place[0] == "tenants"}
    tenants = _Predecessors(old, departures, new, names) if names else None
    groups = {former.group: former.written for former in departures.shares.values()}
    for place in dict.fromkeys([*places, *missing]):
        if tenants is not None and place[0] == "tenants":
            yield place, tenants.written(new.tenants[place[1]])
        elif place in departures.tables:
            yield place, departures.tables[place][0]
        elif place in old.roster.written or place[0] == "plans":
            yield place, old.roster.written.get(place, {})
        elif place[1] in groups:
            yield place, groups[place[1]]
        else:
            # A new group continues the scopes that its members had.
            members = [old.tenants[name] for name in new.members(new.groups[place[1]]) if name in old.tenants]
            for scope in sorted({member.settings.scope for member in members}):
                yield place, {"scope": scope}


class _Predecessors:
    """Finds a tenant's earlier table, though a cut may have taken its id, or an edit its name or a key."""

    def __init__(self, old: Policy, departures: Departures, new: Policy, names: set[str]) -> None:
        """`written` can be asked about the tenants with these `names`."""
        self._old, self._new, self._former = old, new, departures.tenants
        self._digests = digests_by_tenant(new, names)
        sought = {identity for name in names for identity in (new.tenants[name].identity, f"unlisted/{name}")}
        self._names = {t.identity: name for name, t in old.tenants.items() if t.identity in sought}
        self._former_by_name = {former.tenant.name: former for former in self._former.values()}

    def written(self, tenant: Tenant) -> Mapping[str, Any]:
        old, digests = self._old, self._digests[tenant.name]
        names = [self._names.get(tenant.identity), self._names.get(f"unlisted/{tenant.name}")]
        names += [old.keys[digest][0].tenant for digest in sorted(digests) if digest in old.keys]
        if "id" not in self._new.roster.written["tenants", tenant.name] and tenant.name in old.tenants:
            names.append(tenant.name)
        if name := next(filter(None, names), None):
            return old.roster.written.get(("tenants", name), {})
        former = self._former.get(tenant.identity) or self._former_by_name.get(tenant.name)
        return former.written if former and is_same(former.digests, digests) else {}


def _matters(new: Policy, place: Place, setting: str, was: Any) -> bool:
    """Whether the value that `setting` falls back to allows more than `was`, or erases something."""
    written = new.roster.written
    if place == ("gateway",):
        if setting == "epoch":
            return was != 0 and any((new.unlisted_settings, *(t.external for t in new.tenants.values())))
        in_use = bool(new.gateway.keys or new.identity_hook)
        return in_use and setting not in ("unlisted_tenants", "identity_hook") and was != BUILT_IN[setting]
    if place == ("jwt",):
        if setting == "algorithms":
            return not set(JWT_BUILT_IN[setting]) <= set(was)
        return setting in ("user_claim", "plan_claim")
    if setting == "max_body_bytes":
        return False  # The built-in limit still bounds a body.
    if setting in _FROM_THE_GROUP and "group" in written[place]:
        return False
    if setting == "id":
        return was != place[1] or bool(written[place].get("external"))
    default = written["defaults",].get(setting, BUILT_IN[setting])
    plans: list[str | None] = [None]
    if place[0] == "tenants":
        tenant = new.tenants[place[1]]
        plans = [None, *new.roster.plans] if tenant.takes_plan else [tenant.plan]
    inherited = (default if plan is None else written["plans", plan].get(setting, default) for plan in plans)
    return any(_differs(setting, now, was) for now in inherited)


def _differs(setting: str, now: Any, was: Any) -> bool:
    if setting == "lora_adapters":
        return not set(now) <= set(was)
    if setting == "weight":
        return bool(now > was)
    # Leaving user scope always matters: even under request scope, a tenant's users share their ids.
    if setting in STRICTER and (setting, was) != ("scope", "user"):
        return bool(STRICTER[setting](now, was) != now)
    return bool(now != was)


def _lost_expiry(old: Policy, new: Policy, tail: _Tail) -> Iterator[str]:
    """The last key of a file that ends in [[keys]] tables may have lost its `expires`."""
    if not tail.header or not tail.header[-1].endswith("keys"):
        return
    listed = [digest for digest, (caller, _) in new.keys.items() if key_path(caller) == tail.header]
    for digest in listed[-1:]:
        if digest in old.keys and old.keys[digest][1] < new.keys[digest][1] == math.inf:
            yield _left_out((*tail.header, "expires"), "write a later time")


def _unfinished_number(old: Policy, new: Policy, tail: _Tail) -> Iterator[str]:
    """A budget that is cut after its first digits is a smaller budget, which would evict."""
    if found := _UNFINISHED_NUMBER.fullmatch(tail.text.rpartition("\n")[2]):
        *table, setting = tail.place_of(found[1])
        if setting in ("idle_ttl", "max_cached_tokens"):
            was = old.roster.written.get(tuple(table), {}).get(setting) or math.inf
            if new.roster.written[tuple(table)][setting] < was:
                place = setting_path((*table, setting))
                yield f"{place}: the file ends in this number and may be half written; end the line"


def _back_as_unlisted(old: Policy, whole: Policy, departures: Departures, new: Policy) -> Iterator[str]:
    """A tenant whose table is missing could be served as an unlisted one, without its own limits."""
    if new.unlisted_settings is None:
        return
    # Those that left while unlisted tenants were already served have had this check.
    former = [
        one.tenant
        for one in departures.tenants.values()
        if whole.unlisted_settings is None or one.tenant.name in whole.tenants
    ]
    for tenant in (*old.tenants.values(), *former):
        if tenant.name in new.roster.tenants:
            continue
        try:
            pairs = [(new.tenant(tenant.name), tenant)]
        except IdentityError:
            continue
        for plan in new.roster.plans:
            known = old.tenants.get(tenant.name) is tenant and plan in old.roster.plans
            pairs.append((new.tenant(tenant.name, plan), old.tenant(tenant.name, plan) if known else tenant))
        if any(_allows_more(unlisted, listed) for unlisted, listed in pairs):
            yield _left_out(("tenants", tenant.name), "refuse unlisted tenants, among whom it would be")


def _allows_more(tenant: Tenant, than: Tenant) -> bool:
    pairs = {name: (getattr(tenant, name), getattr(than, name)) for name in STRICTER if hasattr(tenant, name)}
    pairs["scope"] = tenant.settings.scope, than.settings.scope
    return than.has_users > tenant.has_users or any(
        STRICTER[name](now, was) != now for name, (now, was) in pairs.items()
    )


def _left_out(place: Place, remedy: str) -> str:
    return (
        f"{setting_path(place)}: is gone, and the file may be half written. If that is meant, "
        f'{remedy}, or end the file with the line "{END_LINE}"'
    )
