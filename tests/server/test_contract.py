"""A name that SGLang has renamed stops the start, and the error says which."""

import functools
import importlib
import marshal
import os
import re
import sys
import textwrap
from pathlib import Path
from types import CodeType

import pytest
import sglang
from traffic import make_policy

from kvguard import UnguardedError
from kvguard.sglang import compiled, contract, contract_check, cpu, plugin, start
from kvguard.sglang.contract import Owner
from kvguard.testing import StartError, serve, tiny_model

NAMES = [name for owner in (*contract.GUARD, *contract.CPU_PLATFORM) for name in owner.names if name.applies]
CACHE = "sglang.srt.mem_cache.unified_radix_cache"


def renamed(value, old):
    """Return what the compiler would make of the source, had `old` been replaced throughout."""
    if isinstance(value, CodeType):
        parts = ("co_name", "co_names", "co_varnames", "co_cellvars", "co_freevars", "co_consts")
        if old.encode() not in marshal.dumps(value):  # only for speed
            return value
        return value.replace(**{part: renamed(getattr(value, part), old) for part in parts})
    if type(value) is tuple:
        return tuple(renamed(item, old) for item in value)
    return "renamed" if value == old else value


@pytest.fixture
def rename(monkeypatch):
    """Rename within one class or module, as the check reads it. Base classes and callers keep the name."""
    monkeypatch.setenv("SGLANG_PLATFORM", cpu.NAME)
    changed, installed, code_of = {}, compiled._module_body, functools.cache(compiled.module_code)
    monkeypatch.setattr(compiled, "_module_body", lambda module: changed.get(module) or installed(module))

    def rename(*pairs):
        changed.clear()
        for owner, old in pairs:
            module, _, only_in = owner.partition(":")
            code = code_of(module)
            if only_in:
                blocks = [
                    renamed(c, old) if getattr(c, "co_name", "") == only_in else c for c in code.co_consts
                ]
                changed[module] = compiled.Body(code.replace(co_consts=tuple(blocks)))
            else:
                changed[module] = compiled.Body(renamed(code, old))

    return rename


def refusal(check=start.check_sglang):
    """Return the names that the check refuses."""
    try:
        check()
    except UnguardedError as error:
        return re.search(r"off: (.*)\. Install", str(error))[1].split(", ")
    return []


@pytest.mark.parametrize("owners", [contract.GUARD, contract.CPU_PLATFORM], ids=["guard", "CPU platform"])
def test_this_sglang_has_every_name(owners):
    """Each list must hold alone: a server on a GPU has no CPU platform, and a stock one has no guard."""
    contract_check.verify(owners)


def test_each_name_renamed_in_turn_is_refused_by_name(rename):
    assert refusal() == []
    cases = [(name.owner, name.name, str(name)) for name in NAMES]
    cases += [(name.owner, word, f"{name}({word})") for name in NAMES for word in name.keywords]
    assert len(cases) > 300
    missed = []
    for owner, old, named in cases:
        rename((owner, old))
        if named not in refusal():
            missed.append(named)
    assert missed == []


def test_all_missing_names_are_listed_at_once(rename):
    request = next(name.owner for name in NAMES if name.name == "discard_output_reason")
    rename((f"{CACHE}:UnifiedRadixCache", "on_release"), (request, "discard_output_reason"))
    assert refusal() == [
        f"{request.replace(':', '.')}.discard_output_reason",
        f"{CACHE}.UnifiedRadixCache.on_release",
    ]


def test_a_renamed_class_or_module_is_refused(rename):
    rename(("sglang.srt.layers.pooler", "PoolingType"))
    assert refusal() == ["sglang.srt.layers.pooler.PoolingType.MEAN"]
    moved = Owner("no_such_package.module:Class", reads="name")
    assert refusal(lambda: contract_check.verify([moved])) == ["sglang.srt.no_such_package.module.Class.name"]


@pytest.mark.parametrize("process", ["_check_server_args", "_init_scheduler", "_init_tokenizer_manager"])
def test_each_process_checks_before_sglang_goes_on(rename, process):
    rename((f"{CACHE}:UnifiedRadixCache", "on_release"))
    hook, arguments = getattr(start, process), [None] * (2 if process == "_init_scheduler" else 1)
    assert any(hook in table.values() for table in start._ALL)
    assert refusal(lambda: hook(pytest.fail, *arguments)) == [f"{CACHE}.UnifiedRadixCache.on_release"]


def test_the_cpu_platforms_names_count_only_where_it_is_selected(rename, monkeypatch):
    rename(("sglang.kernels.ops.speculative.spec_tree", "_is_xpu"))
    monkeypatch.delenv("KVGUARD_POLICY", raising=False)
    monkeypatch.setattr("kvguard.sglang.attention.registration.register", lambda: None)
    with pytest.raises(SystemExit, match=r"spec_tree\._is_xpu"):
        plugin.register()
    monkeypatch.delenv("SGLANG_PLATFORM")
    assert refusal() == []


def test_the_check_imports_nothing():
    compiled._module_body.cache_clear()
    before = set(sys.modules)
    start.check_sglang()
    assert set(sys.modules) == before


SAMPLE = """
LIMIT = 1

class Base:
    def release(self, req, *, keep=False): ...

class Cache(Base):
    size: int

    def __init__(self, other):
        self.timeout = other.delay = LIMIT

    def release(self, req, *, keep=False): ...

    def resize(self, size: int): ...

def step(cache):
    cache.release(None)
"""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        pytest.param("", "", [], id="unchanged"),
        pytest.param(
            "\n\n    def release", "\n\n    def free", ["Cache.release"], id="the base keeps a stub"
        ),
        pytest.param(
            "\n\n    def release(self, req, *, keep=False): ...",
            "\n\n    def free(self, req, *, keep=False): ...\n    release = free",
            ["Cache.release"],
            id="the old name is an alias",
        ),
        pytest.param(
            "cache.release(", "cache.free(", ["Cache.release (which nothing calls)"], id="the caller moved on"
        ),
        pytest.param("keep=", "hold=", ["Cache.release(keep)"], id="a keyword"),
        pytest.param("    size: int\n", "", ["Cache.size"], id="a field whose name a parameter keeps"),
        pytest.param(
            "self.timeout = other.delay",
            "self.delay = other.timeout",
            ["Cache.timeout"],
            id="an attribute that only another object gets",
        ),
        pytest.param("LIMIT", "MOST", ["LIMIT"], id="a global"),
    ],
)
def test_a_rename_in_the_source_is_seen_after_kvguard_has_set_the_old_names(
    tmp_path, monkeypatch, old, new, named
):
    package = f"sglang_{tmp_path.name}"
    (tmp_path / package).mkdir()
    (tmp_path / package / "cache.py").write_text(SAMPLE.replace(old, new))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(f"{package}.cache")
    module.LIMIT = module.Cache.timeout = module.Cache.size = 0
    module.Cache.release = lambda self, req, *, keep=False: None
    owners = [
        Owner(f"{package}.cache", assigns="LIMIT"),
        Owner(f"{package}.cache:Cache", overrides="release(keep)", assigns="timeout size"),
    ]
    assert refusal(lambda: contract_check.verify(owners)) == [f"{package}.cache.{name}" for name in named]


@pytest.mark.long
def test_a_real_server_is_refused_by_the_name_of_a_renamed_method(tmp_path):
    """The base class keeps its stub, so nothing else would tell that kvguard's override is never called."""
    source = Path(sglang.__path__[0], "srt/mem_cache/unified_radix_cache.py").read_text()
    (tmp_path / "changed.py").write_text(source.replace("def on_release(", "def on_released("))
    finder = f"""
        import importlib.util, sys

        class Finder:
            def find_spec(self, name, path=None, target=None):
                if name == {CACHE!r}:
                    return importlib.util.spec_from_file_location(name, {str(tmp_path / "changed.py")!r})

        sys.meta_path.insert(0, Finder())
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(finder))
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    with (
        pytest.raises(StartError, match=rf"error: .* off: {CACHE}\.UnifiedRadixCache\.on_release\. "),
        serve(tiny_model(), policy=make_policy(tmp_path, {"acme": ""}).path, env=env, spawn=True),
    ):
        pass
