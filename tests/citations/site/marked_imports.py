"""Imports kvguard's modules in the form that `recorder.py` compiled, in which each function marks its entry.

A mark is one byte of a file that all of a test's processes map. So it costs one store, and it outlasts a
process that is killed, whose data coverage.py would lose.
"""

import builtins
import functools
import marshal
import mmap
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

FOLDER_VARIABLE = "CITATIONS_MARKS"


def install():
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


@functools.cache
def _modules(folder):
    with open(f"{folder}/marks", "r+b") as marks, open(f"{folder}/modules", "rb") as modules:
        builtins.__marks__, builtins.__mark_kernel__ = mmap.mmap(marks.fileno(), 0), _mark_kernel
        return marshal.loads(modules.read())


def _mark_kernel(index, kernel):
    """Triton's interpreter does not call a kernel, but a copy that it makes from the source at each use."""
    if rewrite := getattr(kernel, "rewrite", None):

        def mark_and_rewrite():
            builtins.__marks__[index] = 1
            return rewrite()

        kernel.rewrite = mark_and_rewrite
    return kernel


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        # The variable is read this late because a server inherits this finder from its fork server.
        folder = os.environ.get(FOLDER_VARIABLE)
        if not (folder and name.startswith("kvguard") and os.path.isdir(folder)):
            return None
        spec = PathFinder.find_spec(name, path)
        code = _modules(folder).get(os.path.realpath(spec.origin)) if spec and spec.origin else None
        if code is None:
            return None
        spec.loader = SourceFileLoader(name, spec.origin)
        spec.loader.get_code = lambda _: code
        return spec
