"""Sets aside, for an edit, the tenants' tables that are valid if an earlier one is.

Two tables look alike if their text differs only in the name, the id and the digests, and `_TABLE` admits only
valid ones of those. So the first of each kind stays in the excerpt and is checked for all. What remains to
be checked of the others is their number, and that no name, id or digest occurs twice.
"""

import re
from dataclasses import dataclass
from typing import Self

from kvguard.policy import excerpts, schema
from kvguard.policy.keys import index_keys, key_digest
from kvguard.policy.values import fold

_DIGEST = r'"sha256:[0-9a-f]{64}"'
_OTHER_LINES = r"(?:\n(?:(?!id |keys )[a-z_]++ = .*+|\#.*+|(?=\n)))*+"
# It matches once at every cut, with empty groups if the table has another form or is the last. A name or an
# id is too short to be a digest, which a revocation would have to find.
_TABLE = re.compile(
    rf"""\n\[tenants\.(?:
        ([\w-]{{1,63}}+|"[\w.@-]{{1,63}}+")\]
        (?:\nid\ =\ "([\w-]{{1,63}}+)")?+
        ((?-x:{_OTHER_LINES}))
        \nkeys\ =\ \[((?:{_DIGEST}(?:,\ {_DIGEST})*+)?+)\]
        ((?-x:{_OTHER_LINES}))
        (?=\n\[tenants\.)
    )?""",
    re.ASCII | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Lookalikes:
    excerpt: str
    """The file without them."""
    _runs: dict[str, list[str]]
    """By a header line of the excerpt, the tables that stood just before it."""
    _folded_names: set[str]
    _ids: set[str]
    _digests: set[str]

    @classmethod
    def find(cls, text: str, tenant: str | None, digest_start: str | None) -> Self | None:
        """None if no table can be set aside. Those of this tenant and of such a key never are."""
        head, tables = excerpts.cut(text)
        # A key in clear counts as its digest, which a revocation would have to find.
        if "kvg_" in text or not excerpts.is_worthwhile(len(head), len(text)):
            return None
        wanted = {fold(name) for name in (tenant, excerpts.anonymous_in(head)) if name is not None}
        kinds: set[tuple[bool, str, str]] = set()
        kept, names, ids, key_lists = [], [], [], []
        runs: dict[str, list[str]] = {}
        run: list[str] = []
        for table, (written, id, above, keys, below) in zip(tables, _TABLE.findall(text), strict=True):
            name, kind = written.strip('"'), (not id, above, below)
            folded = name.lower()
            if name and folded not in wanted and (digest_start is None or digest_start not in keys):
                if kind in kinds:
                    run.append(table)
                    names.append(folded)
                    ids.append(id or name)
                    key_lists.append(keys)
                    continue
                if excerpts.is_plain(table):
                    kinds.add(kind)
            if run:
                # The last of a run stays, to mark its place and to keep the comments above the next table.
                kept.append(run.pop())
                del names[-1], ids[-1], key_lists[-1]
                runs[_header_of(kept[-1])], run = run, []
            kept.append(table)
        digests = "".join(filter(None, key_lists)).replace(", ", "")[1:-1].split('""')
        found = cls(excerpts.join(head, kept), runs, set(names), set(ids), set(digests))
        usable = (
            0 < len(names) == len(found._folded_names) == len(found._ids)
            and len(digests) == len(found._digests)
            and key_digest("") not in found._digests
            and excerpts.is_worthwhile(len(found.excerpt), len(text))
            and excerpts.stand_alone(head, kept)
        )
        return found if usable else None

    def fit(self, document: schema.Document) -> bool:
        """Whether a valid excerpt is still valid with them."""
        return (
            len(document.tenants) + len(self._ids) <= schema.MAX_TENANTS
            and self._folded_names.isdisjoint(map(fold, (*document.tenants, *document.groups)))
            and self._ids.isdisjoint(table.id or name for name, table in document.tenants.items())
            and self._digests.isdisjoint(index_keys(document))
        )

    def put_back(self, edited: str) -> str | None:
        """The whole file, given the edited excerpt. None if a place that they had is gone."""
        head, kept = excerpts.cut(edited)
        runs, tables = dict(self._runs), []
        for table in kept:
            tables += [*runs.pop(_header_of(table), ()), table]
        return excerpts.join(head, tables) if not runs and excerpts.stand_alone(head, kept) else None


def _header_of(table: str) -> str:
    return table.partition("\n")[0]
