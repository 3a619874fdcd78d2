"""HiCache's host tier on sliding-window and Mamba hybrids, in real servers beside stock ones without it."""

import contextlib
import functools
import itertools
import types

import pytest
from traffic import (
    Stock,
    events,
    eventually,
    make_policy,
    prompt,
    started_together,
    together,
    wait_until_pinned,
)

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

POOL, STEP = 512, 64
"""An entry is of use only at multiples of `STEP`: Mamba's checkpoints are there, and a page ends there."""
PUBLIC = prompt(0, STEP)
COUNTS = ("twice", "lost", "residue", "host_lost", "host_residue", "second_host_lost", "second_host_residue")
TENANTS = {
    **dict.fromkeys(("acme", "globex"), ""),
    "fresh": 'scope = "request"',
    "brief": 'idle_ttl = "4s"',
    "reserving": "reserved_tokens = 128",
}
WINDOWS = (
    "--attention-backend triton --dtype float16 --triton-attention-num-kv-splits 1 --page-size 16 "
    "--swa-full-tokens-ratio 0.75 --chunked-prefill-size 64"
)
STATES = "--max-mamba-cache-size 12 --chunked-prefill-size 128"
BY_PAGE, WRITE_BACK = "--hicache-mem-layout page_first_direct", "--hicache-write-policy write_back"
DEPLOYMENTS = {
    "mamba": ("mamba", STATES, BY_PAGE),
    "windows": ("sliding_window", WINDOWS, ""),
    "mamba-write-back": ("mamba_layers", STATES, f"{BY_PAGE} {WRITE_BACK}"),
    "windows-write-back": ("sliding_window", WINDOWS, f"{BY_PAGE} {WRITE_BACK}"),
    "mamba-two-ranks": ("mamba_layers", STATES, f"{BY_PAGE} --tp-size 2"),
    # States run out before full pages do, on both tiers.
    "mamba-few-states": ("mamba_layers", STATES, f"{BY_PAGE} --max-total-tokens 1280 --hicache-ratio 1"),
}
NO_BUFFER = "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule"
ENV = {"TRITON_INTERPRET": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_seeds = itertools.count(1)


def new_prompt(steps=1):
    return prompt(next(_seeds), steps * STEP + 2)


@contextlib.contextmanager
def deployed(folder, family, common, own, guard=""):
    model = tiny_model(family, **FEW_HEADS if family in ("sliding_window", "qwen3_5") else {})
    public = f'\n[[public_prefixes]]\nname = "public"\ntoken_ids = {PUBLIC}\n'
    policy = make_policy(folder, TENANTS, guard + public)
    common = f"{common} --max-total-tokens {POOL} --max-running-requests 2 --skip-server-warmup"
    flags = f"{common} --enable-hierarchical-cache --hicache-ratio 1.5 {own}"
    guarded = serve(model, *flags.split(), policy=policy.path, env=ENV, faults=True)
    with started_together(guarded, serve(model, *common.split(), env=ENV)) as (server, stock):
        ranks = [Faults(server, rank) for rank in range(1 + ("--tp-size" in own))]
        yield types.SimpleNamespace(
            server=server,
            stock=Stock(stock),
            plain=stock,
            policy=policy,
            kind="window" if family == "sliding_window" else "state",
            small_host=own.endswith("--hicache-ratio 1"),
            ranks=ranks,
            faults=ranks[-1],
            **policy.tenant_keys,
        )


def cases(*further):
    names = ["windows", "mamba", "windows-write-back", "mamba-write-back", *further]
    return [pytest.param(name, marks=[pytest.mark.matrix] * (name != "windows")) for name in names]


def also_on(*further):
    return pytest.mark.parametrize("deployment", cases(*further), indirect=True)


@pytest.fixture(scope="module", params=cases())
def deployment(request, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("policy"), *DEPLOYMENTS[request.param]) as site:
        yield site


@pytest.fixture
def site(deployment):
    """A test begins with the public prefix alone, and ends with no page lost or dirty and no false alarm."""
    flush(deployment)
    before, deployment.expected = len(events(deployment.policy, "incident")), []
    yield deployment
    assert_whole(deployment)
    assert [event["kind"] for event in events(deployment.policy, "incident")[before:]] == deployment.expected


def assert_whole(site):
    pool = site.faults.pool()
    assert not any(pool[count] for count in COUNTS), pool


def flush(site):
    site.faults.pool()
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    wait_until_pinned(site.server, site.policy.admin_key, STEP)


def post(site, key, tokens, count=2):
    return site.server.post("/generate", key, greedy(tokens, count))


def hits(site, key, tokens, count=2):
    """Return how many tokens each tier gave. The answer must be stock's."""
    answer = post(site, key, tokens, count).raise_for_status().json()
    # After an exact tie `agrees` goes on from a prefill, which reads one position more of a window.
    ours = answer["output_ids"]
    assert site.stock.agrees(tokens, ours) or ours == site.plain.generate(None, tokens, count)["output_ids"]
    details = answer["meta_info"].get("cached_tokens_details") or {}
    return {tier: details[tier] for tier in ("device", "host") if details.get(tier)}


def empty_device(site, kind="evicted"):
    site.faults.pool()  # waits for the copies to the host
    for faults in site.ranks:
        faults.arm(Fault(kind, [7, 8]))
    post(site, site.fresh, [7, 8], 1).raise_for_status()
    site.faults.pool()


def on_the_host(site, *entries):
    for key, tokens in entries:
        hits(site, key, tokens)
    empty_device(site)


@also_on("mamba-two-ranks")
def test_only_the_owner_hits_on_the_host_and_a_purge_reaches_both_host_pools(site):
    assert "the KV pool is as predicted" in site.server.log()
    tokens = PUBLIC + new_prompt()
    assert hits(site, site.acme, tokens, 4) == {"device": STEP}
    empty_device(site)
    assert hits(site, site.globex, tokens, 4) == {"device": STEP}
    assert hits(site, site.acme, tokens, 4) == {"device": STEP, "host": STEP}
    assert hits(site, site.acme, tokens, 4) == {"device": 2 * STEP}
    before = site.faults.pool()
    site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": "acme"}).raise_for_status()
    after = site.faults.pool()
    assert all(after[count] < before[count] for count in ("host_cached", "second_host_cached"))
    assert_whole(site)
    assert hits(site, site.acme, tokens) == {"device": STEP}


def test_a_node_that_kept_its_full_pages_gets_the_rest_from_the_host(site):
    tokens = new_prompt(2)
    short = tokens[:STEP] + prompt(0, 2)
    hits(site, site.acme, short)
    hits(site, site.acme, tokens)
    empty_device(site, "second_evicted")
    # This fault fires only at a load. The free is not carried out, so the load is sound.
    site.faults.arm(Fault("second_host_page_freed", short))
    pages = site.faults.pool()["cached"]
    assert sum(hits(site, site.acme, short).values()) == STEP
    assert site.faults.fired() and site.faults.pool()["cached"] == pages
    site.expected = ["stray_free"]


@pytest.mark.parametrize("start", [[], PUBLIC], ids=["from nothing", "from a public prefix"])
def test_a_node_that_names_a_foreign_host_page_is_a_miss(site, start):
    victim, other = start + new_prompt(), new_prompt()
    on_the_host(site, (site.acme, victim), (site.globex, other))
    site.faults.arm(Fault("foreign_second_host_page", victim, other))
    assert hits(site, site.acme, victim, 4).keys() == ({"device"} if start else set())
    assert site.faults.fired()
    assert hits(site, site.globex, other) == {"host": STEP}
    site.expected = ["stale_entry"]


@also_on("mamba-two-ranks")
def test_a_copy_from_a_foreign_page_never_comes_back(site):
    victim, other = new_prompt(), new_prompt()
    hits(site, site.globex, other)
    site.faults.arm(Fault("foreign_second_source", victim, other))
    post(site, site.acme, victim, 1)  # it is ended if it still holds the node
    hits(site, site.globex, other)
    empty_device(site)
    assert site.faults.fired()
    assert hits(site, site.acme, victim, 4) == {}
    assert hits(site, site.globex, other) == {"host": STEP}
    site.expected = ["stale_entry"]


@also_on("mamba-two-ranks")
def test_a_load_into_a_page_in_use_ends_one_request_and_spares_the_page(site):
    victim, other = new_prompt(), new_prompt()
    on_the_host(site, (site.acme, victim))
    hits(site, site.globex, other)
    site.faults.arm(Fault("second_loaded_into_use", victim, other))
    ended = post(site, site.acme, victim)
    assert (ended.status_code, "kv_ownership_violation" in ended.text) == (500, True)
    assert site.faults.fired()
    assert hits(site, site.globex, other, 4) == {"device": STEP}
    assert hits(site, site.acme, victim) == {}
    site.expected = [site.kind]


@pytest.mark.matrix
def test_a_load_into_a_full_page_in_use_spares_its_holder(site):
    victim, other = new_prompt(), new_prompt()
    on_the_host(site, (site.acme, victim))
    site.faults.arm(Fault("loaded_into_use", victim, other))
    hits(site, site.globex, other)
    assert "kv_ownership_violation" in post(site, site.acme, victim).text and site.faults.fired()
    assert hits(site, site.globex, other, 4) == {"device": STEP}
    site.expected = ["owner"]


def test_a_load_that_finds_no_room_is_a_miss_and_no_alarm(site):
    tokens = PUBLIC + new_prompt()
    on_the_host(site, (site.acme, tokens))
    site.faults.arm(Fault("second_pool_full", tokens))
    assert hits(site, site.acme, tokens, 4) == {"device": STEP}
    assert site.faults.fired()


def test_expiry_reaches_both_host_pools_and_a_reservation_stays_on_the_device(site):
    kept, gone = new_prompt(), new_prompt()
    on_the_host(site, (site.reserving, kept))
    before = site.faults.pool()
    site.stock.learn([gone], 2)
    on_the_host(site, (site.brief, gone))
    counts = ("host_cached", "second_host_cached")
    assert all(site.faults.pool()[count] > before[count] for count in counts)
    eventually(lambda: all(site.faults.pool()[count] == before[count] for count in counts))
    assert hits(site, site.reserving, kept) == {"device": STEP}


@also_on("mamba-two-ranks", "mamba-few-states")
def test_churn_through_both_tiers_raises_no_false_alarm(site):
    """The prompts are more than the device holds and more than the host does, and some share a beginning."""
    stems, keys = [[], PUBLIC, new_prompt()[:STEP]], [site.acme, site.globex]
    prompts = [stems[number % 3] + new_prompt() for number in range(14)]
    site.stock.learn(prompts, 2)
    found = []
    for first in range(0, len(prompts), 2):
        # An earlier prompt is sent twice at once, so that two requests ask for the same load.
        numbers = [first - 6] * 2 * (first in (6, 10)) + [first, first + 1]
        found += together(*(functools.partial(hits, site, keys[n % 2], prompts[n]) for n in numbers))
    if site.small_host:  # timing decides what survives the churn, so load one more from the full host
        on_the_host(site, (site.acme, last := new_prompt()))
        found = together(*[functools.partial(hits, site, site.acme, last)] * 2)
    assert any("host" in tiers for tiers in found)
    empty_device(site)
    assert hits(site, site.globex, prompts[1]) == {"device": STEP}


@pytest.mark.matrix
def test_a_burst_finds_states_while_checkpoints_wait_for_their_copies(tmp_path):
    """The pool has no state to spare, and each request leaves a checkpoint that stays locked."""
    with deployed(tmp_path, "mamba", STATES, f"{BY_PAGE} --max-total-tokens 1280") as site:
        flush(site)
        hits(site, site.reserving, new_prompt())
        site.faults.delay_copies(25)
        body = greedy([], 1) | {"input_ids": [new_prompt() for _ in range(10)]}
        site.server.post("/generate", site.acme, body).raise_for_status()
        assert_whole(site)
        assert not events(site.policy, "incident")


@pytest.mark.matrix
def test_a_running_state_that_became_a_checkpoint_comes_back_from_the_host(tmp_path):
    with deployed(tmp_path, "qwen3_5", f"{STATES} {NO_BUFFER} --dtype float16", BY_PAGE) as site:
        flush(site)
        tokens = new_prompt()
        longer = tokens + site.stock.tokens(tokens, 2) + prompt(0, 3)
        on_the_host(site, (site.acme, tokens))
        assert hits(site, site.globex, longer) == {}
        assert hits(site, site.acme, longer, 4)["host"] >= len(tokens)
        assert_whole(site)
        assert not events(site.policy, "incident")


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["mamba", "windows"])
def test_without_page_checks_namespaces_stay_apart_but_a_foreign_host_page_changes_the_answer(name, tmp_path):
    with deployed(tmp_path, *DEPLOYMENTS[name], "\n[guard]\ncheck_pages = false\n") as site:
        flush(site)
        victim, other = new_prompt(), new_prompt()
        on_the_host(site, (site.acme, victim), (site.globex, other))
        assert hits(site, site.fresh, victim) == {}
        assert hits(site, site.acme, victim, 4) == {"host": STEP}
        empty_device(site)
        assert_whole(site)

        def logprobs():
            body = greedy(victim, 1) | {"return_logprob": True, "token_ids_logprob": list(range(100, 200))}
            (found,) = site.server.post("/generate", site.acme, body).json()["meta_info"][
                "output_token_ids_logprobs"
            ]
            empty_device(site)
            return [logprob for logprob, *_ in found]

        right = logprobs()
        assert logprobs() == right
        site.faults.arm(Fault("foreign_second_host_page", victim, other))
        assert logprobs() != right and site.faults.fired()
