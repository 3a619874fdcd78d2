"""Holds the installed SGLang to the contract, so that a renamed name stops the start."""

from collections.abc import Iterable, Iterator

from kvguard.errors import UnguardedError
from kvguard.sglang.compiled import Body, body_of
from kvguard.sglang.contract import Name, Owner
from kvguard.sglang.versions import VERSION


def verify(owners: Iterable[Owner]) -> None:
    """Raise UnguardedError, with every name that this SGLang does not have as the contract lists it."""
    names = [name for owner in owners for name in owner.names if name.applies]
    modules = dict.fromkeys(name.owner.partition(":")[0] for name in names)
    callers = [body for module in modules if (body := body_of(module))]
    if faults := [fault for name in names for fault in _faults(name, body_of(name.owner), callers)]:
        raise UnguardedError(
            f"SGLang {VERSION} lacks what kvguard relies on, so a guard would be off: {', '.join(faults)}. "
            "Install a tested SGLang, or adapt kvguard and its list in kvguard/sglang/contract.py"
        )


def _faults(name: Name, body: Body | None, callers: list[Body]) -> Iterator[str]:
    if body is None:
        yield str(name)
    elif name.use == "mentions":
        if not body.uses(name.name) and name.name not in body.strings:
            yield str(name)
    elif name.use in ("hooks", "overrides") or name.keywords:
        # Only a `def` will do. After `old = new`, SGLang calls `new`, which kvguard has not replaced.
        if (parameters := body.parameters(name.name)) is None:
            yield str(name)
            return
        yield from (f"{name}({keyword})" for keyword in name.keywords if keyword not in parameters)
        if not name.name.startswith("__") and not any(each.uses(name.name) for each in (body, *callers)):
            yield f"{name} (which nothing calls)"
    elif not body.defines(name.name):
        yield str(name)
