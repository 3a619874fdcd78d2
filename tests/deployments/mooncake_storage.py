"""Mooncake's store behind HiCache, with its real master. test_mooncake_store.py runs this file."""

import contextlib
import importlib.util
import json
import subprocess
import types
from pathlib import Path

import httpx
import pytest
from mooncake.store import MooncakeDistributedStore
from traffic import eventually, make_policy, prompt

from kvguard.testing import Faults, serve, tiny_model
from kvguard.testing.ports import free_port

PAGE = 16
PAGE_BYTES = PAGE * 2 * 2 * 2 * 64 * 4


@contextlib.contextmanager
def mooncake(folder):
    """Give the master's settings, and a client that holds the only segment, so that pages outlive servers."""
    program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    port, metrics = free_port(), free_port()
    with open(folder / "master.log", "w") as log:
        command = [program, f"--rpc_port={port}", f"--metrics_port={metrics}", "--rpc_thread_num=1"]
        master = subprocess.Popen(command, stdout=log, stderr=log)
    client, address = MooncakeDistributedStore(), f"127.0.0.1:{port}"
    try:
        eventually(lambda: client.setup("127.0.0.1", "P2PHANDSHAKE", 2**26, 2**22, "tcp", "", address) == 0)
        yield {"master_server_address": address, "master_metrics_port": metrics}, client
    finally:
        client.close()
        master.kill()
        master.wait()


def start(site, **settings):
    site.servers.close()
    config = site.config | {"protocol": "tcp", "local_hostname": "127.0.0.1", "global_segment_size": 0}
    config |= {"metadata_server": "P2PHANDSHAKE", "prefetch_threshold": PAGE} | settings
    flags = ("--page-size", str(PAGE), "--max-total-tokens", "512", "--skip-server-warmup")
    flags += ("--enable-hierarchical-cache", "--hicache-ratio", "4", "--hicache-storage-backend", "mooncake")
    flags += ("--hicache-storage-prefetch-policy", "wait_complete")
    flags += ("--hicache-storage-backend-extra-config", json.dumps(config))
    server = serve(tiny_model(), *flags, policy=site.policy.path, faults=True, timeout=200)
    site.server = site.servers.enter_context(server)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mooncake")
    tenants = {"acme": "", "globex": "", "purged": "", "brief": "", "fresh": 'scope = "request"'}
    policy = make_policy(folder, tenants)
    with mooncake(folder) as (config, client), contextlib.ExitStack() as servers:
        site = types.SimpleNamespace(config=config, client=client, policy=policy, servers=servers)
        start(site)
        yield site


def keys(site, kind=""):
    """The keys of pages, or of another kind of object, once the server's writes are done."""
    Faults(site.server).pool()
    url = f"http://127.0.0.1:{site.config['master_metrics_port']}/get_all_keys"
    listed = httpx.get(url, trust_env=False).text.splitlines()
    return {key for key in listed if key.rpartition("/")[0] == f"kvguard/{kind}".rstrip("/")}


def from_storage(site, tenant, tokens):
    """Empty the memory, send a prompt, check its answer, and return how many tokens the storage gave."""
    Faults(site.server).pool()
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    answer, fresh = (
        site.server.generate(site.policy.tenant_keys[name], tokens) for name in (tenant, "fresh")
    )
    assert answer["output_ids"] == fresh["output_ids"]
    return (answer["meta_info"].get("cached_tokens_details") or {}).get("storage", 0)


def stored(site, tenant, tokens):
    before = keys(site)
    assert from_storage(site, tenant, tokens) == 0
    new = keys(site) - before
    assert len(new) == len(tokens) // PAGE
    return new


def purge(site, tenant):
    receipt = site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": tenant}).raise_for_status()
    return receipt.json()["replicas"][0]["tiers"]["storage"]


def rejects(site):
    return site.server.get("/kvguard/status", site.policy.admin_key).json()["replicas"][0]["storage_rejects"]


def test_only_the_owner_hits_and_the_store_holds_only_ciphertext(site):
    tokens = prompt(1, 4 * PAGE + 1)
    acme, globex = stored(site, "acme", tokens), stored(site, "globex", tokens)
    assert from_storage(site, "acme", tokens) == 4 * PAGE
    pages = [site.client.get(key) for key in acme | globex]
    assert {len(page) for page in pages} == {PAGE_BYTES + 41}
    # The two tenants' KV is the same, so in the clear each block would be there twice.
    blocks = [page[at : at + 16] for page in pages for at in range(25, PAGE_BYTES, 16)]
    assert len(set(blocks)) == len(blocks)


@pytest.mark.parametrize("damage", ["flipped", "shorter", "longer", "a neighbour's"])
def test_a_damaged_page_is_a_miss_and_is_stored_again(site, damage):
    tokens, before = prompt(damage, PAGE + 1), rejects(site)
    (key,), (other,) = stored(site, "acme", tokens), stored(site, "globex", tokens)
    page = site.client.get(key)
    changed = {"flipped": page[:99] + bytes([page[99] ^ 1]) + page[100:], "shorter": page[:-1]}
    changed |= {"longer": page + b"x", "a neighbour's": site.client.get(other)}
    assert site.client.remove(key, True) == site.client.put(key, changed[damage]) == 0
    assert (from_storage(site, "acme", tokens), rejects(site)) == (0, before + 1)
    assert from_storage(site, "acme", tokens) == PAGE


def test_expired_pages_are_deleted(site):
    tokens, kept = prompt(3, 2 * PAGE + 1), keys(site)
    text = site.policy.path.read_text()
    site.policy.path.write_text(text.replace("[tenants.brief]\n", '[tenants.brief]\nidle_ttl = "3s"\n'))
    eventually(lambda: '"reload"' in (site.policy.path.parent / "events.jsonl").read_text())
    pages = stored(site, "brief", tokens)
    eventually(lambda: keys(site) == kept)
    assert pages.isdisjoint(kept) and from_storage(site, "brief", tokens) == 0
    eventually(lambda: keys(site) == kept)


def test_a_purge_deletes_and_outlasts_a_restart_even_if_the_pages_come_back(site):
    tokens = prompt(2, 2 * PAGE + 1)
    neighbours, pages = stored(site, "globex", tokens), stored(site, "purged", tokens)
    copies = {key: site.client.get(key) for key in pages}
    assert from_storage(site, "purged", tokens) == 2 * PAGE
    assert purge(site, "purged")["deleted"]
    assert keys(site).isdisjoint(pages) and keys(site) >= neighbours and len(keys(site, "purges")) == 1
    assert not any(site.client.put(key, page) for key, page in copies.items())

    start(site, master_metrics_port=free_port())  # so this server cannot list the pages
    assert (from_storage(site, "globex", tokens), from_storage(site, "purged", tokens)) == (2 * PAGE, 0)
    receipt = purge(site, "globex")
    assert not receipt["deleted"] and "could not be listed" in receipt["not_covered"]
    assert keys(site) >= neighbours and from_storage(site, "globex", tokens) == 0

    assert keys(site)
    site.server.post("/hicache/storage-backend/clear", site.policy.admin_key).raise_for_status()
    assert not keys(site) and len(keys(site, "purges")) == 2
