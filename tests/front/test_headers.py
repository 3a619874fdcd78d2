import asyncio
import json
import os
import subprocess
import sys
import tracemalloc
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvguard.policy import Policy
from kvguard.serving.asgi.middleware import Middleware
from kvguard.serving.identity.context import Principal
from kvguard.serving.identity.handles import Handles
from kvguard.serving.identity.headers import read_credentials
from kvguard.serving.refusals import Dialect, Refusal
from kvguard.serving.routes import ROUTES
from kvguard.serving.tenancy import Tenancy

NAMES = [b"authorization", b"x-api-key", b"x-tenant-id", b"x-user-id"]


@pytest.fixture(scope="module")
def folder(new_site):
    site = new_site()
    del site.document["gateway"]["identity_hook"]
    site.document["gateway"]["unlisted_tenants"] = "defaults"
    site.save()
    return site


@pytest.fixture(scope="module")
def tenancy(folder):
    return Tenancy(None, Policy.load(folder.path))


@pytest.fixture(scope="module")
def middleware(tenancy):
    """Alone, with nothing behind it: whatever got past it would raise."""
    return Middleware(None, tenancy, None, None)


@pytest.mark.parametrize(
    "headers",
    [
        [(b"authorization", b"Bearer k")],
        [(b"authorization", b" bEaReR   k\t")],
        [(b"x-api-key", b"k")],
        [(b"x-api-key", b"k"), (b"authorization", b"Bearer k")],
        [(b"x-api-key", b"k"), (b"authorization", b"Basic cHJveHk=")],
    ],
)
def test_a_key_is_read_as_clients_send_it(headers):
    assert read_credentials(headers).key == "k"


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ([(b"x-tenant-id", b"secret"), (b"x-tenant-id", b"b")], "X-Tenant-Id was sent more than once"),
        ([(b"x-user-id", b"secret\xff")], "X-User-Id is not UTF-8"),
        ([(b"x-api-key", b"secret" * 3000)], "16,384 bytes"),
    ],
)
def test_a_header_with_two_readings_is_refused(headers, cause):
    with pytest.raises(Refusal, match=cause) as refused:
        read_credentials(headers)
    assert "secret" not in str(refused.value)


@settings(max_examples=settings().max_examples * 10)
@given(data=st.data())
def test_any_headers_give_a_refusal_or_the_tenant_that_the_key_allows(folder, middleware, data):
    keys = [folder.keys[who].encode() for who in ("acme", "peruser", "gateway", "admin")]
    noise = st.binary(max_size=12) | st.text(max_size=12).map(str.encode)
    key = st.tuples(st.sampled_from([b"", b"Bearer "]), st.sampled_from(keys), st.just(b"") | noise).map(
        b"".join
    )
    value = key | noise | st.sampled_from([b"globex", b"kvguard/system", b"a" * 2000])
    headers = data.draw(st.lists(st.tuples(st.sampled_from(NAMES), value), max_size=3))
    headers += data.draw(st.sampled_from([[], *([(b"x-api-key", key)] for key in keys)]))
    try:
        context = asyncio.run(
            middleware.open_context({"method": "POST", "headers": headers}, ROUTES["/generate"])
        )
    except Refusal as refusal:
        assert refusal.status_code in (400, 401, 403)
        assert all(json.loads(refusal.body(dialect)) for dialect in get_args(Dialect))
        assert "kvg_" not in str(refusal)
    else:
        assert any(context.key.encode() in value for _, value in headers)
        assert context.key in (folder.keys["gateway"], folder.keys.get(context.tenant.name))
        assert not context.tenant.name.startswith("kvguard/")


KEY_TO_TICKET = """
import asyncio, os, sys
from kvguard import Policy
from kvguard.serving.identity.callers import identify, look_up
from kvguard.serving.identity.tickets import Tickets
from kvguard.serving.routes import find_route

policy, headers = Policy.load(sys.argv[1]), [(b"x-api-key", os.environb[b"KEY"])]
context = look_up(policy, asyncio.run(identify(policy, find_route("POST", "/generate"), headers)))
_, ticket = Tickets(policy).issue(context.tenant, context.user, None)
print(ticket, *{"torch", "sglang", "kvguard.serving.tenancy"} & set(sys.modules))
"""


def test_a_key_gives_its_ticket_with_a_policy_and_no_server(folder):
    command = [sys.executable, "-c", KEY_TO_TICKET, folder.path]
    printed = subprocess.check_output(command, env=os.environ | {"KEY": folder.keys["acme"]}, text=True)
    ticket, *needless_modules = printed.split()
    policy = Policy.load(folder.path)
    assert (policy.keyring.open_ticket(ticket), needless_modules) == (policy.namespace("acme"), [])


def test_a_websocket_is_closed_even_to_a_tenant(folder, middleware):
    sent = []

    async def send(message):
        sent.append(message)

    headers = [(b"x-api-key", folder.keys["acme"].encode())]
    asyncio.run(middleware({"type": "websocket", "path": "/v1/realtime", "headers": headers}, None, send))
    assert sent == [{"type": "websocket.close", "code": 1008}]


def test_a_flood_of_refusals_is_counted_in_full_and_logged_in_part(folder, tenancy):
    before = len(folder.events())
    for _ in range(2000):
        tenancy.usage.refused(Refusal("no_key", ""), None, "/generate", None)
    tenancy.usage.refused(Refusal("bad_header", ""), None, "/generate", None)
    assert tenancy.usage.counts["refusals", "no_key"] == 2000
    assert len(folder.events()) - before < 200
    assert folder.events()[-1]["reason"] == "bad_header"


def test_distinct_users_and_tenants_leave_nothing_behind(tenancy):
    def serve(numbers):
        for number in numbers:
            for principal in (Principal("peruser", str(number)), Principal(f"unlisted-{number}")):
                tenancy.limits.give_back(tenancy.limits.take(tenancy.open(principal).tenant, 1, []))

    serve(range(100))
    tracemalloc.start()
    try:
        serve(range(100, 5000))
        assert tracemalloc.get_traced_memory()[0] < 4900 * sys.getsizeof("") / 4
    finally:
        tracemalloc.stop()


@given(room=st.integers(0, 2**63 - 1))
def test_two_servers_agree_on_a_room_within_one_namespace_only(folder, tenancy, room):
    def keyed(server, tenant, user=None, salt=None):
        return Handles(server.policy.keyring, server.open(Principal(tenant, user))).room(room, salt)

    callers = [
        ("acme",),
        ("globex",),
        ("brief",),
        ("acme", None, "s"),
        ("peruser", "ann"),
        ("peruser", "bob"),
    ]
    rooms = [keyed(tenancy, *caller) for caller in callers]
    peer = Tenancy(None, Policy.load(folder.path))
    assert rooms == [keyed(peer, *caller) for caller in callers]
    assert len(set(rooms)) == len(rooms)
    assert all(0 <= found < 2**63 and found % n == room % n for found in rooms for n in (2, 3, 8, 10, 64))


def test_request_scope_never_gets_a_remembered_namespace(tenancy):
    def salts(name):
        return {tenancy.tickets.issue(tenancy.policy.tenant(name), None, None)[0] for _ in range(3)}

    assert (len(salts("acme")), len(salts("brief"))) == (1, 3)
