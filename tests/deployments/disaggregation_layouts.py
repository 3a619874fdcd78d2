"""Prefill and decode servers as they are deployed, in small. test_disaggregation.py runs this file.

"kimi" and "glm" are Cloudflare's layout: two ranks on each side, BF16 pages for prefill and FP8 for decode.
"""

import itertools
from typing import NamedTuple

import pytest
import torch
from traffic import CHECK_BYTES, Stock, events, eventually, make_policy, prompt, started_together

from kvguard.sglang.flags import cast
from kvguard.testing import Fault, serve, tiny_model
from kvguard.testing.pair import TransferFaults, serve_pair
from kvguard.testing.server import greedy

PAGE = 64
FP8 = "--kv-cache-dtype fp8_e4m3"
BF16 = "--kv-cache-dtype bfloat16"
GROUPS = "--attn-dp-size 2"
NEXTN = (
    "--speculative-algorithm NEXTN --speculative-eagle-topk 1 --speculative-num-steps 2 "
    "--speculative-num-draft-tokens 3"
)
HICACHE = "--enable-hierarchical-cache --hicache-ratio 4"


class Layout(NamedTuple):
    family: str
    model: str
    """Flags that the stock server has too."""
    prefill: str
    decode: str
    ranks: int = 2


SPARSE = "--attention-backend dsa"
TRITON = "--attention-backend triton --dtype float16 --triton-attention-num-kv-splits 1"
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
LAYOUTS = {
    "kimi": Layout("moe", BF16, "", FP8),
    "glm": Layout("sparse", f"{SPARSE} {BF16}", f"{NEXTN} {HICACHE}", f"{NEXTN} {GROUPS} {FP8}"),
    "gqa": Layout("gqa", BF16, HICACHE, FP8, ranks=1),
    "glm-fp8": Layout("sparse", f"{SPARSE} {FP8}", f"{NEXTN} {GROUPS} {HICACHE}", f"{NEXTN} {GROUPS}"),
    "windows": Layout("sliding_window", f"{TRITON} --swa-full-tokens-ratio 1", "", "", ranks=1),
    "mamba": Layout("mamba", "--max-mamba-cache-size 48", "", "", ranks=1),
    "mamba-serial": Layout("mamba", "--max-mamba-cache-size 48", "", "--disable-overlap-schedule", ranks=1),
    "mamba-nextn": Layout("qwen3_5", f"{TRITON} --max-mamba-cache-size 48", NEXTN, NEXTN, ranks=1),
}
IN_CI = ("kimi", "glm")
_rooms = itertools.count(1)


class Recomputed(Stock):
    """Stock SGLang cannot mix two types of page. So these answers are the pair's own, with nothing cached."""

    def __init__(self, site):
        super().__init__(None)
        self._site = site

    def learn(self, prompts, new_tokens):
        for tokens in prompts:
            answer = self._site.post("fresh", tokens, new_tokens, return_logprob=True, top_logprobs_num=2)
            self._keep(tokens, answer.raise_for_status().json()["meta_info"])


class Site:
    def __init__(self, layout, pair, stock, policy, public):
        self.layout, self.pair, self.policy, self.public = layout, pair, policy, public
        self.casts = FP8 in layout.decode
        self.stock = Stock(stock)
        self.right = Recomputed(self) if self.casts else self.stock
        self.replica = {side: int(GROUPS in getattr(layout, side)) for side in ("prefill", "decode")}
        self.prefill, self.decode = map(self._last_rank, self.replica)
        # Under MLA, a decode replica of one rank gets its pages from one prefill rank.
        self.sender = (
            TransferFaults(pair.prefill) if self.replica == {"prefill": 0, "decode": 1} else self.prefill
        )

    def _last_rank(self, side):
        replica = self.replica[side]
        return TransferFaults(getattr(self.pair, side), 0 if replica else self.layout.ranks - 1, replica)

    def post(self, tenant, tokens, count=4, **fields):
        """Send a request to the last replica of each server, and return the decode server's reply."""
        body = greedy(tokens, count) | {"disagg_prefill_dp_rank": self.replica["prefill"]} | fields
        key, room = self.policy.tenant_keys[tenant], next(_rooms)
        sent = [
            self.pair.send(getattr(self.pair, side), key, body | {"routed_dp_rank": replica}, room)
            for side, replica in self.replica.items()
        ]
        assert sent[0].result().status_code != 400, sent[0].result().text  # or decode would wait for minutes
        return sent[1].result()

    def hit(self, tenant, tokens, count=4):
        answer = self.post(tenant, tokens, count).raise_for_status().json()
        assert self.stock.agrees(tokens, answer["output_ids"][:1])
        assert self.right.agrees(tokens, answer["output_ids"])
        return answer["meta_info"]["cached_tokens"]

    def incidents(self):
        return {event["id"]: event["kind"] for event in events(self.policy, "incident")}

    def public_tokens(self):
        status = self.pair.prefill.get("/kvguard/status", self.policy.admin_key).json()
        return {replica["public_tokens"] for replica in status["replicas"]}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.matrix] * (name not in IN_CI)) for name in LAYOUTS],
)
def site(request, tmp_path_factory):
    layout = LAYOUTS[request.param]
    speculates = NEXTN in layout.prefill
    hybrid = layout.family in ("sliding_window", "mamba", "qwen3_5")
    public = prompt(0, PAGE + (speculates and not hybrid))
    extra = f'\n[[public_prefixes]]\nname = "public"\ntoken_ids = {public}\n' + CHECK_BYTES * (not hybrid)
    tenants = {"acme": "", "globex": "", "fresh": 'scope = "request"'}
    policy = make_policy(tmp_path_factory.mktemp("policy"), tenants, extra)
    env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} | ({"TRITON_INTERPRET": "1"} if speculates or hybrid else {})
    flags = f"{layout.model} --page-size {PAGE} --max-total-tokens 768 --max-running-requests 8".split()
    model = tiny_model(layout.family, **FEW_HEADS if TRITON in layout.model else {})
    pair = serve_pair(
        model,
        *flags,
        *("--tp-size", str(layout.ranks), "--chunked-prefill-size", "128"),
        policy=policy.path,
        prefill_flags=layout.prefill.split(),
        decode_flags=f"{layout.decode} --num-reserved-decode-tokens 16 --max-total-tokens 2048".split(),
        env=env | ({cast.VARIABLE: "fp8_e4m3"} if FP8 in layout.decode else {}),
    )
    with started_together(pair, serve(model, *flags, "--skip-server-warmup", env=env)) as (pair, stock):
        site = Site(layout, pair, stock, policy, public)
        eventually(lambda: site.public_tokens() == {PAGE})
        yield site


@pytest.fixture(autouse=True)
def caught(site):
    """A test lists here the kinds of incident that it causes."""
    before, expected = site.incidents(), []
    yield expected
    for faults in (site.prefill, site.decode):
        pool = faults.pool()
        assert not any(pool.get(key) for key in ("twice", "lost", "residue", "host_lost", "host_residue")), (
            pool
        )
    assert [kind for id, kind in site.incidents().items() if id not in before] == expected


def assert_ended(reply):
    assert (reply.status_code, "kv_ownership_violation" in reply.text) == (500, True), reply.text


def test_the_owner_hits_and_a_neighbour_gets_only_the_public_prefix(site):
    tokens = site.public + prompt(1, 2 * PAGE + 4)
    assert [site.hit(tenant, tokens) for tenant in ("acme", "acme", "globex")] == [PAGE, 3 * PAGE, PAGE]
    if HICACHE in site.layout.prefill:
        site.prefill.pool()  # waits for the copies to the host
        site.post(
            "fresh", prompt(100, 8 * PAGE + 4), 1
        ).raise_for_status()  # leaves room for two cached pages
        answer = site.post("acme", tokens).json()
        assert answer["meta_info"]["cached_tokens_details"]["host"] >= PAGE
        assert site.right.agrees(tokens, answer["output_ids"])


def test_churn_through_the_router_raises_no_false_alarm(site):
    prompts = [
        prompt(2, 2 * PAGE)[: seed % 3 * 60] + prompt(seed, 8 + seed % 2 * 60) for seed in range(10, 16)
    ]
    key = site.policy.tenant_keys["acme"]
    answers = list(site.pair.threads.map(lambda tokens: site.pair.router.generate(key, tokens, 3), prompts))
    for tokens, answer in zip(prompts, answers, strict=True):
        assert site.right.agrees(tokens, answer["output_ids"])


def test_decode_pages_are_the_cast_of_the_prefill_servers_and_only_those_bytes_are_sent(site):
    if not site.casts:
        pytest.skip("both servers have the same type of page")
    site.sender.arm_transfer("keep_pages")
    site.decode.arm_transfer("keep_pages")
    site.post("acme", prompt(3, 4 * PAGE - 5), 1).raise_for_status()
    sent, received = site.sender.kept_pages(), site.decode.kept_pages()["pages"]
    for before, after in zip(sent["pages"], received, strict=True):
        assert len(before) == 4 and before.any()
        if before.dtype == torch.uint8:  # the indexer's keys are FP8 on both
            assert torch.equal(before, after)
        elif site.layout.family == "sparse":
            assert_packed(before.view(-1, 576)[:-5], after.view(torch.uint8).view(-1, 656)[:-5])
        else:
            assert before.dtype == torch.bfloat16
            assert torch.equal(before.to(torch.float8_e4m3fn).view(torch.uint8), after)
    metadata = sent["sent"] - sum(pages.nbytes for pages in received)
    assert 0 < metadata < 4096
    if site.layout.family != "sparse":
        assert sum(pages.nbytes for pages in sent["pages"]) == 2 * (sent["sent"] - metadata)


def assert_packed(rows, packed):
    groups = rows[:, :512].float().view(-1, 4, 128)
    scales = groups.abs().amax(2) / 448
    assert torch.equal(packed[:, 512:528].contiguous().view(torch.float32), scales)
    values = (groups * (1 / scales[..., None])).to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.equal(packed[:, :512], values.flatten(1))
    assert torch.equal(packed[:, 528:].contiguous().view(torch.bfloat16), rows[:, 512:])


def test_a_damaged_transfer_ends_one_request(site, caught):
    kinds = ["misplaced_pages", *["stale_state"] * (site.layout.family not in ("moe", "gqa"))]
    for seed, kind in enumerate(kinds, 4):
        victim = prompt(seed, PAGE + 9)
        site.sender.arm_transfer(kind)
        assert_ended(site.post("acme", victim))
        assert site.sender.stage() == "fired"
        caught.append("damaged_transfer")
        site.hit("acme", victim)


@pytest.mark.parametrize(("side", "step"), [("prefill", 0), ("decode", 2)])
def test_a_foreign_page_on_one_rank_ends_one_request(site, caught, side, step):
    victim, other = prompt(20 + step, PAGE + 9), prompt(30 + step, PAGE + 9)
    faults = getattr(site, side)
    faults.arm(Fault("foreign_page", victim, other, step=step, count=PAGE))
    if side == "prefill":  # where the other's pages are in the cache
        site.post("globex", other, 1).raise_for_status()
        assert_ended(site.post("acme", victim))
    else:
        bystander = site.pair.threads.submit(site.post, "globex", other, 600, rid="bystander")
        eventually(faults.has_seen_other)
        assert_ended(site.post("acme", victim))
        key = site.policy.tenant_keys["globex"]
        site.pair.decode.post("/abort_request", key, {"rid": "bystander"}).raise_for_status()
        answer = bystander.result().json()
        assert answer["meta_info"]["finish_reason"]["type"] == "abort"
        assert site.right.agrees(other, answer["output_ids"][:4])
    assert faults.fired()
    # Replicas divide the chunk size, and then an earlier step has written the page.
    caught.append("write" if side == "prefill" and not site.replica[side] else "owner")
    site.hit("acme", victim)


def test_a_prompt_that_is_computed_again_sends_no_page_that_the_cache_frees_as_a_duplicate(site):
    """With a draft, or with Mamba states, a checkpoint ends before its chunk does."""
    tokens = prompt(50, 4 * PAGE + 9)
    site.post("acme", tokens, 1).raise_for_status()
    site.sender.arm_transfer("slow_write")
    again = site.post("acme", tokens, 3, return_logprob=True, logprob_start_len=0)
    assert site.sender.stage() == "fired"
    assert site.right.agrees(tokens, again.raise_for_status().json()["output_ids"])


def test_a_room_that_is_sent_to_a_second_decode_replica_disturbs_no_transfer(site):
    if not site.replica["decode"]:
        pytest.skip("the decode server has one replica")
    key, tokens, room = site.policy.tenant_keys["acme"], prompt(51, 9), next(_rooms)
    body = greedy(tokens, 3) | {"disagg_prefill_dp_rank": site.replica["prefill"]}
    site.sender.arm_transfer("held_write")
    _, first = (
        site.pair.send(getattr(site.pair, side), key, body | {"routed_dp_rank": replica}, room)
        for side, replica in site.replica.items()
    )
    eventually(lambda: site.sender.stage() == "stalled")
    second = site.pair.send(site.pair.decode, key, body | {"routed_dp_rank": 0, "rid": "second"}, room)
    try:
        eventually(lambda: "second offer" in site.pair.prefill.log(), 20)
    finally:
        site.sender.resume()
    assert site.right.agrees(tokens, first.result().json()["output_ids"])
    site.pair.decode.post("/abort_request", key, {"rid": "second"}).raise_for_status()
    assert "abort" in second.result().text.lower()
    site.hit("globex", tokens)


def test_a_retracted_request_goes_on_and_an_unknown_replica_stops_nothing(site):
    victim, other = prompt(40, PAGE + 9), prompt(41, PAGE + 9)
    site.decode.arm(Fault("none", victim, other, step=2, retract=True))
    if site.layout.ranks > 1 and not site.replica["decode"]:
        TransferFaults(site.pair.decode).arm(Fault("none", victim, other, step=2, retract=True))
    bystander = site.pair.threads.submit(site.post, "globex", other, 400, rid="beside")
    eventually(site.decode.has_seen_other)
    reply = site.post("acme", victim, 6)
    assert site.decode.fired()["retractions"] == 1
    site.pair.decode.post("/abort_request", site.policy.tenant_keys["globex"], {"rid": "beside"})
    bystander.result()
    if site.layout == LAYOUTS["mamba"]:  # where stock SGLang goes on from a wrong state
        assert reply.is_server_error
    else:
        assert site.right.agrees(victim, reply.json()["output_ids"])
    body = greedy(victim, 2) | {"disagg_prefill_dp_rank": 9}
    lost = site.pair.send(site.pair.decode, site.policy.tenant_keys["acme"], body, next(_rooms))
    assert lost.result().is_error
    site.hit("acme", victim)
