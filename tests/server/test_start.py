"""Whatever would leave a server unguarded stops its start."""

import sys
import types

import pytest
from sglang.srt.plugins.hook_registry import HookRegistry
from traffic import make_policy

from kvguard import UnguardedError
from kvguard.sglang import hooks, plugin, versions
from kvguard.testing import StartError, serve, tiny_model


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


def test_a_second_name_for_a_hooked_function_is_noticed(monkeypatch):
    """SGLang hands a hook on to the modules that imported the function, but not to an alias beside it."""
    home, importer = types.ModuleType("sglang.home"), types.ModuleType("sglang.importer")
    home.plain = importer.imported = lambda: 1
    home.old = home.new = lambda: 1
    for module in (home, importer):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    table = {f"sglang.home.{name}": lambda original: original() + 1 for name in ("plain", "old")}
    hooks.attach(table)
    HookRegistry.apply_hooks()
    assert (importer.imported(), home.old(), home.new()) == (2, 2, 1)
    with pytest.raises(UnguardedError, match=r"attach to sglang\.home\.new$"):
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
