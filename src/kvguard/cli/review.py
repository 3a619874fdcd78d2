"""What would make a server refuse a policy that loads, as far as this machine can tell."""

import os
from collections.abc import Iterator
from pathlib import Path

from kvguard.cli.output import remark
from kvguard.errors import PolicyError
from kvguard.policy import Policy
from kvguard.policy.policy import load_without_secret


def review_edit(path: Path, mistakes: str | None = None) -> Policy | None:
    """Warn of what a server would refuse in an edited file. Returns the policy, if it loads."""
    if mistakes is not None:
        remark("warning: running servers take this change, but none will start until these are mended:")
        remark("\n".join(f"{path}: {line}" for line in mistakes.split("\n")))
        return None
    try:
        policy = load_without_secret(path)
    except PolicyError as error:
        _warn(str(error))
        return None
    review(policy)
    return policy


def review(policy: Policy) -> None:
    for cause in _causes(policy):
        _warn(cause)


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
