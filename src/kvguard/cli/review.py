"""What would make a server refuse a policy that loads, as far as this machine can tell."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kvguard.cli.output import remark
from kvguard.errors import PolicyError
from kvguard.policy import Policy, excerpts
from kvguard.policy.policy import load_without_secret, read_without_secret
from kvguard.policy.reading import decode, read_bytes


def review_edit(path: Path, mistakes: str | None = None, tenant: str | None = None) -> Policy | None:
    """Warn of what a server would refuse in an edited file.

    Returns the policy, if it loads. It may lack any tenant but `tenant`, since the edit has checked those.
    """
    if mistakes is not None:
        remark("warning: running servers take this change, but none will start until these are mended:")
        remark("\n".join(f"{path}: {line}" for line in mistakes.split("\n")))
        return None
    try:
        policy = _load_excerpt(path, tenant) or load_without_secret(path)
    except PolicyError as error:
        _warn(str(error))
        return None
    review(policy)
    return policy


def review(policy: Policy) -> None:
    for cause in _causes(policy):
        _warn(cause)


def _load_excerpt(path: Path, tenant: str | None) -> Policy | None:
    with contextlib.suppress(OSError, PolicyError, ValueError):
        head, tables = excerpts.cut(text := decode(read_bytes(path)))
        if not excerpts.is_worthwhile(len(head), len(text)):
            return None
        names = filter(None, (tenant, excerpts.anonymous_in(head)))
        starts = tuple(start for name in names for start in (f"{name}]", f'"{name}"]'))
        # A tenant's keys take one bracket, so only a table with more can have another header after it.
        kept = [
            table
            for table in tables
            if table.startswith(starts) or (table.count("[") > 1 and not excerpts.is_plain(table))
        ]
        if excerpts.is_worthwhile(sum(map(len, kept)), len(text)) and excerpts.stand_alone(head, kept):
            policy = read_without_secret(f"{excerpts.join(head, kept)}\n".encode(), path)
            if tenant is None or tenant in policy.tenants:
                return policy
    return None


def _warn(cause: str) -> None:
    remark(
        f"warning: a server on this machine would refuse the file, and take only what it tightens: {cause}"
    )


def _causes(policy: Policy) -> Iterator[str]:
    for setting, log in (("event_log", policy.event_log), ("usage_log", policy.usage_log)):
        if log is not None and (os.path.isdir(log) or not os.path.isdir(log.parent)):
            yield f"{setting}: {log} is no file in a folder that exists"
    if policy.identity_hook is None and policy.jwt is None:
        return
    # Imported late, since they bring the libraries for HTTP and tokens with them.
    from kvguard.serving.identity.hook import load_identity_hook
    from kvguard.serving.identity.key_sets import check_key_file

    for check in (load_identity_hook, check_key_file):
        try:
            check(policy)
        except PolicyError as error:
            yield str(error)
