"""Every bookkeeping fault, at every point of a request's life, in a real server; and churn without any."""

import itertools
import json
import random
import re
import types

import neighbours
import pytest
from traffic import CHECK_BYTES, Stock, events, make_policy, prompt, started_together, stream, together

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import bearer, greedy

CONFIGS = {
    "gqa-fp8-page16-overlap": ("gqa", "fp8_e4m3", 16, True),
    "gqa-bf16-page1-overlap": ("gqa", "bfloat16", 1, True),
    "mla-fp8-page64-serial": ("mla", "fp8_e4m3", 64, False),
}
NEW_TOKENS = 6
STEPS = {"prefill": 0, "middle chunk": "chunk", "decode 1": 1, "later": 3, "last": NEW_TOKENS - 1}
WHOLE = {"twice": 0, "lost": 0, "residue": 0}
salts = map(str, itertools.count())


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.long] * bool(i)) for i, name in enumerate(CONFIGS)],
)
def site(request, tmp_path_factory):
    family, kv_dtype, page, overlap = CONFIGS[request.param]
    check_bytes = kv_dtype != "bfloat16"
    policy = make_policy(
        tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""}, CHECK_BYTES * check_bytes
    )
    chunk = max(2 * page, 32)
    model, both = tiny_model(family), ["--kv-cache-dtype", kv_dtype]
    flags = [
        *("--page-size", str(page), "--chunked-prefill-size", str(chunk), "--enable-mixed-chunk"),
        *("--max-total-tokens", str(max(768, 24 * page)), "--schedule-conservativeness", "0.05"),
        *("--enable-return-hidden-states", *["--disable-overlap-schedule"] * (not overlap)),
    ]
    guarded = serve(model, *both, *flags, policy=policy.path, faults=True)
    with started_together(guarded, serve(model, *both)) as (server, stock):
        yield types.SimpleNamespace(
            server=server,
            stock=Stock(stock),
            faults=Faults(server),
            policy=policy,
            acme=policy.tenant_keys["acme"],
            globex=policy.tenant_keys["globex"],
            page=page,
            chunk=chunk,
            overlap=overlap,
            check_bytes=check_bytes,
            victim=prompt(1, 3 * chunk + 8),
            other=prompt(2, 3 * chunk + 24),
        )


def test_the_pool_is_the_one_that_was_predicted(site):
    assert "the KV pool is as predicted" in site.server.log()


def fault_for(site, name, step):
    """Position 3 is in the cached prefix, which the tree holds."""
    last = step == STEPS["last"]
    options = {
        "another tenant's page": {"kind": "foreign_page", "other": site.other, "count": site.page},
        "a sibling's page": {"kind": "foreign_page", "other": site.other, "count": site.page},
        # Just after a launch, so that the page is someone else's by the next gate. The last step has none.
        "own page freed": {"kind": "freed_in_use", "position": -2 if last else -1, "after_launch": not last},
        "tree page freed": {"kind": "freed_in_use", "position": 3, "after_launch": not last},
        "freed twice": {"kind": "freed_twice", "position": 3},
        "positions swapped": {"kind": "swap", "position": 3},
        "negative index": {"kind": "index", "position": 3, "value": -7},
        "index zero": {"kind": "index", "position": 3, "value": 0},
        "index beyond the pool": {"kind": "index", "position": 3, "value": 10**8},
        "writes another's slot": {"kind": "foreign_write", "other": site.other},
        "handed a page in use": {"kind": "handed_in_use", "other": site.other},
        "retracted": {"kind": "foreign_page", "other": site.other, "retract": True},
    }[name]
    return Fault(victim=site.victim, step=step, **options)


FAULTS = [
    *("another tenant's page", "a sibling's page", "own page freed", "tree page freed", "freed twice"),
    *("positions swapped", "negative index", "index zero", "index beyond the pool"),
    *("writes another's slot", "handed a page in use"),
]
CASES = [
    *itertools.product(FAULTS, STEPS),
    *itertools.product(["retracted"], ["prefill", "decode 1", "later"]),
]


@pytest.mark.parametrize(("name", "when"), CASES)
def test_a_fault_ends_its_request_and_nothing_else(site, name, when):
    server, step, salt = site.server, STEPS[when], next(salts)
    fault = fault_for(site, name, step)
    if fault.retract and not site.overlap:
        pytest.skip("without overlap a verdict is never pending when the scheduler plans")
    # Logprobs keep prefill from mixing with decode, and then the bystander would be the one retracted.
    streamed = CASES.index((name, when)) % 2 == 0 and not fault.retract
    server.generate(site.globex, site.victim[: site.chunk], 1, cache_salt=salt)
    site.faults.arm(fault)
    site.faults.gather(2)
    body = greedy(site.victim, NEW_TOKENS) | {"cache_salt": salt, "return_logprob": streamed}
    neighbour = site.globex if name == "a sibling's page" else site.acme
    bystander, chunks = together(
        lambda: server.generate(neighbour, site.other, 2 * NEW_TOKENS + 4, cache_salt=salt),
        lambda: (
            stream(server, site.globex, body)
            if streamed
            else [server.post("/generate", site.globex, body).json()]
        ),
    )

    fired = site.faults.fired()
    assert fired is not None
    assert fired["retractions"] == fault.retract
    *answers, end = chunks
    incident = re.fullmatch(r"kv_ownership_violation: incident (\w+)", end["error"]["message"])[1]
    assert end["error"]["code"] == 500
    right = 0 if step == "chunk" else step + fault.after_launch
    for answer in answers:
        assert len(answer["meta_info"]["output_token_logprobs"]) == len(answer["output_ids"]) <= right
        assert site.stock.agrees(site.victim, answer["output_ids"])
    assert site.stock.agrees(site.other, bystander["output_ids"])
    assert events(site.policy, "incident")[-1].items() >= {"id": incident, "tenant": "globex"}.items()
    assert site.faults.pool().items() >= WHOLE.items()

    longer = site.victim + site.stock.tokens(site.victim, NEW_TOKENS)
    probe = server.generate(site.globex, longer, 2, cache_salt=salt)
    computed_before = len(site.victim) + right - 1
    assert probe["meta_info"]["cached_tokens"] <= computed_before
    if "freed" not in name:  # the control: what was cached before the fault still is
        assert probe["meta_info"]["cached_tokens"] >= site.chunk
    assert site.stock.agrees(longer, probe["output_ids"])
    retry = server.generate(site.globex, site.victim, NEW_TOKENS, cache_salt=salt)
    assert site.stock.agrees(site.victim, retry["output_ids"])


def test_with_check_bytes_a_flipped_bit_ends_its_reader_and_is_a_miss_afterwards(site):
    """The server without the check is the control: it goes on serving the page."""
    salt, incidents = next(salts), events(site.policy, "incident")
    site.server.generate(site.globex, site.victim, 1, cache_salt=salt)
    site.faults.arm(Fault("flipped_bit", site.victim, step=0, position=2, value=1))
    *answers, end = stream(site.server, site.globex, greedy(site.victim, NEW_TOKENS) | {"cache_salt": salt})
    page = site.faults.fired()["page"]
    assert site.faults.pool().items() >= WHOLE.items()
    retry = site.server.generate(site.globex, site.victim, NEW_TOKENS, cache_salt=salt)
    new = events(site.policy, "incident")[len(incidents) :]
    if not site.check_bytes:
        assert "error" not in end and not new and retry["meta_info"]["cached_tokens"]
        return
    assert not any(answer["output_ids"] for answer in answers)
    assert [(incident["kind"], incident["page"]) for incident in new] == [("bytes", page)]
    assert end["error"]["message"] == f"kv_ownership_violation: incident {new[0]['id']}"
    assert retry["meta_info"]["cached_tokens"] == 0
    assert site.stock.agrees(site.victim, retry["output_ids"])


def test_the_incident_names_the_page_and_its_owner_and_no_secret(site):
    site.faults.arm(Fault("foreign_page", site.victim, site.other, step=2, position=5))
    site.server.generate(site.acme, site.other, cache_salt=next(salts))
    response = site.server.post("/generate", site.globex, greedy(site.victim, 4))
    assert response.status_code == 500
    assert "acme" not in response.text
    incident = events(site.policy, "incident")[-1]
    assert incident.pop("id") in response.text
    del incident["time"]
    assert incident == {
        "event": "incident",
        "kind": "owner",
        "tenant": "globex",
        "page_owner": "acme",
        "page": site.faults.fired()["page"],
        "position": 5,
        "rank": 0,
        "replica": 0,
    }
    assert not any(key in site.server.log() for key in (site.acme, site.globex))


@pytest.mark.parametrize("position", [3, -2], ids=["tree page", "own page"])
def test_a_freed_page_ends_a_request_with_several_samples(site, position):
    site.faults.arm(Fault("freed_in_use", site.victim, step=3, position=position))
    body = greedy(site.victim, NEW_TOKENS) | {"cache_salt": next(salts)}
    body["sampling_params"]["n"] = 3
    response = site.server.post("/generate", site.globex, body)
    assert site.faults.fired()
    assert (response.status_code, "kv_ownership_violation" in response.text) == (500, True)
    assert site.faults.pool().items() >= WHOLE.items()
    samples = site.server.post("/generate", site.globex, body).json()
    assert [site.stock.agrees(site.victim, sample["output_ids"]) for sample in samples] == [True] * 3


def test_no_hidden_state_of_the_bad_step_is_sent(site):
    body = greedy(prompt(3, 8), NEW_TOKENS) | {"return_hidden_states": True}
    clean = stream(site.server, site.globex, body | {"cache_salt": next(salts)})
    assert clean[-1]["meta_info"]["hidden_states"]
    site.faults.arm(Fault("index", prompt(3, 8), step=3, value=-1))
    *answers, end = stream(site.server, site.globex, body | {"cache_salt": next(salts)})
    assert "kv_ownership_violation" in end["error"]["message"]
    assert "hidden_states" not in json.dumps(end)
    for answer in answers:
        assert len(answer["output_ids"]) <= 3
        assert len(answer["meta_info"].get("hidden_states", ())) <= 3


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"kind": "free_page_freed", "step": 1}, "stray_free"),
        # No gate comes after these two, so the request is right and its release is not.
        ({"kind": "freed_in_use", "step": 3, "position": 3, "after_launch": True}, "stale_entry"),
        ({"kind": "index", "step": 3, "position": -1, "value": 10**8, "after_launch": True}, None),
    ],
)
def test_a_fault_that_harms_no_request_is_healed_too(site, fault, kind):
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()  # frees some page
    salt, before = next(salts), len(events(site.policy, "incident"))
    # The last page is then whole, or its first slot is the one that is corrupted.
    victim = site.victim[: 2 * site.chunk - 2]
    site.faults.arm(Fault(victim=victim, **fault))
    assert site.stock.agrees(
        victim, site.server.generate(site.globex, victim, 4, cache_salt=salt)["output_ids"]
    )
    assert site.faults.fired()
    assert kind is None or site.faults.pool().items() >= WHOLE.items()
    longer = victim + site.stock.tokens(victim, 4)
    again = site.server.post("/generate", site.globex, greedy(longer, 2) | {"cache_salt": salt})
    if again.status_code != 200:  # a wrong index in the tree shows when it is adopted
        assert kind is None
        again = site.server.post("/generate", site.globex, greedy(longer, 2) | {"cache_salt": salt})
    assert site.stock.agrees(longer, again.json()["output_ids"])
    assert site.faults.pool().items() >= WHOLE.items()
    (incident,) = events(site.policy, "incident")[before:]
    assert kind in (None, incident["kind"])


def test_the_scheduler_refuses_a_request_without_a_ticket(site):
    site.faults.drop_ticket()
    refused = site.server.post("/generate", site.acme, greedy(site.other, 2))
    assert (refused.status_code, "ticket" in refused.text) == (403, True)
    assert site.stock.agrees(site.other, site.server.generate(site.acme, site.other)["output_ids"])


def test_churn_raises_no_false_alarm_and_gives_stocks_tokens(site):
    server, rng = site.server, random.Random(0)
    stems = [prompt(seed, length) for seed, length in ((10, 70), (11, 33), (12, 140))]
    prompts = [stem + prompt(seed, seed % 23) for stem in stems for seed in (23, 24, 40, 61)]
    longest = max(64, 2 * site.page)
    site.stock.learn(prompts, longest)
    incidents, seen = events(site.policy, "incident"), []

    def call(kind, tokens, new_tokens):
        key, body = rng.choice([site.acme, site.globex]), greedy(tokens, new_tokens)
        body["sampling_params"]["ignore_eos"] = False  # or SGLang sets memory aside, and never retracts
        if kind == "logprobs":
            body |= {"return_logprob": True, "logprob_start_len": rng.choice([0, 20])}
        if kind == "samples":
            body["sampling_params"]["n"] = 2

        def send():
            if kind == "disconnect":
                with server.http.stream(
                    "POST", "/generate", json=body | {"stream": True}, headers=bearer(key)
                ) as r:
                    next(r.iter_lines())
                return
            answers = server.post("/generate", key, body).raise_for_status().json()
            seen.extend((tokens, answer) for answer in (answers if kind == "samples" else [answers]))

        return send

    for wave in range(4):
        if wave % 2:
            kinds = ["plain", "plain", "logprobs", "samples", "disconnect"] * 3
            together(*(call(kind, rng.choice(prompts), rng.randrange(1, 24)) for kind in kinds))
        else:  # more than the pool can decode at once
            site.faults.gather(16)
            together(*(call("plain", rng.choice(prompts), longest if wave else 3) for _ in range(16)))
        assert site.faults.pool().items() >= WHOLE.items()
        if wave == 2:
            server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
            assert site.faults.pool().items() >= (WHOLE | {"cached": 0}).items()

    assert events(site.policy, "incident") == incidents
    assert all(site.stock.agrees(tokens, answer["output_ids"]) for tokens, answer in seen)
    assert any(answer["meta_info"]["num_retractions"] for _, answer in seen)
    assert any(answer["meta_info"]["cached_tokens"] for _, answer in seen)


@pytest.mark.parametrize("name", neighbours.pairs(chunk=32))
def test_a_reply_is_what_its_request_gets_alone(site, name):
    """Each pair's control is in test_stock_faults.py."""
    assert not neighbours.pair_differences(site.server, site.acme, neighbours.pairs(site.chunk)[name])


def test_requests_with_different_options_share_a_batch(site):
    bodies = neighbours.mixed_options()
    responses = neighbours.send_together(site.server, site.acme, *bodies)
    assert not neighbours.differences(site.server, site.acme, bodies, responses)


def test_a_row_without_a_distribution_troubles_no_other(site):
    plain = neighbours.body(14, 8)
    responses = neighbours.send_together(site.server, site.acme, plain, neighbours.barred(10))
    assert not neighbours.differences(site.server, site.acme, [plain], responses[:1])


def test_a_refused_request_for_a_sampling_mask_troubles_no_other(site):
    bodies = [
        neighbours.body(length, tokens, return_sampling_mask=True) for length, tokens in ((14, 1), (10, 0))
    ]
    served, refused = neighbours.send_together(site.server, site.acme, *bodies)
    assert served.json()["meta_info"]["output_token_sampling_mask"] == [served.json()["output_ids"]]
    assert refused.status_code == 400
    assert "max_new_tokens" in refused.text


@pytest.mark.parametrize("step", [0, 2])
def test_a_withheld_step_sends_no_sampling_mask_and_shifts_no_other(site, step):
    victim, other = (
        neighbours.body(length, 6, return_sampling_mask=True, cache_salt=next(salts)) for length in (14, 10)
    )
    site.faults.arm(Fault("index", victim["input_ids"], step=step, position=3, value=10**8))
    site.faults.gather(2)
    chunks, bystander = together(
        lambda: stream(site.server, site.acme, victim),
        lambda: site.server.post("/generate", site.acme, other).json(),
    )
    assert site.faults.fired()
    assert "kv_ownership_violation" in json.dumps(chunks[-1])
    sent = [len(chunk["meta_info"]["output_token_sampling_mask"]) for chunk in chunks if "meta_info" in chunk]
    assert max(sent, default=0) == step
    assert bystander["meta_info"]["output_token_sampling_mask"] == [
        [token] for token in bystander["output_ids"]
    ]
