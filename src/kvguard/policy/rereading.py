"""Loads a changed file without reading again the tenants whose tables have not changed.

An excerpt of each version, without those tables, goes through the ordinary loader. The result is the last
policy, less its excerpt, plus the new one. Whatever casts doubt on that, and every error, leads to a full
load, so nothing here refuses a file.
"""

import contextlib
import dataclasses
import itertools

from kvguard.errors import PolicyError
from kvguard.policy import excerpts
from kvguard.policy.keys import index_keys
from kvguard.policy.parsing import parse
from kvguard.policy.policy import Policy, fingerprint_of
from kvguard.policy.reading import decode
from kvguard.policy.tenants import Roster, without


def reread(last: Policy, content: bytes) -> Policy:
    """As `Policy.from_bytes(content, last.path)`."""
    with contextlib.suppress(PolicyError, ValueError):
        if (policy := _from_changes(last, content, set())) is not None:
            return policy
    return Policy.from_bytes(content, last.path)


def _from_changes(last: Policy, content: bytes, also: set[str]) -> Policy | None:
    """The tenants in `also` are read again even if their tables have not changed."""
    if last.is_tightened or not excerpts.is_worthwhile(abs(len(last.content) - len(content)), len(content)):
        return None
    old_head, old_tables = excerpts.cut(decode(last.content))
    head, tables = excerpts.cut(decode(content))
    if not excerpts.is_worthwhile(len(head), len(content)):
        return None
    known = set(old_tables)
    # The last table is always read: the file may end inside it, and its header shows that tenants can follow.
    known.difference_update(tables[-1:])
    if wanted := also | {name for name in (last.anonymous_tenant, excerpts.anonymous_in(head)) if name}:
        known = {table for table in known if excerpts.name_in(table) not in wanted}
    is_skipped = [table in known and excerpts.is_plain(table) for table in tables]
    skipped = list(itertools.compress(tables, is_skipped))
    if not skipped or (old_read := _others(old_tables, skipped)) is None:
        return None
    read = [table for table, skip in zip(tables, is_skipped, strict=True) if not skip]
    old_excerpt, excerpt = excerpts.join(old_head, old_read), excerpts.join(head, read)
    if not excerpts.is_worthwhile(len(excerpt), len(content)):
        return None
    if not excerpts.stand_alone(old_head, old_read) or not excerpts.stand_alone(head, read):
        return None

    document = parse(f"{old_excerpt}\n")
    before, keys_before = Roster(document), index_keys(document)
    after = Policy.from_bytes(excerpt.encode(), last.path)
    if members := last.roster.in_changed_groups(after.roster) - before.tenants.keys():
        return None if also else _from_changes(last, content, members)
    roster = last.roster.with_part_replaced(before, after.roster, is_skipped)
    other_keys = without(last._keys, keys_before)
    if roster is None or not other_keys.keys().isdisjoint(after.keys):
        return None
    return dataclasses.replace(
        after,
        content=content,
        fingerprint=fingerprint_of(content, after.public_prefixes),
        roster=roster,
        _keys=after._keys | other_keys,
    )


def _others(tables: list[str], skipped: list[str]) -> list[str] | None:
    """What is left of `tables`. None unless they hold all of `skipped`, once each and in that order."""
    others, found = [], 0
    for table in tables:
        if found < len(skipped) and table == skipped[found]:
            found += 1
        else:
            others.append(table)
    return others if found == len(skipped) else None
