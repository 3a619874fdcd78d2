"""Stop patterns, grammars and tool schemas on a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvguard.sglang.versions import IS_1_0
from kvguard.testing import tiny_model

SLOW_TO_COMPILE = {"type": "object", "properties": {}}
SLOW_TO_COMPILE["properties"] = {f"p{n}": {"type": "string", "maxLength": 50 + n} for n in range(1000)}
SLOW_TO_MATCH = "root ::= s\ns ::= s s s s | s s | [a-z]"
SLOW_STOP = r"(?s)(?=(.|..|...)+[\x01\x02])"
ENDLESS = {"ebnf": SLOW_TO_MATCH, "max_new_tokens": 2000, "min_new_tokens": 2000}


def generate(site, who="acme", **params):
    params = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True} | params
    return site.post("/generate", who, {"text": "The old dog", "sampling_params": params})


def refusal(response):
    assert response.status_code == 400, response.text
    return response.text


def test_a_stop_pattern_stops_where_python_finds_it(site):
    whole = generate(site).json()["text"]
    stopped = generate(site, stop_regex=["never matches", r"\w\s\w+$"]).json()
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": r"\w\s\w+$"}
    assert whole.startswith(stopped["text"]) and stopped["meta_info"]["completion_tokens"] < 40


@pytest.mark.skipif(IS_1_0, reason="this SGLang refuses such patterns itself")
def test_a_stop_pattern_that_backtracks_is_served_or_ends_its_own_request(site):
    assert generate(site, stop_regex=r"(.*.*)*\x01\x02").json()["text"] == generate(site).json()["text"]
    assert generate(site, stop_regex="((a{0,4000000000}){0,4000000000}){0,4000000000}\x01").status_code == 200
    slow = generate(site, stop_regex=SLOW_STOP)
    assert "stop_regex takes too long" in refusal(slow)
    assert generate(site, stop_regex=r"(?<=\w) ").json()["meta_info"]["finish_reason"]["type"] == "stop"


@pytest.mark.parametrize("pattern", ["(", "(?<=a*)b", "((a{999}){999}){999}", ["a", "[z-a]"]])
def test_an_invalid_stop_pattern_is_named(site, pattern):
    assert "stop_regex" in refusal(generate(site, stop_regex=pattern))
    body = {"model": "tiny", "prompt": "a", "stop_regex": pattern}
    assert "stop_regex" in refusal(site.post("/v1/completions", "acme", body))


def test_grammars_that_work_and_that_do_not(site):
    assert generate(site, regex="(yes|no)", ignore_eos=False).json()["text"] in ("yes", "no")
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    answer = generate(site, json_schema=json.dumps(schema), max_new_tokens=3).json()["text"]
    assert answer.startswith("{")
    assert "compile" in refusal(generate(site, regex="("))
    assert "compile" in refusal(generate(site, structural_tag='{"structures": 7, "triggers": []}'))
    assert "ebnf" in refusal(generate(site, ebnf="#" * 2**21))


@pytest.mark.parametrize(
    "params", [{"ebnf": "root ::= root"}, {"regex": "a", "min_new_tokens": 9, "ignore_eos": False}]
)
def test_a_grammar_that_allows_no_token_ends_only_its_request(site, params):
    with site.stream("globex") as neighbour:
        assert "allows no next token" in refusal(generate(site, temperature=1, **params))
        assert site.goes_on(neighbour)


def test_a_grammar_that_is_slow_to_match_ends_only_its_request(site):
    assert "too long to match" in refusal(generate(site, **ENDLESS))
    assert generate(site, "globex", regex="[ab]{3}", ignore_eos=False).status_code == 200


def test_tool_schemas_are_checked(site):
    def chat(parameters):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        return site.post("/v1/chat/completions", "acme", body | {"tools": tools})

    def properties(count, last="string"):
        fields = {f"p{n}": {"type": "string", "pattern": "a{9}"} for n in range(count)}
        return {"type": "object", "properties": fields | {"last": {"type": last}}}

    assert chat(properties(20)).status_code == 200
    assert "/properties/last/type" in refusal(chat(properties(5000, last="nonsense")))


@pytest.fixture(scope="module")
def two_ranks(new_site):
    env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_GRAMMAR_MAX_POLL_ITERATIONS": "4000"}
    with new_site().running(tiny_model(), "--tp-size", "2", **env) as site:
        yield site


@pytest.mark.long
def test_ranks_stay_in_step_when_time_runs_out(two_ranks):
    before = generate(two_ranks, "globex").json()["text"]
    assert "stop_regex" in refusal(generate(two_ranks, stop_regex=SLOW_STOP))
    assert "too long to match" in refusal(generate(two_ranks, **ENDLESS))
    assert generate(two_ranks, "globex", stop_regex=r"\x01").json()["text"] == before


@pytest.mark.long
def test_grammars_that_are_slow_to_compile_delay_only_their_sender(two_ranks):
    site = two_ranks
    with ThreadPoolExecutor(4) as pool:
        schemas = [json.dumps(SLOW_TO_COMPILE | {"title": str(n)}) for n in range(4)]
        slow = [pool.submit(generate, site, json_schema=schema) for schema in schemas]
        site.until(lambda: site.status()["tenants"].get("acme", {}).get("running") == 4)
        assert generate(site, "globex", regex="b+", max_new_tokens=3).status_code == 200
        assert not any(future.done() for future in slow)
        assert {future.result().status_code for future in slow} == {400}
    assert generate(site, "globex").status_code == 200
