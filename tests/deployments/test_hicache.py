"""HiCache in real servers: one that writes through, the same after a restart, and two ranks that write back.

Right tokens are those of the tenant "fresh", whose scope keeps nothing, so it always computes them anew.
"""

import contextlib
import itertools
import json
import random
import time
from pathlib import Path

import pytest
from traffic import CHECK_BYTES, wait_until_pinned

from kvguard.policy.edits import add_tenant
from kvguard.policy.files import create
from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

POOL = 512
PUBLIC = list(range(1000, 1064))
STORAGE = {"prefetch_threshold": 16}
RECORDS_FOLDER = "kvguard-purges"
_seeds = itertools.count()


def new_prompt(tokens: int = 97) -> list[int]:
    """All but the last token can be a hit."""
    return random.Random(next(_seeds)).sample(range(2000, 40000), tokens)


class Deployment(contextlib.ExitStack):
    def __init__(self, folder: Path, check_bytes: bool = False) -> None:
        super().__init__()
        created = create(folder, ["acme", "globex", "purged", "filler"])
        self.policy, self.admin, self.keys = created.path, created.admin_key, dict(created.tenant_keys)
        self.keys["fresh"] = add_tenant(self.policy, "fresh", {"scope": "request"})
        self.keys["brief"] = add_tenant(self.policy, "brief", {"idle_ttl": "8s"})
        self.keys["rotated"] = add_tenant(self.policy, "rotated", {"epoch": 7})
        with self.policy.open("a") as file:
            file.write(f'\n[[public_prefixes]]\nname = "shared"\ntoken_ids = {PUBLIC}\n')
            file.write(CHECK_BYTES * check_bytes)
        self.stored = folder / "stored"
        self.stored.mkdir()

    def start(self, *flags: str, backend: str = "file", config: dict = STORAGE, **env: str) -> None:
        self.close()
        flags += ("--max-total-tokens", str(POOL), "--enable-hierarchical-cache", "--hicache-ratio", "4")
        flags += ("--hicache-storage-backend", backend, "--hicache-storage-prefetch-policy", "wait_complete")
        flags += ("--hicache-storage-backend-extra-config", json.dumps(config))
        env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(self.stored)
        self.server = self.enter_context(
            serve(tiny_model(), *flags, policy=self.policy, env=env, faults=True)
        )
        self.faults = Faults(self.server)
        self.last_rank = Faults(self.server, rank=int("--tp-size" in flags))
        wait_until_pinned(self.server, self.admin, len(PUBLIC))

    def hits(self, tenant: str, prompt: list[int]) -> dict[str, int]:
        """Send a prompt, check its answer, and return how many tokens each tier gave."""
        answer = self.server.generate(self.keys[tenant], prompt)
        assert answer["output_ids"] == self.server.generate(self.keys["fresh"], prompt)["output_ids"]
        self.faults.pool()  # waits for the copies
        details = answer["meta_info"].get("cached_tokens_details") or {}
        return {tier: details[tier] for tier in ("device", "host", "storage") if details.get(tier)}

    def empty_device(self) -> None:
        """The longest request leaves two pages of cache, so a recent entry is put there to be those."""
        self.server.generate(self.keys["filler"], range(50, 99), new_tokens=1)
        self.faults.pool()
        self.server.generate(self.keys["fresh"], new_prompt(POOL - len(PUBLIC) - 32), new_tokens=1)
        self.faults.pool()

    def empty_memory(self) -> None:
        self.faults.pool()
        self.server.post("/flush_cache?timeout=60", self.admin).raise_for_status()
        wait_until_pinned(self.server, self.admin, len(PUBLIC))

    def files(self) -> set[Path]:
        self.faults.pool()
        return set(self.stored.glob("*.bin"))

    def status(self) -> dict:
        return self.server.get("/kvguard/status", self.admin).raise_for_status().json()["replicas"][0]

    def incidents(self) -> dict[str, int]:
        return self.status()["violations"]

    @contextlib.contextmanager
    def expecting(self, **new: int):
        """Check which incidents a block causes, and that it leaves both pools sound."""
        before = self.incidents()
        yield
        pool = self.faults.pool()
        assert {k: n - before[k] for k, n in self.incidents().items() if n != before[k]} == new
        assert not any(pool[key] for key in ("twice", "lost", "residue", "host_lost", "host_residue")), pool

    def until(self, condition) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)


@pytest.fixture(scope="class")
def site(request, tmp_path_factory):
    with Deployment(
        tmp_path_factory.mktemp("hicache"), check_bytes=request.cls is TestWriteThrough
    ) as deployment:
        deployment.start(*request.cls.FLAGS, **request.cls.ENV)
        yield deployment


class AnyDeployment:
    def test_only_the_owner_hits_on_the_host(self, site):
        prompt = new_prompt()
        with site.expecting():
            assert site.hits("acme", prompt) == {}
            site.empty_device()
            assert site.hits("globex", prompt) == {}
            assert site.hits("acme", prompt) == {"host": 96}
            assert site.hits("acme", prompt) == {"device": 96}

    def test_only_the_owner_hits_in_storage(self, site):
        prompt = new_prompt()
        with site.expecting():
            site.hits("acme", prompt)
            site.empty_device()
            site.empty_memory()
            assert site.hits("globex", prompt) == {}
            assert site.hits("acme", prompt) == {"storage": 96}

    def test_a_load_into_a_page_in_use_ends_one_request_and_spares_the_page(self, site):
        victim, other = new_prompt(), new_prompt()
        site.hits("acme", victim)
        site.empty_device()
        with site.expecting(owner=1):
            site.last_rank.arm(Fault("loaded_into_use", victim, other))
            site.server.generate(site.keys["globex"], other)
            response = site.server.post("/generate", site.keys["acme"], greedy(victim, 4))
            assert site.last_rank.fired()
            assert response.status_code == 500
            assert "kv_ownership_violation" in response.text
            assert site.hits("globex", other) == {"device": 96}
            assert site.hits("acme", victim).keys() <= {"storage"}

    def test_churn_through_every_tier_raises_no_alarm(self, site):
        choices = random.Random(0)
        prompts = [new_prompt(200) for _ in range(12)]
        tiers = set()
        with site.expecting():
            for _ in range(40):
                prompt = choices.choice(prompts)[: choices.randrange(150, 200)]
                tiers.update(site.hits(choices.choice(["acme", "globex"]), prompt))
        assert tiers >= {"host", "storage"}

    def test_a_purge_zeroes_the_host_tier_and_deletes_from_storage(self, site):
        prompt = new_prompt()
        with site.expecting():
            site.hits("acme", prompt)
            site.hits("purged", prompt)
            site.empty_device()
            files = {file: file.read_bytes() for file in site.files()}
            before = site.faults.pool()["host_cached"]
            response = site.server.post("/kvguard/purge", site.admin, {"tenant": "purged"})
            tiers = response.raise_for_status().json()["replicas"][0]["tiers"]
            assert tiers["host"]["zeroed_tokens"] >= 96
            assert tiers["host"]["unreachable_tokens"] == 0
            assert tiers["storage"].keys() == {"deleted", "not_covered", "survives_restart"}
            assert tiers["storage"]["deleted"] and tiers["storage"]["survives_restart"]
            gone = before - site.faults.pool()["host_cached"]
            assert gone * self.PAGE == tiers["host"]["zeroed_tokens"]
            deleted = files.keys() - site.files()
            assert len(deleted) * self.PAGE == tiers["host"]["zeroed_tokens"] * self.RANKS
            for file in deleted:
                file.write_bytes(files[file])
            site.empty_memory()
            assert site.hits("purged", prompt) == {}
            assert site.hits("acme", prompt) == {"storage": 96}


class TestWriteThrough(AnyDeployment):
    PAGE, RANKS, FLAGS, ENV = 16, 1, ("--page-size", "16"), {}

    def test_a_node_that_names_a_foreign_host_page_is_a_miss(self, site):
        victim, other = new_prompt(), new_prompt()
        site.hits("acme", victim)
        site.empty_device()
        with site.expecting(stale_entry=1):
            site.faults.arm(Fault("foreign_host_page", victim, other))
            site.server.generate(site.keys["globex"], other)
            assert site.hits("acme", victim) == {}
            assert site.faults.fired()
            site.empty_device()
            assert site.hits("globex", other) == {"host": 96}

    def test_a_stray_free_on_the_host_is_dropped(self, site):
        victim = new_prompt()
        site.hits("acme", victim)
        site.empty_device()
        with site.expecting(stray_free=1):
            site.faults.arm(Fault("host_page_freed", victim))
            assert site.hits("acme", victim) == {"host": 96}
            assert site.faults.fired()

    def test_a_page_freed_before_its_backup_reaches_no_tier(self, site):
        victim, before = new_prompt(), site.files()
        with site.expecting(stale_entry=1):
            site.faults.arm(Fault("freed_in_use", victim, after_launch=True))
            site.server.generate(site.keys["acme"], victim, new_tokens=1)
            assert site.faults.fired()
        assert site.files() == before
        assert site.hits("acme", victim) == {}

    def test_expiry_reaches_the_host(self, site):
        with site.expecting():
            site.empty_memory()
            site.empty_device()
            empty, before = site.faults.pool()["host_cached"], site.files()
            site.hits("brief", new_prompt())
            stored = site.files() - before
            site.empty_device()
            assert site.faults.pool()["host_cached"] > empty
            site.until(lambda: site.faults.pool()["host_cached"] == empty)
            # The storage is swept on a clock of its own, and must be at rest for the next test.
            assert stored
            site.until(lambda: not stored & site.files())

    def test_request_scope_stores_nothing(self, site):
        before = site.files(), site.faults.pool()["host_cached"]
        site.hits("fresh", new_prompt())
        assert (site.files(), site.faults.pool()["host_cached"]) == before

    def test_what_follows_a_public_prefix_stays_private_in_storage(self, site):
        prompt = PUBLIC + new_prompt()
        with site.expecting():
            assert site.hits("acme", prompt) == {"device": 64}
            site.empty_memory()
            assert site.hits("globex", prompt) == {"device": 64}
            assert site.hits("acme", prompt) == {"device": 64, "storage": 96}
            site.empty_device()
            assert site.hits("acme", prompt) == {"device": 64, "host": 96}

    @pytest.mark.parametrize("damage", ["flipped", "truncated", "swapped"])
    def test_a_damaged_page_is_a_counted_miss_and_is_stored_again(self, site, damage):
        prompt, before = new_prompt(), site.files()
        site.hits("acme", prompt[:33])
        head = site.files()
        site.hits("acme", prompt[:49])
        [third], first = site.files() - head, min(head - before)
        site.hits("acme", prompt)
        content = third.read_bytes()
        if damage == "flipped":
            third.write_bytes(content[:100] + bytes([content[100] ^ 1]) + content[101:])
        elif damage == "truncated":
            third.write_bytes(content[:-1])
        else:
            third.write_bytes(first.read_bytes())
        with site.expecting():
            site.empty_memory()
            rejects = site.status()["storage_rejects"]
            assert site.hits("acme", prompt) == {"storage": 32}
            site.empty_memory()
            assert site.hits("acme", prompt) == {"storage": 96}
            assert site.status()["storage_rejects"] == rejects + 1

    def test_after_an_epoch_change_nobody_hits(self, site):
        prompt = new_prompt()
        site.hits("rotated", prompt)
        site.empty_memory()
        assert site.hits("rotated", prompt) == {"storage": 96}
        cached = site.faults.pool()["host_cached"]
        site.policy.write_text(site.policy.read_text().replace("epoch = 7", "epoch = 8"))
        site.until(lambda: site.faults.pool()["host_cached"] < cached)
        assert site.hits("rotated", prompt) == {}

    def test_storage_can_be_cleared_but_not_attached_at_run_time(self, site):
        assert site.files()
        body = {"hicache_storage_backend": "file"}
        headers = {"Authorization": f"Bearer {site.admin}"}
        assert site.server.http.put("/hicache/storage-backend", json=body, headers=headers).status_code == 403
        site.server.post("/hicache/storage-backend/clear", site.admin).raise_for_status()
        assert not site.files()

    def test_a_purge_that_the_storage_does_not_record_gets_no_receipt(self, site):
        records, aside = site.stored / RECORDS_FOLDER, site.stored.with_name("aside")
        records.mkdir(exist_ok=True)
        records.rename(aside)
        records.touch()
        response = site.server.post("/kvguard/purge", site.admin, {"tenant": "purged"})
        records.unlink()
        aside.rename(records)
        assert response.status_code == 504 and "the storage has not confirmed" in response.text
        site.server.post("/kvguard/purge", site.admin, {"tenant": "purged"}).raise_for_status()

    def test_after_a_restart_only_the_owner_hits_unless_it_was_purged(self, site):
        prompt = new_prompt()
        site.hits("acme", prompt)
        site.hits("purged", prompt)
        site.empty_memory()
        assert site.hits("purged", prompt) == {"storage": 96}
        files = {file: file.read_bytes() for file in site.files()}
        site.server.post("/kvguard/purge", site.admin, {"tenant": "purged"}).raise_for_status()
        for file, content in files.items():  # so that it is not the deletion that makes them miss
            file.write_bytes(content)
        # The same files, through the flag that loads any class.
        module = {"module_path": "sglang.srt.mem_cache.hicache_storage", "class_name": "HiCacheFile"}
        site.start(*self.FLAGS, backend="dynamic", config=STORAGE | module | {"backend_name": "own"})
        with site.expecting():
            assert site.hits("globex", prompt) == site.hits("purged", prompt) == {}
            assert site.hits("acme", prompt) == {"storage": 96}


class TestWriteBackOnTwoRanks(AnyDeployment):
    PAGE, RANKS, FLAGS = 1, 2, ("--tp-size", "2", "--hicache-write-policy", "write_back")
    ENV = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}  # noqa: RUF012

    def test_damage_to_one_rank_s_pages_is_a_miss_on_both(self, site):
        site.empty_memory()
        prompt, before = new_prompt(), site.files()
        site.hits("acme", prompt)
        site.empty_device()
        for file in site.files() - before:
            if file.stem.endswith("_1_2"):
                file.write_bytes(file.read_bytes()[::-1])
        with site.expecting():
            site.empty_memory()
            rejects = site.status()["storage_rejects"]
            assert site.hits("acme", prompt) == {}
            assert site.status()["storage_rejects"] > rejects
