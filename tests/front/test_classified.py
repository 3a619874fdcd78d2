"""A route or field that a later SGLang adds is closed until someone has looked at it. These tests say so."""

import dataclasses
import inspect
import re

import pytest
from sglang.srt.entrypoints.http_server import app
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput, SessionParams
from sglang.srt.sampling.sampling_params import SamplingParams

from kvguard.serving.refusals import Refusal
from kvguard.serving.routes import ROUTES, find_route
from kvguard.sglang.http import fields, ranges
from kvguard.sglang.versions import RESPONSE_STORES


def paths(routes):
    for route in routes:
        included = getattr(route, "original_router", None)
        yield from paths(included.routes) if included else [route.path]


def test_every_route_is_classified():
    live = set(paths(app.routes))
    assert {"/generate", "/v1/loads", "/v1/realtime"} <= live
    assert live - ROUTES.keys() == set()


def test_every_request_field_is_classified():
    live = {
        field.name for kind in (GenerateReqInput, EmbeddingReqInput) for field in dataclasses.fields(kind)
    }
    assert live - fields.CLASSIFIED == set()


def test_every_field_that_gets_through_has_a_range():
    rules = ranges.Ranges(100)
    through = fields.PASSED | fields.GUARDED | fields.DISAGGREGATED
    assert through == rules.per_prompt.keys() | rules.per_request.keys() | ranges.CHECKED_ELSEWHERE
    # With SGLang's working state, a client could skip its validation.
    internal = {
        "is_normalized",
        "stop_strs",
        "stop_regex_strs",
        "stop_str_max_len",
        "stop_regex_max_len",
    }
    assert set(SamplingParams.__struct_fields__) ^ rules.sampling.keys() == internal
    assert set(SessionParams.__struct_fields__) == rules.session.keys()


def test_a_field_that_sglang_adds_starts_closed():
    @dataclasses.dataclass
    class Later(GenerateReqInput):
        share_with: str | None = None

    fields.screen(Later(text="hello"), raw=False, disaggregated=False)
    with pytest.raises(Refusal, match="share_with"):
        fields.screen(Later(text="hello", share_with="all"), raw=False, disaggregated=False)


def test_fields_that_would_reach_past_the_tenant_are_cleared():
    given = {"priority": 9, "lora_id": "x", "http_worker_ipc": "x", "mm_hashes": ["0f"], "custom_labels": {}}
    request = GenerateReqInput(text="hello", **given)
    fields.screen(request, raw=True, disaggregated=False)
    assert [getattr(request, name) for name in given] == [None] * len(given)


def test_routes_are_found_below_a_root_path():
    assert find_route("POST", "/llm/generate", "/llm").path == "/generate"
    assert find_route("POST", "/llmgenerate", "/llm").access == "nobody"
    assert find_route("DELETE", "/v1/responses/resp_1").access == "nobody"
    assert find_route("MADEUP", "/health").access == "nobody"


def test_every_store_of_the_responses_api_is_held_by_tenant():
    source = inspect.getsource(OpenAIServingResponses.__init__)
    found = set(re.findall(r"self\.(\w+)(?:: .*)? = (?:{}|set\(\)|\w*[Dd]ict\(\))", source))
    assert found - {"default_sampling_params"} == set(RESPONSE_STORES)
