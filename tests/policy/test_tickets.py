import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvguard import TicketError
from kvguard.policy import Keyring

KEYRING = Keyring(bytes(range(32)))
NAMESPACE = KEYRING.derive("acme", "tenant/0/acme", "tenant")
TICKET = KEYRING.issue_ticket(NAMESPACE)


def assert_refused(ticket: object) -> None:
    with pytest.raises(TicketError, match=r"^the request has no valid kvguard ticket$"):
        KEYRING.open_ticket(ticket)


@given(st.text(st.characters(), max_size=128), st.sampled_from(["tenant", "user", "request"]))
def test_a_ticket_carries_its_whole_namespace(name, scope):
    namespace = KEYRING.derive(name, f"unlisted/0/{name}", scope)
    ticket = KEYRING.issue_ticket(namespace)
    assert ticket.isascii()
    assert KEYRING.open_ticket(ticket) == namespace


def test_the_longest_names_and_the_servers_own_namespaces_fit_a_ticket():
    name = "\U0001f600" * 128
    longest = KEYRING.derive(name, f"unlisted/{2**63 - 1}/{name}", "request")
    for namespace in (longest, KEYRING.system_namespace(), KEYRING.public_namespace()):
        assert KEYRING.open_ticket(KEYRING.issue_ticket(namespace)) == namespace


def test_a_ticket_with_any_character_changed_dropped_or_added_is_refused():
    for index, character in enumerate(TICKET):
        for replacement in {"0", "1", ".", " ", "", character.upper(), character * 2} - {character}:
            assert_refused(TICKET[:index] + replacement + TICKET[index + 1 :])
        assert_refused(TICKET[:index])


@pytest.mark.parametrize(
    "change", [{"tenant": "b"}, {"share": "b"}, {"scope": "user"}, {"salt": "00" * 32}, {"owner": 1}], ids=str
)
def test_a_tickets_mac_does_not_vouch_for_other_fields(change):
    body = KEYRING.issue_ticket(dataclasses.replace(NAMESPACE, **change)).rpartition(".")[0]
    assert_refused(f"{body}.{TICKET.rpartition('.')[2]}")


def test_a_ticket_from_another_secret_is_refused():
    assert_refused(Keyring(bytes(32)).issue_ticket(NAMESPACE))


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
RESHUFFLED = st.lists(st.sampled_from(TICKET.split(".")), max_size=9).map(".".join).filter(TICKET.__ne__)


@given(ANYTHING | RESHUFFLED | st.sampled_from([TICKET.encode(), [TICKET], NAMESPACE, TICKET * 1000]))
def test_fuzzed_tickets_raise_only_ticket_errors(ticket):
    assert_refused(ticket)


def test_handles_differ_by_holder_kind_and_id():
    triples = [("a", "b", "c"), ("ab", "", "c"), ("a", "", "bc"), ("b", "a", "c"), ("a", "b", "\ud800")]
    handles = {KEYRING.handle(*triple) for triple in triples}
    assert len(handles) == len(triples)
    assert {len(bytes.fromhex(handle)) for handle in handles} == {16}
