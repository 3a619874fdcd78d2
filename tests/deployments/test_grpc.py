"""`--grpc-mode`, with the generated client of SGLang's protocol."""

import contextlib
import ssl
import subprocess
import types

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import sglang_scheduler_pb2 as proto
from smg_grpc_proto import sglang_scheduler_pb2_grpc as stubs
from traffic import events, eventually, make_policy, prompt

from kvguard.sglang.versions import IS_1_0
from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.ports import free_port
from kvguard.testing.server import bearer, greedy

pytestmark = [pytest.mark.long, pytest.mark.skipif(IS_1_0, reason="its --grpc-mode is only for encoders")]

Code = grpc.StatusCode
SERVICE = proto.DESCRIPTOR.services_by_name["SglangScheduler"]
DIRECT = [("grpc.enable_http_proxy", 0)]


@contextlib.contextmanager
def serving(*flags, **options):
    sidecar = free_port()
    flags += ("--grpc-mode", "--smg-http-sidecar-port", str(sidecar))
    with (
        serve(tiny_model(), *flags, **options) as server,
        grpc.insecure_channel(server.url.removeprefix("http://"), DIRECT) as channel,
        httpx.Client(base_url=f"http://127.0.0.1:{sidecar}", timeout=120, trust_env=False) as http,
    ):
        yield types.SimpleNamespace(
            server=server, channel=channel, stub=stubs.SglangSchedulerStub(channel), http=http
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tenants = {"acme": "", "globex": "", "single": "max_running_requests = 1", "users": 'scope = "user"'}
    policy = make_policy(tmp_path_factory.mktemp("policy"), tenants)
    with serving(policy=policy.path, faults=True) as site:
        vars(site).update(policy=policy, admin=policy.admin_key, **policy.tenant_keys)
        yield site


def request(tokens, count=4, sampling=(), **fields):
    params = proto.SamplingParams(**{"max_new_tokens": count, "ignore_eos": True, **dict(sampling)})
    given = proto.TokenizedInput(input_ids=tokens)
    return proto.GenerateRequest(tokenized=given, sampling_params=params, **fields)


def as_(key, **more):
    pairs = bearer(key) | {name.replace("_", "-"): value for name, value in more.items()}
    return {"metadata": [(name.lower(), value) for name, value in pairs.items()], "timeout": 120}


def complete(site, key, message, **more):
    return list(site.stub.Generate(message, **as_(key, **more)))[-1].complete


def failure(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code(), error.value.details()


@contextlib.contextmanager
def running(site, key, **fields):
    responses = site.stub.Generate(request(prompt(9, 8), 6000, stream=True, **fields), **as_(key))
    next(responses)
    try:
        yield responses
    finally:
        responses.cancel()


def running_count(site, name):
    return site.http.get("/kvguard/status", headers=bearer(site.admin)).json()["tenants"][name]["running"]


def test_the_owner_hits_over_either_protocol_and_a_neighbour_does_not(site):
    tokens = prompt(1, 40)
    answers = [complete(site, key, request(tokens)) for key in (site.acme, site.acme, site.globex)]
    assert [answer.cached_tokens for answer in answers] == [0, 39, 0]
    over_http = site.http.post("/generate", json=greedy(tokens, 4), headers=bearer(site.acme)).json()
    assert over_http["meta_info"]["cached_tokens"] == 39
    assert [list(answer.output_ids) for answer in answers] == [over_http["output_ids"]] * 3
    users = [complete(site, site.users, request(tokens), x_user_id=user) for user in ("a", "a", "b")]
    assert [answer.cached_tokens for answer in users] == [0, 39, 0]


def test_without_a_key_only_health_answers_and_unlisted_methods_do_not_exist(site):
    def outcome(method, key):
        call = site.channel.unary_stream(f"/{SERVICE.full_name}/{method}")
        try:
            list(call(b"", **as_(key)))
        except grpc.RpcError as error:
            return error.code()
        return Code.OK

    closed = dict.fromkeys(SERVICE.methods_by_name, Code.UNIMPLEMENTED) | {"HealthCheck": Code.OK}
    keyed = ("Generate", "Embed", "Abort", "GetModelInfo")
    for key in (None, "kvg_wrong"):
        assert {name: outcome(name, key) for name in closed} == closed | dict.fromkeys(
            keyed, Code.UNAUTHENTICATED
        )
    assert [name for name in closed if outcome(name, site.admin) is Code.UNIMPLEMENTED] == [
        name for name in closed if name not in (*keyed, "HealthCheck")
    ]
    assert outcome("Generate", site.admin) is Code.PERMISSION_DENIED
    assert site.stub.HealthCheck(proto.HealthCheckRequest()).healthy
    standard = health_pb2_grpc.HealthStub(site.channel).Check(health_pb2.HealthCheckRequest())
    assert standard.status == health_pb2.HealthCheckResponse.SERVING
    assert site.stub.GetModelInfo(proto.GetModelInfoRequest(), **as_(site.acme)).is_generation
    assert site.http.post("/start_profile").status_code == 401
    assert events(site.policy, "refusal")


@pytest.mark.parametrize(
    ("message", "code", "says"),
    [
        (request([]), Code.INVALID_ARGUMENT, "empty"),
        (request([10**6]), Code.INVALID_ARGUMENT, "token ids must be"),
        (request([5] * 17000), Code.INVALID_ARGUMENT, "context"),
        (request([5], sampling={"top_p": 7}), Code.INVALID_ARGUMENT, "top_p"),
        (request([5], sampling={"logit_bias": {"x": 1}}), Code.INVALID_ARGUMENT, "logit_bias"),
        (request([5], input_embeds=[1.0]), Code.INVALID_ARGUMENT, "input_embeds is not allowed"),
        (request([5], custom_logit_processor="x"), Code.INVALID_ARGUMENT, "custom_logit_processor is not"),
        (request([5], mm_inputs={"image_data": [b"x"]}), Code.INVALID_ARGUMENT, "mm_inputs is not allowed"),
        (request([5], lora_id="another's"), Code.PERMISSION_DENIED, "no such LoRA adapter"),
        (request([5], request_id="x" * 2000, stream=True), Code.INVALID_ARGUMENT, "at most 1,024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_is_refused_by_name(site, message, code, says):
    got, details = failure(lambda: complete(site, site.acme, message))
    assert says in details and got is code


def test_a_message_that_is_none_or_too_large_is_refused(site):
    call = site.channel.unary_stream(f"/{SERVICE.full_name}/Generate")
    assert failure(lambda: list(call(b"\xff\xff", **as_(site.acme))))[0] is Code.INVALID_ARGUMENT
    assert failure(lambda: list(call(bytes(9 * 2**20), **as_(site.acme))))[0] is Code.RESOURCE_EXHAUSTED
    assert complete(site, site.acme, request([5])).completion_tokens == 4


def test_an_id_belongs_to_its_tenant(site):
    with running(site, site.acme, request_id="job") as responses:
        site.stub.Abort(proto.AbortRequest(request_id="job"), **as_(site.globex))
        assert complete(site, site.globex, request([5], request_id="job")).finish_reason == "length"
        assert running_count(site, "acme") == 1
        site.stub.Abort(proto.AbortRequest(request_id="job"), **as_(site.acme))
        *_, last = responses
    assert (last.request_id, last.complete.finish_reason) == ("job", "abort")


def test_a_limit_holds_until_the_client_cancels(site):
    with running(site, site.single):
        assert failure(lambda: complete(site, site.single, request([5])))[0] is Code.RESOURCE_EXHAUSTED
    eventually(lambda: running_count(site, "single") == 0)
    assert complete(site, site.single, request([5])).completion_tokens == 4


def test_a_purge_ends_a_stream(site):
    with running(site, site.globex) as responses:
        site.http.post(
            "/kvguard/purge", json={"tenant": "globex"}, headers=bearer(site.admin)
        ).raise_for_status()
        code, details = failure(lambda: list(responses))
    assert code is Code.ABORTED and "purged" in details


def test_a_fault_ends_a_stream_before_its_token(site):
    victim, other, faults = prompt(2, 30), prompt(3, 30), Faults(site.server)
    faults.arm(Fault("foreign_page", victim, other, step=2, count=8))
    complete(site, site.acme, request(other))
    tokens = []

    def read():
        for response in site.stub.Generate(request(victim, 6, stream=True), **as_(site.globex)):
            tokens.extend(response.chunk.token_ids)

    code, details = failure(read)
    assert faults.fired() and code is Code.INTERNAL and "kv_ownership_violation" in details
    assert len(tokens) <= 2
    assert tokens == complete(site, site.globex, request(victim)).output_ids[: len(tokens)]


def test_replies_are_those_of_sglangs_own_grpc_server(site):
    logprobs = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7, 8]}
    messages = [
        request(prompt(20, 9), request_id="plain"),
        request(prompt(21, 9), request_id="logprobs", logprob_start_len=0, **logprobs),
        request(prompt(22, 9), 9, {"logit_bias": {"77": 99}, "stop_token_ids": [77], "ignore_eos": False}),
        request(prompt(23, 9), 9, {"regex": "yes|no", "ignore_eos": False}, request_id="grammar"),
    ]
    streamed = request(prompt(24, 9), 12, request_id="streamed", stream=True, sampling={"n": 2})

    def samples(responses):
        return [
            [t for r in responses if r.chunk.index == index for t in r.chunk.token_ids] for index in (0, 1)
        ]

    env = {"SMG_SGLANG_SERVICER_KV_EVENTS": "0"}
    with serving("--skip-server-warmup", env=env) as stock:
        for message in messages:
            assert list(site.stub.Generate(message, **as_(site.acme))) == list(stock.stub.Generate(message))
        ours, theirs = (list(each.stub.Generate(streamed, **as_(site.acme))) for each in (site, stock))
    assert samples(ours) == samples(theirs) and len(samples(ours)[1]) == 12
    assert sorted(r.complete.index for r in ours if r.HasField("complete")) == [0, 1]


@pytest.mark.matrix
def test_an_embedding_model_over_tls(tmp_path):
    subject = ("-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1")
    key, chain = tmp_path / "key.pem", tmp_path / "chain.pem"
    made = ("-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", chain)
    subprocess.run(["openssl", "req", *made, *subject], check=True, capture_output=True)
    policy = make_policy(tmp_path, {"acme": ""})
    acme, tokens = policy.tenant_keys["acme"], prompt(4, 9)
    flags = (
        "--is-embedding",
        "--ssl-keyfile",
        str(key),
        "--ssl-certfile",
        str(chain),
        "--skip-server-warmup",
    )
    message = proto.EmbedRequest(tokenized={"input_ids": tokens})
    with serving(*flags, policy=policy.path) as site:
        assert failure(lambda: site.stub.Embed(message, **as_(acme)))[0] is Code.UNAVAILABLE
        trusted = grpc.ssl_channel_credentials(chain.read_bytes())
        with grpc.secure_channel(site.server.url.removeprefix("http://"), trusted, DIRECT) as channel:
            answer = stubs.SglangSchedulerStub(channel).Embed(message, **as_(acme))
        url, context = (
            site.http.base_url.copy_with(scheme="https", path="/encode"),
            ssl.create_default_context(cafile=chain),
        )
        over_http = httpx.post(
            url, json={"input_ids": tokens}, headers=bearer(acme), verify=context, trust_env=False
        )
    assert list(answer.embedding) == pytest.approx(over_http.json()["embedding"], abs=1e-5)
    assert (answer.embedding_dim, answer.prompt_tokens) == (128, 9)
