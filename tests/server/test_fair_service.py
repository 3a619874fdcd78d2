"""G12 on a real server. The tests assert in which order answers come, never how fast."""

import functools
import random
import types

import pytest
from floods import flood, prompts
from traffic import Stock, eventually, make_policy, prompt, together

from kvguard.policy import Policy
from kvguard.testing import Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

SLOTS, QUEUE = 4, 100
FLAGS = f"--max-running-requests {SLOTS} --max-queued-requests {QUEUE} --chunked-prefill-size 32".split()
FLAGS += ["--max-total-tokens", "2048"]
VARIANTS = {
    "overlap": [],
    "mixed": ["--enable-mixed-chunk", "--disable-overlap-schedule", "--page-size", "16"],
}
TENANTS = {
    "flood": "",
    "light": "",
    "reference": "",
    "heavy": "weight = 3",
    "capped": "max_running_tokens = 120",
}
PENALTIES = {"frequency_penalty": -0.05, "presence_penalty": 0.5, "repetition_penalty": 1.05}


def connect(server, keys):
    return types.SimpleNamespace(
        server=server,
        post=lambda who, body: server.post("/generate", keys.get(who), body),
        send=lambda who, *args: server.generate(keys.get(who), *args),
        flood=lambda who, *args, **kwargs: flood(server, keys.get(who), *args, **kwargs),
    )


@pytest.fixture(scope="module", params=VARIANTS)
def guarded(request, tmp_path_factory):
    policy = make_policy(tmp_path_factory.mktemp("policy"), TENANTS)
    with serve(tiny_model(), *FLAGS, *VARIANTS[request.param], policy=policy.path, faults=True) as server:
        site = connect(server, policy.tenant_keys)
        site.policy = policy
        yield site


@pytest.fixture
def site(guarded):
    yield guarded
    assert Faults(guarded.server).pool().items() >= {"twice": 0, "lost": 0, "residue": 0}.items()


def reference(site):
    """The answers that a tenant gets while it is alone, when SGLang schedules by itself."""
    return Stock(types.SimpleNamespace(post=lambda _path, _key, body: site.post("reference", body)))


def ended_before_the_neighbour(site, batch, new_tokens):
    with site.flood("flood", batch, new_tokens) as running:
        site.send("light", prompt(1, 16), 4)
        return len(running.ended)


def ends_before_a_long_prompt(site):
    """A short prompt is sent once the scheduler has logged the long one's first chunk."""
    logged = len(site.server.log())
    with site.flood("flood", prompts(2, 1, 1900), 1, begun=0) as running:
        eventually(lambda: "#new-token: 32" in site.server.log()[logged:])
        site.send("light", prompt(3, 16), 4)
        return not running.latest


def status_beside_a_full_queue(site):
    with (
        site.flood("flood", prompts(4, SLOTS), 480, begun=SLOTS),
        site.flood("flood", prompts(5, QUEUE), 480, begun=0),
    ):
        eventually(lambda: site.server.log().rpartition("#queue-req: ")[2].startswith(str(QUEUE)))
        return [site.post(who, greedy(prompt(6, 16), 2)).status_code for who in ("flood", "light")]


def penalized(site, interrupt):
    """The answers of a batch that takes every slot, and how often they were retracted."""
    with site.flood("flood", prompts(7, SLOTS), 80, begun=SLOTS, **PENALTIES) as running:
        interrupt()
        return [answer["output_ids"] for answer in running.wait()], running.retractions()


def test_on_stock_a_neighbour_waits_for_the_flood():
    with serve(tiny_model(), *FLAGS) as server:
        site = connect(server, {})
        assert ended_before_the_neighbour(site, prompts(1, 80), 8) >= 80 - 2 * SLOTS
        assert ended_before_the_neighbour(site, prompts(2, SLOTS), 100) > 0
        assert not ends_before_a_long_prompt(site)
        assert status_beside_a_full_queue(site) == [503, 503]


def test_a_neighbour_is_served_in_the_middle_of_a_flood(site):
    assert ended_before_the_neighbour(site, prompts(1, 80), 24) < 40


def test_a_flood_of_prompts_does_not_stop_a_neighbours_output(site):
    assert ended_before_the_neighbour(site, prompts(8, 100, 64), 1) < 70


def test_a_short_prompt_passes_a_long_one_between_its_chunks(site):
    assert ends_before_a_long_prompt(site)


def test_a_full_queue_refuses_the_tenant_that_fills_it(site):
    assert status_beside_a_full_queue(site) == [503, 200]


def test_requests_that_give_up_their_slots_go_on_with_the_right_tokens(site):
    batch, alone = prompts(9, SLOTS), reference(site)
    with site.flood("flood", batch, 100, begun=SLOTS) as running:
        answers = [site.send("light", prompt(seed, 16), 4) for seed in range(3)]
        assert not running.ended
        resumed = running.wait()
    assert 1 <= running.retractions() <= 3
    alone.learn(batch, 100)
    assert all(alone.agrees(tokens, a["output_ids"]) for tokens, a in zip(batch, resumed, strict=True))
    assert all(alone.agrees(prompt(seed, 16), answer["output_ids"]) for seed, answer in enumerate(answers))


def test_a_retracted_request_keeps_its_penalties(site):
    def interrupt():
        for seed in range(3):
            site.send("light", prompt(seed, 16), 4)

    (undisturbed, never), (resumed, retractions) = penalized(site, lambda: None), penalized(site, interrupt)
    assert never == 0 < retractions
    assert resumed == undisturbed


def test_a_large_request_is_not_starved_by_small_ones(site):
    with site.flood("flood", prompts(10, 90, 60), 40) as running:
        site.send("light", prompt(11, 1900), 1)
        assert len(running.ended) < 70


def test_service_follows_weights(site):
    with site.flood("flood", prompts(12, 48), 10) as light, site.flood("heavy", prompts(13, 48), 10) as heavy:
        before = len(light.ended)
        heavy.wait()
        assert 48 / 5 < len(light.ended) - before < 48 / 2


def test_tenants_that_crowd_the_pool_all_get_the_right_tokens(site):
    def client(seed):
        rng, answers = random.Random(seed), []
        for number in range(3):
            tokens = prompt(100 * seed + number, rng.choice([5, 20, 90, 700]))
            who = ("flood", "flood", "flood", "light", "heavy", "capped")[seed % 6]
            answers.append((tokens, site.send(who, tokens, rng.choice([1, 3, 40]))["output_ids"]))
        return answers

    answers = together(*(functools.partial(client, seed) for seed in range(9)))
    alone = reference(site)
    alone.learn([tokens for own in answers for tokens, _ in own], 3)
    assert all(alone.agrees(tokens, output[:3]) for own in answers for tokens, output in own)


def most_at_once(site, who, new_tokens):
    """How many requests had begun by the time that the first one ended."""
    with site.flood(who, prompts(14, SLOTS), new_tokens) as running:
        running.wait()
    return running.begun_at_first_end


def test_max_running_tokens_makes_more_wait_and_follows_a_reload(site):
    at_once = functools.partial(most_at_once, site, "capped")
    assert [at_once(new_tokens) for new_tokens in (14, 15, 44, 110)] == [4, 3, 2, 1]
    unbounded = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stop": list("aeiou")}
    site.server.post("/v1/chat/completions", site.policy.tenant_keys["capped"], unbounded).raise_for_status()
    path, admin = site.policy.path, site.policy.admin_key
    before = path.read_text()
    edited = before.replace("max_running_tokens = 120", "")
    path.write_text(edited.replace("[defaults]\n", "[defaults]\nmax_running_tokens = 60\n"))
    try:
        wanted = Policy.load(path).fingerprint
        eventually(
            lambda: site.server.get("/kvguard/status", admin).json()["policy"]["fingerprint"] == wanted
        )
        assert at_once(14) == most_at_once(site, "flood", 14) == 2
    finally:
        path.write_text(before)
