"""A launch is judged from its flags, its policy and its model's configuration, as the start judges it."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
from sglang.srt import platforms
from sglang.srt.server_args import ServerArgs
from traffic import CHECK_BYTES, make_policy

from kvguard import UnguardedError, cli
from kvguard.policy import Policy
from kvguard.sglang import start, versions
from kvguard.sglang.attention import registration
from kvguard.sglang.flags import features, support, tested
from kvguard.sglang.flags.obstacle import Level
from kvguard.sglang.pools import families, kinds
from kvguard.sglang.preflight import command, gpus, settings
from kvguard.testing import StartError, serve, tiny_model

BENCH = runpy.run_path(str(Path(__file__).parents[2] / "bench/recipes.py"))
CONFIGS = BENCH["STAND_INS"]
SHORT_WINDOW = """--json-model-override-args '{"sliding_window": 64}'"""
UNCHECKED = "\n[guard]\ncheck_pages = false\n"
PUBLIC = '\n[[public_prefixes]]\nname = "p"\ntoken_ids = [1, 2, {}]\n'
SECRET = "hunter2"
REJECTED = f"Rejected by SGLang {versions.VERSION}"


@pytest.fixture(autouse=True)
def _contained(monkeypatch):
    """The command would load SGLang's plugins into this process, and silence its logs."""
    monkeypatch.setattr(command, "load_plugins", registration.register)
    registration.register()
    with mock.patch.dict(os.environ, KVGUARD_DEBUG="1"):
        yield


@pytest.fixture
def judge(tmp_path_factory):
    """The model's folder has nothing but its configuration."""

    def judge(line="", model="mha", policy="", tenant="", gpu="h100"):
        folder = tmp_path_factory.mktemp("launch")
        (folder / "config.json").write_text(json.dumps(CONFIGS[model] if isinstance(model, str) else model))
        flags = ["--model-path", str(folder), *shlex.split(line), "--radix-cache-backend", "kvguard"]
        loaded = Policy.load(make_policy(folder, {"acme": tenant}, policy).path)
        return command.judge_command(flags, loaded, gpu)

    return judge


def named(report):
    return [obstacle.feature for obstacle in report.obstacles]


@pytest.mark.parametrize(
    ("model", "line", "pool", "level"),
    [
        ("mha", "--tp 8 --kv-cache-dtype fp8_e4m3", "MHA or GQA", Level.GUARDED),
        ("mla", "--enable-hierarchical-cache", "MLA", Level.GUARDED),
        ("dsa", "", "sparse MLA", Level.GUARDED),
        ("swa", "", "MHA or GQA with sliding windows", Level.GUARDED),
        ("swa", "--disable-hybrid-swa-memory", "MHA or GQA", Level.GUARDED),
        ("mamba", "", "MHA or GQA with Mamba states", Level.GUARDED),
        ("swa", "--enable-hierarchical-cache", "MHA or GQA with sliding windows", Level.GUARDED),
        ("mamba", "--enable-hierarchical-cache", "MHA or GQA with Mamba states", Level.GUARDED),
        ("dsv4", "", "DeepSeek V4's compressed attention with sliding windows", Level.GUARDED),
        ("dsv4", SHORT_WINDOW, "compressed attention with another kind of window", Level.NAMESPACES_ONLY),
        ("minimax_sparse", "", "MiniMax's sparse attention", Level.GUARDED),
    ],
)
def test_the_configuration_tells_the_pool_and_the_level(judge, model, line, pool, level):
    checked, unchecked = judge(line, model), judge(line, model, UNCHECKED)
    assert (checked.pool, checked.level) == (pool, level), checked.obstacles
    assert named(checked) == ["KV pool"] * (level is not Level.GUARDED)
    assert all("check_pages = false" in str(obstacle) for obstacle in checked.obstacles)
    assert (unchecked.level, unchecked.obstacles) == (Level.NAMESPACES_ONLY, [])
    assert "check_pages is off" in unchecked.given_up[0]


@pytest.mark.parametrize(
    ("name", "line", "objection"),
    [
        ("fp8_e4m3", "prefill", None),
        ("fp8_e4m3", "prefill --kv-cache-dtype fp8_e4m3", None),
        ("fp4", "decode", None),
        ("fp4", "prefill", "Set it to fp8_e4m3 or fp8_e5m2"),
        ("fp8_e4m3", "prefill --kv-cache-dtype fp8_e5m2", "quantized already"),
        ("fp8_e4m3", "prefill --disaggregation-enable-kv-checksum", "own checksum"),
    ],
)
def test_a_cast_that_cannot_work_is_named(judge, monkeypatch, name, line, objection):
    monkeypatch.setenv("KVGUARD_PREFILL_SERVERS", "127.0.0.1:8998")
    monkeypatch.setenv("KVGUARD_DECODE_KV_CACHE_DTYPE", name)
    found = judge(f"--disaggregation-mode {line}", "mla", PUBLIC.format(7)).obstacles
    assert [objection in str(obstacle) for obstacle in found] == [True] * bool(objection), found


@pytest.mark.parametrize("policy", ["", UNCHECKED])
@pytest.mark.parametrize(
    ("model", "line", "obstacle"),
    [
        ("swa", "--hicache-storage-backend file", "HiCache storage on this model"),
        ("mamba", "--hicache-storage-backend file", "HiCache storage on this model"),
        ("swa", "--tp 2 --attn-dp-size 2", "HiCache with other features on this model"),
        ("swa", "--disaggregation-mode prefill", "HiCache with other features on this model"),
        ("mamba", "--speculative-algorithm NEXTN", "HiCache with other features on this model"),
        ("mamba", "--mamba-radix-cache-strategy extra_buffer_lazy", "HiCache on this model"),
    ],
)
def test_a_hybrid_gets_the_host_tier_alone(judge, model, line, obstacle, policy):
    report = judge(f"--enable-hierarchical-cache {line}", model, policy)
    assert report.level is Level.REFUSED and obstacle in named(report)


@pytest.mark.parametrize("model", ["dsv4", "minimax_sparse"])
def test_a_pool_whose_copies_are_not_followed_cannot_be_copied(judge, model):
    assert named(judge("--enable-hierarchical-cache", model)) == ["HiCache on this model"]
    assert "Disaggregation on this model" in named(judge("--disaggregation-mode prefill", model))


@pytest.mark.parametrize(
    ("line", "obstacles"),
    [
        ("", []),
        ("--tp 2 --attn-dp-size 2", []),
        ("--disable-radix-cache", ["Draft states that outlast their step"]),
        ("--enable-linear-replayssm-spec", ["KV pool", "Speculation on this model"]),
    ],
)
def test_a_mamba_model_may_speculate_if_its_draft_states_last_one_step(judge, line, obstacles):
    drafts = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
    assert named(judge(f"--speculative-algorithm NEXTN {drafts} {line}", "mamba")) == obstacles


@pytest.mark.parametrize(
    ("kind", "model"),
    list(zip(tested.RUNS, ("mha", "mla", "dsa", "swa", "mamba", "minimax_sparse", "dsv4"), strict=True)),
)
def test_the_table_of_models_against_features_is_true(judge, monkeypatch, kind, model):
    monkeypatch.setenv("KVGUARD_PREFILL_SERVERS", "127.0.0.1:8998")
    drafts = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
    lines = (
        *("--tp 2", "--tp 2 --attn-dp-size 2", "--pp-size 2"),
        "--tp 16 --dcp-size 2" + " --attention-backend triton" * (model in ("mha", "mla", "mamba")),
        *(f"--speculative-algorithm EAGLE {drafts}", "--enable-hierarchical-cache"),
        "--disaggregation-mode prefill",
    )
    for line, cell in zip(lines, tested.RUNS[kind], strict=True):
        report = judge(line, model)
        level = Level.REFUSED if cell == tested.REFUSED else Level.GUARDED
        assert report.level is level, (line, report.obstacles)
        if cell not in (tested.REFUSED, tested.NOT_RUN):
            file, _, case = cell.partition(" ")
            source = (Path(__file__).parents[1] / "deployments" / file).read_text()
            assert "Fault" in source and (not case or f'"{case}"' in source), cell


def test_every_argument_that_the_rules_read_is_sglangs():
    """A misspelt one would read as switched off."""
    source = "".join(map(inspect.getsource, (families, kinds, settings)))
    names = {*re.findall(r'(?:value|setting)\("(\w+)"', source), *families._BACKENDS, *settings._NOT_FUSED}
    assert "kv_cache_dtype" in names and names <= set(ServerArgs.__struct_fields__)


def test_what_the_flags_the_model_and_the_policy_hold_against_it_is_listed_at_once(judge):
    line = "--use-ray --disaggregation-mode prefill --max-total-tokens 4096 --attention-backend kvguard"
    line += " --enable-hierarchical-cache"
    policy = '\n[gateway]\nidentity_hook = "no.such:hook"\n[guard]\ncheck_bytes = true\n' + PUBLIC.format(
        32000
    )
    report = judge(line, "mamba", policy, "reserved_tokens = 4096")
    assert report.level is Level.REFUSED
    assert named(report) == [
        *("Ray", "HiCache with other features on this model"),
        *("Fused attention on this model", "Byte checks on a hybrid"),
        "List of prefill servers",
        *("Room for requests", "Identity hook", "Public prefix"),
    ]
    assert all("\n" not in str(obstacle) and obstacle.remedy for obstacle in report.obstacles)
    assert not judge(
        "--max-total-tokens 8192", "mha", PUBLIC.format(31999), "reserved_tokens = 4096"
    ).obstacles


def test_defaults_are_those_of_the_gpu_and_the_machine_is_left_as_it_was(judge):
    """Only from Hopper on does SGLang serve EmbeddingGemma without a KV pool."""
    model = {"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"], "num_hidden_layers": 2}
    model |= {"use_bidirectional_attention": True}
    probes = importlib.import_module(gpus._PROBES)
    before = platforms.current_platform, probes.get_device_sm, dict(os.environ)
    assert "Embeddings without a KV pool" in named(judge(model=model))
    older = judge(model=model, gpu="a100")
    assert older.pool and "Embeddings without a KV pool" not in named(older)
    assert (platforms.current_platform, probes.get_device_sm, dict(os.environ)) == before
    for gpu, backend in (("h100", "fa3"), ("b200", "trtllm_mla")):
        with gpus.as_on(gpu), mock.patch.dict(os.environ):
            server_args = ServerArgs(model_path=str(tiny_model("mla")), dtype="bfloat16")
            server_args.resolve_once()
        assert features.settings_of(server_args)("attention_backend") == backend


@pytest.mark.parametrize(
    ("line", "passed", "why"),
    [
        (f"--api-kye {SECRET}", "--api-kye", "no such flag"),
        (f"--api-kye={SECRET}", "--api-kye", "no such flag"),
        (f"--port {SECRET}", "--port", "invalid int value: <hidden>"),
        (f"--enable={SECRET}", "--enable", "ambiguous"),
        ("--tp-size 3 --nnodes 2", "this launch", "divisible"),
        ("--model-path /no/such/folder", "this launch", "/no/such/folder"),
    ],
)
def test_an_objection_of_sglangs_is_one_obstacle_and_hides_no_other(judge, line, passed, why):
    report = judge(f"{line} --use-ray")
    assert (report.level, named(report)) == (Level.REFUSED, [REJECTED, "Ray"])
    assert report.obstacles[0].passed == passed and why in report.obstacles[0].why
    assert SECRET not in str(report)


def test_a_word_without_a_flag_is_not_shown(judge):
    report = judge(f"--use-ray {SECRET}")
    assert named(report) == [REJECTED] and SECRET not in str(report)


def test_only_a_row_that_does_not_leak_and_names_its_test_gets_the_second_level(judge, monkeypatch):
    (row,) = (row for row in features.REFUSALS if row.name == "Memory saver")
    for leaks, test, level in (
        (True, "a.py::test", Level.REFUSED),
        (False, None, Level.REFUSED),
        (False, "a.py::test", Level.NAMESPACES_ONLY),
    ):
        planted = dataclasses.replace(row, leaks=leaks, namespaces_test=test)
        monkeypatch.setattr(features, "REFUSALS", (planted,))
        checked, unchecked = (judge("--enable-memory-saver", policy=policy) for policy in ("", UNCHECKED))
        assert (checked.level, named(checked), unchecked.level) == (level, [row.name], level)
        assert bool(unchecked.obstacles) == (level is Level.REFUSED) == ("a.py" not in support._row(planted))


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs `kvguard check` in this process, and returns its exit code and what it printed."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    monkeypatch.delenv("SGLANG_PLATFORM", raising=False)

    def check(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvguard", "check", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return check


def test_the_command_exits_with_0_only_if_the_server_would_start(check, tmp_path, monkeypatch):
    policy = make_policy(tmp_path, {"acme": ""}).path
    code, out, _ = check(policy, "--json", "--gpu", "B200", "--", tiny_model(), "--model-type", "llm")
    expected = {"level": "guarded", "starts": True, "gpu": "b200", "pool": "MHA or GQA", "obstacles": []}
    assert code == 0 and json.loads(out).items() >= expected.items()
    monkeypatch.chdir(tmp_path)
    code, out, _ = check("--json", "--", "--model-path", tiny_model(), "--use-ray")
    (obstacle,) = json.loads(out)["obstacles"]
    assert (code, json.loads(out)["gpu"], obstacle["passed"], obstacle["cause"]) == (
        *(2, "h100", "--use-ray", "unsafe"),
    )
    monkeypatch.setattr(versions.check_version, "__defaults__", ("9.9",))
    code, out, _ = check("--", tiny_model())
    assert code == 2 and f"then set {versions.OVERRIDE}=9.9" in out
    assert check("--", policy)[:2] == check(policy)[:2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--", "--model-path"),
        ("--gpu h100", "--gpu"),
        ("--gpu x -- m", "a100"),
        ("--gpu h100 -- m --device cpu", "asks"),
    ],
)
def test_a_wrong_call_names_its_cause(check, tmp_path, line, cause):
    code, out, err = check(make_policy(tmp_path, {"acme": ""}).path, *line.split())
    assert (code, out, cause in err) == (2, "", True)


def test_a_refused_start_prints_the_commands_list_before_any_weights_load(check, tmp_path):
    """SGLang's launcher for Ray does not check the arguments. On the CPU the backend is torch_native."""
    policy, model = make_policy(tmp_path, {"acme": ""}, CHECK_BYTES).path, tiny_model("sliding_window")
    flags = ("--api-key", SECRET, "--use-ray")
    with pytest.raises(StartError, match="exited with 2") as error, serve(model, *flags, policy=policy):
        pass
    before, _, listed = str(error.value).partition("error: kvguard refuses to start:\n")
    assert "Traceback" not in before + listed and "Load weight" not in before and SECRET not in listed
    assert all(name in listed for name in ("<hidden>", "(Ray)", "(torch_native with", "(Byte checks on"))
    code, out, _ = check(policy, "--", model, "--device", "cpu", *flags)
    obstacles = [line for line in listed.splitlines() if line.startswith("- ")]
    assert (code, out.partition("kvguard refuses to start:\n")[2].splitlines()) == (2, obstacles)


def test_an_engines_arguments_are_refused_with_an_exception(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGUARD_POLICY", str(make_policy(tmp_path, {"acme": ""}).path))
    server_args = ServerArgs(str(tiny_model("sliding_window")), device="cpu", radix_cache_backend="kvguard")
    start._resolve_once(ServerArgs.resolve_once, server_args)
    with pytest.raises(UnguardedError, match="torch_native with sliding windows"):
        start._check_server_args(ServerArgs.check_server_args, server_args)


def test_the_real_pools_stop_a_start_that_a_wrong_prediction_let_through(tmp_path):
    record = tmp_path / "mispredict-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: mispredict\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[sglang.srt.plugins]\nmispredict = mispredict:register\n")
    (tmp_path / "mispredict.py").write_text(
        "import dataclasses\n"
        "def register():\n"
        "    from kvguard.sglang.pools import kinds\n"
        "    right = kinds.predicted\n"
        "    kinds.predicted = lambda args: dataclasses.replace(right(args), windows=False)\n"
    )
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path)]))}
    policy = make_policy(tmp_path, {"acme": ""}).path
    with pytest.raises(StartError) as error, serve(tiny_model("sliding_window"), policy=policy, env=env):
        pass
    assert "but `kvguard check` predicts" in str(error.value)
    assert "SWAKVPool with SWATokenToKVPoolAllocator (torch_native with sliding windows)" in str(error.value)


def test_the_benchmark_counts_each_commands_level(tmp_path):
    policy = Policy.load(make_policy(tmp_path, {"acme": ""}).path)
    recipes = [
        ("mla", "--tp $(PARALLELISM_SIZE) --nnodes $(LWS_GROUP_SIZE) --disaggregation-mode decode", {}),
        ("dsv4", '--json-model-override-args {"sliding_window":64}', {}),
        ("mha", "", {"SGLANG_LOG_REQUEST_HEADERS": "authorization"}),
        ("mha", "--cuda-graph-max-bs 8", {}),
    ]
    rows = [
        BENCH["judge"](
            {"name": "a b200", "model": "a/b", "pool": pool, "env": env}
            | {"flags": ["--model-path", "$(MODEL_PATH)", *line.split()]},
            *(policy, tmp_path, False),
        )
        for pool, line, env in recipes
    ]
    assert [row["level"] for row in rows] == ["guarded", "namespaces only", "refused", "guarded"]
    published, updated, *_ = BENCH["totals"](rows).values()
    assert (list(published.values()), list(updated.values())) == ([1, 1, 2], [2, 1, 1])
    assert (rows[0]["gpu"], rows[0]["config"]) == ("b200", "a stand-in for pool `mla`")


@pytest.mark.parametrize(
    ("model", "line", "policy", "obstacles"),
    [
        ("mamba", "--pp-size 2", "", []),
        ("swa", "--pp-size 2", "", ["Pipeline parallelism on this model"]),
        ("mha", "--pp-size 2", CHECK_BYTES, ["Byte checks in a pipeline"]),
        (
            "mha",
            "--pp-size 2",
            '\n[guard]\non_violation = "log"\n',
            ["Only logging violations in a pipeline"],
        ),
        ("mla", "--tp 2 --dcp-size 2 --attention-backend flashmla", "", []),
        (
            "mla",
            "--tp 2 --dcp-size 2 --attention-backend fa3",
            "",
            ["Decode context parallelism with this attention backend"],
        ),
    ],
)
def test_stages_and_spread_pages_depend_on_the_model_and_the_policy(judge, model, line, policy, obstacles):
    assert named(judge(line, model, policy)) == obstacles
