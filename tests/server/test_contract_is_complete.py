"""The contract lists exactly the names of SGLang's that kvguard's source relies on."""

import sys
import textwrap
import types

import pytest
from name_scanner import Source, complaints, sources_of

from kvguard.sglang import contract
from kvguard.sglang.contract import Owner

NOT_SGLANGS = (
    *("environ.KVGUARD_*", "context.dispatched"),  # kvguard's own
    *("resolve_name.name", "loader.get_code", "error.args", "run._replace", "ForwardMode.name"),  # Python's
    *("outcome._replace", "queue.put"),  # Python's too
    "_backend.close",  # a storage backend's, if it has one
    *("environ.TRITON_INTERPRET", "Autotuner._bench"),  # Triton's
    *("vars.device", "_unpinned.pin_memory", "feature.shape", "feature.nbytes", "grid.tolist"),  # torch's
    *("tensors.record_stream", "chunk_delta_h.range"),  # torch's and Python's
    *("hf_config.vision_config", "getattr.spatial_merge_size", "_Tokenizer.encode"),  # transformers'
    *("route.dependant", "field._type_adapter", "adapter.validator", "request._json"),  # FastAPI's
    *("error.loc", "error.msg", "formatter.use_colors"),  # pydantic's and uvicorn's
    "_api.nixl_agent",  # NIXL's
    *("message.body", "message.more_body", "router.lifespan_context"),  # ASGI's and Starlette's
    *("protobuf.*", "error.code"),  # the gRPC protocol's, and that of an HTTP error
    "_pinned.with_hard_pin",  # Mooncake's
    *("ropes.q_rope", "ropes.k_rope"),  # SGLang passes them as **kwargs, and the stand-in raises without them
    "parser._actions",  # argparse's
    "cuda.synchronize",  # torch's
    "chosen._replace",  # a named tuple's
    "AttentionBackend.get_cpu_graph_seq_len_fill_value",  # SGLang calls it, and only a few backends have it
    *("_server_args.*", "_defaults.*", "envs.[a-z]*"),  # server arguments, which `flags` lists
)
"""What looks like a name of SGLang's to the scanner, as patterns of `object.name`."""


def names_of(*owners):
    return [name for owner in owners for name in owner.names]


def test_the_contract_lists_what_the_source_uses_and_nothing_else():
    # Importing the workers' module would load SGLang's plugins into this process.
    adapter = sources_of("kvguard.sglang", never_import={"kvguard.sglang.http.worker"})
    core = [
        source for name in ("cache", "pages", "policy", "serving") for source in sources_of(f"kvguard.{name}")
    ]
    found = complaints(adapter, core, names_of(*contract.GUARD, *contract.CPU_PLATFORM), NOT_SGLANGS)
    assert not found, "\n".join(["In src/kvguard/sglang/contract.py:", *found])


def scan(monkeypatch, text, *owners, not_sglangs=()):
    text = "from typing import Any, Protocol\n" + textwrap.dedent(text)
    module = types.ModuleType("kvguard.planted")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(text, vars(module))
    return complaints([Source("planted", text, vars(module))], [], names_of(*owners), not_sglangs)


CACHE = "sglang.srt.mem_cache.unified_radix_cache"
SUBCLASS = f"from {CACHE} import UnifiedRadixCache\nclass Ours(UnifiedRadixCache):\n"
OWN_CLASS = "class Ours:\n    def __init__(self): self.mark = 0\n"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            "HOOKS = {'sglang.srt.managers.scheduler.Scheduler.flush_cache': print}",
            "add flush_cache to hooks= of Owner('sglang.srt.managers.scheduler:Scheduler')",
        ),
        (
            f"{SUBCLASS}    def evict(self): ...",
            f"add evict to overrides= of Owner('{CACHE}:UnifiedRadixCache')",
        ),
        (f"{SUBCLASS}    def __init__(self): self.tree_core = None", "add tree_core to assigns="),
        (f"{SUBCLASS}    def ours(self): return self._theirs", "add _theirs to reads="),
        ("def f(req): req.mark = 1", "add mark to assigns="),
        ("def f(req): req.kv.mark += 1", "add mark to assigns="),
        (f"{OWN_CLASS}def f(req: Any): req.mark = 1", "add mark to assigns="),
        ("def f(req): return req._mark", "add _mark to reads="),
        ("def f(req): return getattr(req, 'mark', None)", "add mark to reads="),
        ("def f(req): return hasattr(req, 'mark')", "add mark to reads="),
        ("def f(req): return req.meta.get('mark')", "add mark to reads="),
        ("def f(req):\n    values = vars(req)\n    values['mark'] = 1", "add mark to assigns="),
        ("def f(req): vars(req).update(mark=1)", "add mark to assigns="),
        (
            "NAMES = ('mark',)\ndef f(req):\n    for name in NAMES: setattr(req, name, 1)",
            "add mark to assigns=",
        ),
        (
            "def wrap(pool, name): setattr(pool, name, 1)\ndef f(pool): wrap(pool, 'mark')",
            "add mark to assigns=",
        ),
        ("def f(req, name): setattr(req, name, 1)", "take the name from a literal"),
        ("def f(original, **kwargs): return kwargs.get('mark')", "add (mark) after the function"),
        ("def f(original, mark=False, **kwargs): ...", "add (mark) after the function"),
        ("def f(kind): return type(kind).__name__ == 'Mark'", "add Mark to reads="),
        ("def f():\n    from sglang.srt.utils import _mark", "add _mark to reads="),
        ("class Req(Protocol):\n    mark: int", "add mark to reads="),
    ],
)
def test_a_planted_use_is_found(monkeypatch, text, advice):
    (complaint,) = scan(monkeypatch, text)
    assert complaint.startswith("planted") and advice in complaint


def test_a_protocol_does_not_make_a_name_kvguards_own(monkeypatch):
    text = "class Req(Protocol):\n    to_finish: int\ndef f(batch): batch.reqs[0].to_finish = 1"
    (complaint,) = scan(monkeypatch, text, Owner("managers.io_struct:AbortReq", reads="to_finish"))
    assert "add to_finish to assigns=" in complaint


def test_a_name_that_both_have_is_taken_for_sglangs(monkeypatch):
    text = "class Ours:\n    rid = 0\ndef f(ours: Ours, reqs):\n    ours.rid = reqs[0].rid = reqs[0]._x"
    (complaint,) = scan(monkeypatch, text, Owner("managers.io_struct:BaseReq", reads="_x"))
    assert "(perhaps sglang.srt.managers.io_struct:BaseReq)" in complaint and "'reqs.rid'" in complaint


def test_a_variable_that_is_called_like_its_class_needs_that_owner(monkeypatch):
    owners = Owner("managers.io_struct:BaseReq", assigns="rid"), Owner(f"{contract._REQ}:Req", reads="kv")
    assert scan(monkeypatch, "def f(message): message.rid = message.kv", *owners) == []
    (complaint,) = scan(monkeypatch, "def f(req): req.rid = req.kv", *owners)
    assert (
        f"add rid to assigns= of the Owner that defines it (perhaps sglang.srt.{contract._REQ}:Req)"
        in complaint
    )


def test_an_override_under_the_base_class_with_the_stub_is_not_enough(monkeypatch):
    stub = Owner("mem_cache.base_prefix_cache:BasePrefixCache", overrides="evict")
    add, remove = scan(monkeypatch, f"{SUBCLASS}    def evict(self): ...", stub)
    assert f"add evict to overrides= of Owner('{CACHE}" in add and "remove evict from overrides=" in remove


def test_kvguards_own_names_need_no_entry(monkeypatch):
    assert scan(monkeypatch, f"{OWN_CLASS}def f(req): req.kvguard.mark = req.kvguard_mark = 1") == []


def test_an_entry_that_nothing_uses_is_found(monkeypatch):
    owner = Owner("utils.auth", hooks="a(b)", overrides="c", assigns="d", reads="e", mentions="f")
    found = scan(monkeypatch, "def f(req): return req.d", owner, not_sglangs=["scope.*"])
    assert [complaint.split()[1] for complaint in found] == ["a", "(b)", "c", "d", "e", "f", "'scope.*'"]
    assert all(complaint.startswith("remove") for complaint in found)
