"""Stored responses (G8). The engine keeps them in dictionaries by id, which these replace."""

from collections.abc import Iterator, MutableMapping

from kvguard.serving.fairness.large_requests import is_in_thread
from kvguard.serving.identity.context import tenant_context
from kvguard.serving.tenancy import Tenancy


class StoredResponses(MutableMapping[str, object]):
    """A dictionary that shows only the entries of the holder whose request is being served."""

    def __init__(self, tenancy: Tenancy, name: str) -> None:
        self._tenancy, self._name = tenancy, name

    def __getitem__(self, key: str) -> object:
        return self._own(create=False)[key]

    def __setitem__(self, key: str, value: object) -> None:
        self._own(create=True)[key] = value

    def __delitem__(self, key: str) -> None:
        del self._own(create=False)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._own(create=False))

    def __len__(self) -> int:
        return len(self._own(create=False))

    def _own(self, create: bool) -> dict[str, object]:
        if not is_in_thread():
            self._tenancy.follow_purges()
        context = tenant_context()
        # A request that ran through a purge must not put anything back.
        if context is None or context.tenant is None or context.purged:
            return {}
        stored = self._tenancy.stored_responses
        identity, place = context.tenant.identity, (context.holder, self._name)
        if create:
            self._tenancy.note_stored(identity)
            return stored.setdefault(identity, {}).setdefault(place, {})
        return stored.get(identity, {}).get(place, {})
