"""A pytest plugin that records which of kvguard's functions each test runs, in any of its processes.

What runs while a fixture starts counts for each test that uses the fixture. `judge.py` reads the records.
"""

import ast
import json
import marshal
import mmap
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import marked_imports
import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCES = {ROOT / "src/kvguard": ROOT / "src/kvguard", ROOT / "kernels/kvguard_kernels": ROOT / "kernels"}
"""Each package, and the folder from which the threat model names its files."""


def compile_marked(path, file, names):
    """Compile a module whose functions set their marks. A mark's index is its function's place in `names`."""

    def parse(source, place):
        statement = ast.parse(source).body[0]
        for node in ast.walk(statement):
            ast.copy_location(node, place)
        return statement

    def mark(holder, prefix):
        for node in holder.body:
            if isinstance(node, ast.ClassDef):
                mark(node, f"{prefix}{node.name}.")
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                if any(ast.unparse(decorator).startswith("triton.") for decorator in node.decorator_list):
                    decorator = f"lambda kernel: __mark_kernel__({len(names)}, kernel)"
                    node.decorator_list.insert(0, parse(decorator, node.decorator_list[0]).value)
                else:
                    after_docstring = int(ast.get_docstring(node) is not None)
                    node.body.insert(after_docstring, parse(f"__marks__[{len(names)}] = 1", node.body[0]))
                names.append(prefix + node.name)

    module = ast.parse(path.read_bytes())
    mark(module, f"{file}::")
    return compile(module, str(path), "exec", dont_inherit=True)


class Recorder:
    """It must exist before kvguard is imported. Each pytest process has marks, and a record, of its own."""

    def __init__(self, records):
        self._records = Path(records).resolve()
        self._scratch = tempfile.TemporaryDirectory(prefix="kvguard-marks-")
        self._names = []
        self._by_test = defaultdict(set)
        self._by_fixture = defaultdict(dict)
        modules = {
            str(path): compile_marked(path, path.relative_to(top), self._names)
            for package, top in SOURCES.items()
            for path in package.rglob("*.py")
        }
        Path(self._scratch.name, "modules").write_bytes(marshal.dumps(modules))
        with open(Path(self._scratch.name, "marks"), "w+b") as marks:
            marks.truncate(len(self._names))
            self._marks = mmap.mmap(marks.fileno(), 0)
        os.environ[marked_imports.FOLDER_VARIABLE] = self._scratch.name
        path = [
            str(Path(marked_imports.__file__).parent),
            *os.environ.get("PYTHONPATH", "").split(os.pathsep),
        ]
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, path)))
        marked_imports.install()

    def _take(self):
        """Return the functions that have run since the last call."""
        indices = [index for index, mark in enumerate(self._marks[:]) if mark]
        for index in indices:
            self._marks[index] = 0
        return {self._names[index] for index in indices}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        self._take()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        self._take()
        try:
            return (yield)
        finally:
            self._by_fixture[fixturedef.argname][fixturedef.baseid] = self._take()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.when == "call" and not report.skipped:
            file = os.path.relpath(item.path, ROOT / "tests")
            classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
            ran = self._by_test[f"{file}::{'.'.join([*classes, item.originalname])}"]
            ran |= self._take()
            for name in item.fixturenames:
                # Of several fixtures with one name, the test has the one that is defined nearest to it.
                if places := [place for place in self._by_fixture[name] if item.nodeid.startswith(place)]:
                    ran |= self._by_fixture[name][max(places, key=len)]
        return report

    def pytest_sessionfinish(self):
        self._records.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", suffix=".json", dir=self._records, delete=False) as record:
            json.dump({test: sorted(ran) for test, ran in self._by_test.items()}, record)
        self._scratch.cleanup()
