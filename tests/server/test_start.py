"""Whatever would leave a server unguarded stops its start."""

import sys
import types
from pathlib import Path

import pytest
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs
from traffic import make_policy

from kvguard import UnguardedError
from kvguard.sglang import hooks, plugin, versions
from kvguard.sglang.flags import features, support
from kvguard.testing import StartError, serve, tiny_model


def arguments(**fields):
    return ServerArgs(model_path="unused", **{"radix_cache_backend": "kvguard"} | fields)


def test_default_arguments_pass():
    features.check(arguments())
    assert "Overlap scheduler" in features.in_force(arguments())


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"radix_cache_backend": None}, "without --radix-cache-backend kvguard"),
        ({"speculative_algorithm": "NGRAM"}, "NGRAM.*one corpus"),
        ({"kv_events_config": "{}"}, "--kv-events-config.*token ids and salts"),
        ({"pp_size": 2, "use_ray": True}, "--use-ray.*; and --pp-size"),
        ({"api_key": "hunter2"}, "--api-key.*belong in the policy"),
    ],
)
def test_a_refusal_names_the_flag_and_the_reason(fields, named):
    with pytest.raises(UnguardedError, match=named) as refusal:
        features.check(arguments(**fields))
    assert "hunter2" not in str(refusal.value)


def test_the_rust_server_is_refused(monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    with pytest.raises(UnguardedError, match="SGLANG_RUST_SERVER"):
        features.check(arguments())


def test_the_table_asks_only_for_arguments_that_sglang_has():
    """A misspelt or renamed one would read as switched off."""
    asked = set()
    for feature in features.FEATURES:
        feature.is_on(asked.add)
    gone_in_1_0 = {"enable_pdmux", "smg_grpc_mode", "enable_dp_attention"}
    unknown = {name for name in asked if not hasattr(arguments(), name)}
    assert unknown <= (gone_in_1_0 if versions.IS_1_0 else {"hicache_storage_key_scheme"})


def test_every_feature_is_tested_or_refused_and_the_docs_say_which():
    assert all(bool(feature.tested) != bool(feature.refused) for feature in features.FEATURES)
    assert support.as_markdown() in (Path(__file__).parents[2] / "docs/support.md").read_text()


def test_an_untested_version_needs_an_override_that_names_it(monkeypatch):
    versions.check_version()
    monkeypatch.setenv(versions.OVERRIDE, "1.0.2")
    versions.check_version("1.0.2")
    with pytest.raises(UnguardedError, match=rf"not 1\.0\.3.*{versions.OVERRIDE}=1\.0\.3"):
        versions.check_version("1.0.3")


def test_a_hook_that_sglang_dropped_is_noticed(monkeypatch):
    monkeypatch.setitem(sys.modules, "seam", types.SimpleNamespace(early=lambda: 1, late=lambda: 1))
    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    monkeypatch.setattr(HookRegistry, "_patched", {"seam.late"})  # as if another plugin had applied its own
    table = {f"seam.{name}": lambda original: original() + 1 for name in ("early", "late", "renamed")}
    hooks.attach(table)
    HookRegistry.apply_hooks()
    assert sys.modules["seam"].early() == 2
    with pytest.raises(UnguardedError, match=r"attach to seam\.late, seam\.renamed$"):
        hooks.verify(table)


def test_an_error_in_the_plugin_is_not_one_that_sglang_drops(monkeypatch):
    monkeypatch.setenv("KVGUARD_POLICY", "kvguard.toml")
    monkeypatch.setitem(sys.modules, "kvguard.sglang.start", None)
    monkeypatch.delattr("kvguard.sglang.start", raising=False)
    with pytest.raises(SystemExit, match="could not attach"):
        plugin.register()


@pytest.mark.long
@pytest.mark.parametrize("case", ["policy without the flag", "flag without the plugin"])
def test_a_real_server_does_not_start_unguarded(tmp_path, case):
    policy = str(make_policy(tmp_path, {"acme": ""}).path)
    flags, env, complaint = {
        "policy without the flag": ((), {}, "without --radix-cache-backend kvguard"),
        "flag without the plugin": (
            ("--radix-cache-backend", "kvguard"),
            {"SGLANG_PLUGINS": "kvguard_cpu"},
            "not registered",
        ),
    }[case]
    with (
        pytest.raises(StartError, match=complaint),
        serve(tiny_model(), *flags, env=env | {"KVGUARD_POLICY": policy}, spawn=True),
    ):
        pass
