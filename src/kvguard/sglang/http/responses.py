"""Stored responses. SGLang keeps them in dictionaries by id; here each holder sees its own."""

import functools
from collections.abc import Iterator, MutableMapping
from typing import Any

from kvguard.errors import UnguardedError
from kvguard.sglang.http.identity import tenant_visit
from kvguard.sglang.http.state import Front
from kvguard.sglang.http.threads import is_in_thread
from kvguard.sglang.versions import RESPONSE_STORES


class HeldStore(MutableMapping[str, Any]):
    def __init__(self, front: Front, name: str) -> None:
        self._front, self._name = front, name

    def __getitem__(self, key: str) -> Any:
        return self._own(create=False)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._own(create=True)[key] = value

    def __delitem__(self, key: str) -> None:
        del self._own(create=False)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._own(create=False))

    def __len__(self) -> int:
        return len(self._own(create=False))

    def _own(self, create: bool) -> dict[str, Any]:
        if not is_in_thread():
            self._front.follow_purges()
        visit = tenant_visit()
        # A request that ran through a purge must not put anything back.
        if visit is None or visit.tenant is None or visit.purged:
            return {}
        identity, place = visit.tenant.identity, (visit.holder, self._name)
        if create:
            return self._front.shelves.setdefault(identity, {}).setdefault(place, {})
        return self._front.shelves.get(identity, {}).get(place, {})


def guard_responses(front: Front, serving: Any) -> None:
    for name in RESPONSE_STORES:
        if getattr(serving, name, None) != {}:
            raise UnguardedError(f"SGLang's {name} is not the empty dictionary that kvguard replaces")
        setattr(serving, name, HeldStore(front, name))
    serving._run_background_request = functools.partial(
        _run_in_background, serving._run_background_request, serving
    )


async def _run_in_background(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang marks a failed background response without saying why, and expects it still to be stored."""
    visit = tenant_visit()
    try:
        await original(request, *args, **kwargs)
    except AssertionError:
        if visit is None or visit.refusal is None:
            raise
    if visit and visit.refusal and (stored := serving.response_store.get(request.request_id)):
        stored.error = {"code": "server_error", "message": str(visit.refusal)}
