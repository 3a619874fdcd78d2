"""HiCache on SGLang's real pools, controller and file backend, with no model, so that a test can put a fault
between any two calls. Also the stored format, and what is refused.
"""

import functools
import hashlib
import hmac
import json
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kvguard import Policy
from kvguard.errors import UnguardedError
from kvguard.policy import CacheSettings
from kvguard.testing.harness import Harness

# isort: split
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InitLoadBackParams
from sglang.srt.runtime_context import get_context, get_parallel

from kvguard.pages.host_scrubber import HostScrubber
from kvguard.sglang import backend
from kvguard.sglang.cpu import host_pools
from kvguard.sglang.features import hicache
from kvguard.sglang.features.hicache.host_pool import HostPool
from kvguard.sglang.features.hicache.radix_cache import TieredRadixCache
from kvguard.sglang.features.hicache.storage import context_of
from kvguard.sglang.features.hicache.tiers import Tiers
from kvguard.sglang.versions import IS_1_0
from kvguard.testing.host_faults import host_census
from kvguard_kernels.tags import Kind

pytestmark = pytest.mark.long

FORMAT1 = Path(__file__).parents[1] / "policy" / "format1"
POLICY_TEXT = b'version = 1\nsecret_file = "policy.secret"\n[tenants.acme]\nkeys = ["sha256:%s"]\n' % (
    b"5e" * 32
)
POLICY = Policy.from_bytes(POLICY_TEXT, FORMAT1 / "kvguard.toml")
ACME = POLICY.namespace("acme")
CHECKING = Policy.from_bytes(POLICY_TEXT + b"[guard]\ncheck_bytes = true\n", POLICY.path)
MODEL = {"model_path": "org/model", "weight_version": "default", "dtype": "auto"}
PAGE = 4
PROMPT = list(range(100, 117))
MARK = 3.0
both_write_policies = pytest.mark.parametrize("write", ["write_through", "write_back"])


class TieredHarness(Harness):
    def forward(self, req, slots):
        for buffer in self.buffers:
            buffer[slots] = MARK

    def drain(self) -> None:
        cache, deadline = self.cache, time.monotonic() + 30
        cache.check_hicache_events()
        while cache.ongoing_write_through or cache.ongoing_backup or cache.ongoing_prefetch:
            assert time.monotonic() < deadline
            time.sleep(0.001)
            if self.guard is not None:
                self.guard.last_step = next(self._numbers)  # as if a further forward had been launched
            cache.check_hicache_events()

    def demote(self) -> None:
        self.drain()
        self.cache.evict(EvictParams(num_tokens=1 << 20))
        self.drain()
        self.between_steps()

    def prefetch(self, req) -> None:
        self.cache.asking[req.cache_request_handle] = req
        tokens = req.origin_input_ids
        self.cache.prefetch_from_storage(
            *(req.cache_request_handle, self.cache.root_node.id, tokens),
            matched_prefix_tokens=tokens[:0],
            cache_salt=req.cache_salt,
        )

    def load(self, namespace=ACME) -> int:
        """Return the hit from any tier, after checking the bytes that came."""
        req = self.read(namespace)
        assert (req.read_marks, req.kvguard.incident) == (True, None)
        return req.cached_tokens

    def read(self, namespace=ACME):
        req = self.request(namespace, PROMPT)
        self.prefetch(req)
        self.drain()
        req.init_next_round_input(self.cache)
        if req.host_hit_length:
            params = InitLoadBackParams(req.best_match_node, req.host_hit_length, req=req)
            self.cache.init_load_back(params)
            self.cache.ready_to_load_host_cache()
            self.drain()
        slots = self.prefill(req)
        req.read_marks = all((b[self.row(req)[: req.cached_tokens]] == MARK).all() for b in self.buffers)
        self.gate(req, slots)
        if self.guard is not None:
            self.runtime.settle_result(self.guard.last_step)
        self.retract(req)
        return req


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def start(stored, monkeypatch, request):
    host_pools.install()

    def build(arguments, params, cache_class):
        ranks = {"tp_rank": 0, "pp_rank": 0, "attn_dcp_rank": 0}
        override = get_context().override_server_args(**arguments)
        server_args = override.install()
        request.addfinalizer(override.restore)
        with get_parallel().override(**ranks):
            cache = cache_class(params)
            cache.init_hicache(server_args, params)
        request.addfinalizer(cache.shutdown)
        return cache

    def start(
        write="write_through",
        layout="layer_first",
        storage="file",
        config=None,
        model=MODEL,
        policy=POLICY,
        **harness,
    ):
        arguments = {
            "device": "cpu",
            "served_model_name": "model",
            "enable_hierarchical_cache": True,
            "hicache_ratio": 2.0,
            "hicache_io_backend": "direct",
            "hicache_mem_layout": layout,
            "hicache_write_policy": write,
            "hicache_storage_backend": storage,
            "hicache_storage_backend_extra_config": json.dumps(
                {"prefetch_threshold": PAGE, **(config or {})}
            ),
        }
        assemble = backend.assemble

        def tiered(*parts):
            runtime = assemble(*parts, functools.partial(build, arguments), TieredRadixCache)
            hicache.install(runtime, model.get)
            return runtime

        with monkeypatch.context() as patch:
            patch.setattr(backend, "assemble", tiered)
            return TieredHarness(policy, page_size=PAGE, **harness)

    return start


def assert_nothing_is_kept(harness, stored):
    harness.demote()
    assert harness.load() == 0
    assert not list(stored.glob("*.bin"))
    assert host_census(harness.cache) == {"host_cached": 0, "host_lost": 0, "host_residue": 0}


@both_write_policies
@pytest.mark.parametrize("mla", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("policy", [POLICY, CHECKING], ids=["tags", "bytes too"])
def test_pages_come_back_whole_from_the_host_and_from_storage(start, stored, write, mla, dtype, policy):
    harness = start(write, mla=mla, dtype=dtype, policy=policy)
    harness.serve(ACME, PROMPT)
    harness.demote()
    assert harness.load() == 16
    assert len(list(stored.iterdir())) == 4
    harness.flush()
    assert host_census(harness.cache) == {"host_cached": 0, "host_lost": 0, "host_residue": 0}
    assert harness.load() == 16
    assert not harness.guard.incidents.counts.total()


def test_a_selective_write_through_stores_what_is_used_twice(start, stored):
    harness = start("write_through_selective")
    for files in (0, 4):
        harness.serve(ACME, PROMPT)
        harness.drain()
        assert len(list(stored.iterdir())) == files


def test_without_page_checks_tenants_stay_apart_and_the_host_is_zeroed(start):
    harness = start(policy=Policy.from_bytes(POLICY_TEXT + b"[guard]\ncheck_pages = false\n", POLICY.path))
    harness.serve(ACME, PROMPT)
    harness.demote()
    assert harness.load(POLICY.namespace("acme", cache_salt="other")) == 0
    assert harness.load() == 16
    harness.cache.purge([ACME.share])
    assert host_census(harness.cache) == {"host_cached": 0, "host_lost": 0, "host_residue": 0}
    assert harness.load() == 0


@both_write_policies
def test_a_page_that_went_to_another_tenant_before_the_copy_ran_never_comes_back(start, stored, write):
    harness = start(write)
    harness.serve(ACME, PROMPT)
    page = harness.cache.all_values_flatten()[:1] // PAGE
    harness.allocator.free_page_ids(page)
    for buffer in harness.buffers:
        buffer[page * PAGE] = -MARK
    assert_nothing_is_kept(harness, stored)
    assert harness.guard.incidents.counts["stale_entry"] == 1


@both_write_policies
@pytest.mark.parametrize("flagged", [True, False])
def test_a_copy_that_ends_before_fused_attention_s_verdict_is_read(start, stored, write, flagged):
    harness = start(write)
    req = harness.request(ACME, PROMPT)
    slots = harness.prefill(req)
    harness.guard.ledger.fused = True
    harness.gate(req, slots)
    harness.forward(req, slots)
    harness.guard.ledger.flags[req.kv.req_pool_idx] = flagged * (Kind.OWNER << 32 | 1)
    harness.finish(req)
    if flagged:
        assert_nothing_is_kept(harness, stored)
    else:
        harness.demote()
        assert harness.load() == 16


@both_write_policies
@pytest.mark.parametrize("policy", [POLICY, CHECKING], ids=["control", "check_bytes"])
def test_a_page_whose_bytes_changed_on_the_device_reaches_no_other_tier(start, stored, write, policy):
    harness = start(write, policy=policy)
    harness.serve(ACME, PROMPT)
    harness.buffers[-1][harness.cache.all_values_flatten()[5]].view(torch.uint8).flatten()[0] ^= 1
    if policy is CHECKING:
        assert_nothing_is_kept(harness, stored)
        assert harness.guard.incidents.counts.total() == 1
    else:
        harness.demote()
        assert not harness.read().read_marks


@both_write_policies
@pytest.mark.parametrize("from_storage", [False, True])
def test_a_bit_that_flips_on_the_host_ends_its_reader_and_is_a_miss_afterwards(start, write, from_storage):
    harness = start(write, storage="file" if from_storage else None, policy=CHECKING)
    harness.serve(ACME, PROMPT)
    harness.demote()
    if from_storage:
        harness.flush()
        assert harness.load() == 16
        harness.demote()
    [node] = harness.cache.root_node.children.values()
    host = harness.cache.tree_core.tiers.host.pool.kv_buffer
    host[-1, -1, node.component_data[0].host_value[5]].view(torch.uint8).flatten()[0] ^= 1
    reader = harness.read()
    assert not reader.read_marks and reader.kvguard.incident is not None
    assert +harness.guard.incidents.counts == {"bytes": 1}
    harness.between_steps()
    assert harness.load() == 16 * from_storage


def test_a_backup_is_confirmed_only_once_that_needs_no_wait_for_the_newest_forward(start, stored):
    harness = start()
    harness.serve(ACME, PROMPT)
    for _ in range(20):
        harness.cache.check_hicache_events()
    assert not harness.cache.cache_controller.ack_write_queue
    assert (harness.cache.evictable_size(), list(stored.iterdir())) == (0, [])
    harness.runtime.settle_result(harness.guard.last_step)
    harness.cache.check_hicache_events()
    assert not harness.cache.ongoing_write_through


def test_host_pages_are_zeroed_on_another_thread_and_not_handed_out_before(start, monkeypatch):
    harness, may_zero, zero = start(storage=None), threading.Event(), HostScrubber._zero
    monkeypatch.setattr(HostScrubber, "_zero", lambda *args: may_zero.wait(60) and zero(*args))
    harness.serve(ACME, PROMPT)
    harness.drain()
    pool = harness.cache.tree_core.tiers.host.pool
    harness.cache.purge([ACME.share])
    assert pool.available_size() == pool.size and pool.kv_buffer.any()
    assert pool.alloc(pool.size - 16) is not None  # these were never used, so they wait for nothing
    with ThreadPoolExecutor(1) as thread:
        reuse = thread.submit(lambda: pool.kv_buffer[:, :, pool.alloc(16)].any())
        with pytest.raises(TimeoutError):
            reuse.result(0.3)
        may_zero.set()
        assert not reuse.result()


def test_a_full_host_pool_evicts_ahead_of_need(start):
    harness = start(storage=None)
    pool = harness.cache.tree_core.tiers.host.pool
    for first in range(1000, 1000 + pool.size // PAGE + 8):
        harness.serve(ACME, [first] * (PAGE + 1))
        harness.drain()
    assert 0 < pool.page_num // 32 == pool.available_size() // PAGE


def test_the_host_copy_of_a_stale_node_is_zeroed(start):
    harness = start(storage=None)
    harness.serve(ACME, PROMPT)
    harness.drain()
    assert host_census(harness.cache)["host_cached"] == 4
    harness.allocator.free_page_ids(harness.cache.all_values_flatten()[:1] // PAGE)
    harness.between_steps()
    assert host_census(harness.cache) == {"host_cached": 0, "host_lost": 0, "host_residue": 0}


def test_a_public_prefix_whose_host_copy_is_wrong_is_computed_again(start):
    harness = start(storage=None, public=[PROMPT[:8]])
    [node] = harness.cache.root_node.children.values()
    if IS_1_0:
        harness.cache.flush_pending_backups()
    node.component_data[0].host_value += 5 * PAGE
    harness.drain()
    assert harness.guard.incidents.counts["stale_entry"] == 1
    assert not harness.cache.pins.ready
    harness.between_steps()
    assert harness.serve(ACME, PROMPT) == 8


@pytest.mark.parametrize("state", ["ongoing_write_through", *(["queued_backups"] if IS_1_0 else [])])
def test_a_purge_during_a_backup_keeps_it_from_storage(start, stored, state):
    harness = start()
    harness.serve(ACME, PROMPT)
    if IS_1_0 and state == "ongoing_write_through":
        harness.cache.flush_pending_backups()
    assert getattr(harness.cache, state)
    harness.cache.purge([ACME.share])
    assert_nothing_is_kept(harness, stored)


def test_a_prefetch_that_a_purge_overtakes_leaves_nothing_on_the_host(start):
    harness = start()
    harness.serve(ACME, PROMPT)
    harness.drain()
    harness.flush()
    harness.prefetch(harness.request(ACME, PROMPT))
    controller, deadline = harness.cache.cache_controller, time.monotonic() + 30
    while controller.prefetch_hit_queue.empty():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    harness.cache.check_hicache_events()
    while controller.ack_prefetch_queue.empty():  # the pages are read, but not in the tree yet
        assert time.monotonic() < deadline
        time.sleep(0.001)
    harness.cache.purge([ACME.share])
    harness.drain()
    assert host_census(harness.cache)["host_cached"] == 4
    harness.between_steps()
    assert host_census(harness.cache) == {"host_cached": 0, "host_lost": 0, "host_residue": 0}


def test_loaded_pages_count_towards_the_reservation_and_copied_ones_towards_the_cap(start):
    harness = start(shares={ACME.share: CacheSettings(reserved_tokens=16, max_cached_tokens=16)})
    harness.serve(ACME, PROMPT)
    harness.serve(ACME, PROMPT[::-1])
    harness.drain()
    assert harness.cache.shares.resident[ACME.share].cached == 16
    harness.flush()
    assert harness.load() == 16
    assert harness.cache.shares.held_back == harness.cache.protected_size() == 16


@pytest.mark.parametrize(
    ("mla", "layout"),
    [
        *(
            (mla, layout)
            for mla in (False, True)
            for layout in ("layer_first", "page_first", "page_first_direct")
        ),
        (False, "page_head"),
    ],
)
def test_a_free_zeroes_its_own_host_pages_and_no_other(start, mla, layout):
    tiers = start(layout=layout, mla=mla, storage=None).cache.tree_core.tiers
    pool = tiers.host.pool
    slots = pool.alloc(5 * PAGE)
    pool.kv_buffer.fill_(MARK)
    pool.free(torch.cat([slots[PAGE : 2 * PAGE], slots[3 * PAGE : 4 * PAGE]]))
    tiers.wait_for_scrubs()
    values = [pool.get_data_page(slot).unique().tolist() for slot in slots[::PAGE].tolist()]
    assert values == [[MARK], [0], [MARK], [0], [MARK]]


CONTEXT = (
    b'{"dtype":"auto","json_model_override_args":null,"kv_dtype":"bfloat16","layout":"layer_first",'
    b'"model_path":"org/model","page_bytes":512,"page_size":4,"quantization":null,'
    b'"quantization_param_path":null,"revision":null,"shard":[0,1],"weight_version":"default"}'
)
STORED_PAGES = {
    file.name.partition("_")[0]: file.read_bytes()
    for file in sorted((Path(__file__).parent / "hicache_format1").iterdir())
}


def file_of(name, dtype="bfloat16"):
    """The name is kvguard's. What follows it is the file backend's, and depends on SGLang's version."""
    return f"{name}_model-dtype_{dtype}_0_1.bin" if IS_1_0 else f"{name}_model_0_1.bin"


def put(stored, pages, dtype="bfloat16"):
    for name, content in pages.items():
        (stored / file_of(name, dtype)).write_bytes(content)


def test_pages_stored_in_format_1_still_load(start, stored):
    put(stored, STORED_PAGES)
    harness = start()
    assert context_of(MODEL.get, harness.cache.cache_controller) == CONTEXT
    assert harness.load() == 16


def test_storage_sees_neither_sglang_s_names_nor_the_pages(start, stored):
    harness = start()
    harness.serve(ACME, PROMPT)
    harness.drain()
    [node] = harness.cache.root_node.children.values()
    # SGLang's own names would give the tokens away: each follows from the last, with no key.
    chained = hashlib.sha256(bytes.fromhex(node.hash_value[0]) + array("I", PROMPT[4:8]).tobytes())
    assert chained.hexdigest() == node.hash_value[1]

    secret = bytes.fromhex((FORMAT1 / "policy.secret").read_text())
    key = hmac.digest(hmac.digest(b"kvguard/v1", secret, "sha256"), b"ids\x01", "sha256")
    for page_hash, file in zip(node.hash_value, stored.iterdir(), strict=True):
        fields = (b"kvguard/v1", b"stored page", CONTEXT, bytes.fromhex(page_hash))
        name = hmac.digest(key, b"".join(len(f).to_bytes(8, "big") + f for f in fields), "sha256").hex()
        assert name in STORED_PAGES  # its name in format 1
        assert not any(unkeyed[:16] in file.name for unkeyed in node.hash_value)
        content = file.read_bytes()
        assert (content[0], len(content)) == (1, 512 + 41)
        assert torch.full((4,), MARK, dtype=torch.bfloat16).view(torch.uint8).numpy().tobytes() not in content


@pytest.mark.parametrize(
    "change",
    [{"model": MODEL | {"weight_version": "2"}}, {"dtype": torch.float16}],
    ids=["weights", "format"],
)
def test_another_model_or_kv_format_under_the_same_served_name_misses(start, stored, change):
    for dtype in ("bfloat16", "float16"):  # so that it is not the backend's part of the name that misses
        put(stored, STORED_PAGES, dtype)
    harness = start(**change)
    assert harness.load() == 0
    assert harness.runtime.feature(Tiers).status()["storage_rejects"] == 0


def test_two_files_that_change_places_are_a_counted_miss(start, stored):
    put(stored, dict(zip(STORED_PAGES, reversed(STORED_PAGES.values()), strict=True)))
    harness = start()
    assert harness.load() == 0
    assert harness.runtime.feature(Tiers).status()["storage_rejects"] == 1


def test_a_backend_that_reads_the_host_pool_itself_is_refused(start):
    module = {"module_path": "sglang.srt.mem_cache.hicache_storage", "class_name": "HiCacheFile"}
    with pytest.raises(UnguardedError, match=r"HiCacheFile reads the host pool itself \(interface_v1\)"):
        start(storage="dynamic", config=module | {"backend_name": "own", "interface_v1": 1})


def test_no_other_way_leads_to_a_backend(start):
    assert start(storage=None).cache.attach_storage_backend("file")[0] is False
    with pytest.raises(AttributeError, match="batch_set_v1"):
        start().cache.cache_controller.storage_backend.batch_set_v1([])


def test_a_pool_that_copies_would_leave_behind_is_refused(start):
    harness = start(storage=None)
    harness.runtime.pools[0].copyable = False
    with pytest.raises(UnguardedError, match="cannot follow HiCache's copies of MHATokenToKVPool"):
        hicache.install(harness.runtime, MODEL.get)


def test_a_second_or_unknown_host_pool_is_refused(start):
    harness = start(storage=None)
    cache = harness.cache
    pool = cache.tree_core.tiers.host.pool
    cache.host_pool_group.entries *= 2
    with pytest.raises(UnguardedError, match="one KV pool"):
        hicache.install(harness.runtime, MODEL.get)
    pool.layout = "page_first_kv_split"
    with pytest.raises(UnguardedError, match="--hicache-mem-layout page_first_kv_split"):
        HostPool(cache.tree_core, pool, check=True, scrub=True)
