"""Patching a module as soon as it is imported, before anyone can copy a name from it."""

import importlib.machinery
import sys


def after_import(name, patch):
    sys.meta_path.insert(0, _Finder(name, patch))


class _Finder:
    def __init__(self, name, patch):
        self._name, self._patch = name, patch

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec
