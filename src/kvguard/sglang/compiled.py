"""What a module or a class defines, read from its compiled code.

Nothing is imported or run. So an instance attribute is found without an instance, a module that needs a GPU
can be read without one, and nothing that kvguard has assigned or hooked can pass for SGLang's own.
"""

import dis
import functools
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, Self


class Body:
    """The code of one module or class. What a class inherits is no part of it."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._blocks = list(_blocks(code))
        self._named = {block.co_name: block for block in self._blocks}  # the last definition counts
        self._classes: dict[str, Self | None] = {}

    def inner_class(self, name: str) -> Self | None:
        if name not in self._classes:
            block = self._named.get(name)
            self._classes[name] = None if block is None or _is_function(block) else type(self)(block)
        return self._classes[name]

    def parameters(self, function: str) -> tuple[str, ...] | None:
        """Return a function's named parameters, or None if no `def` here has this name."""
        block = self._named.get(function)
        if block is None or not _is_function(block):
            return None
        return block.co_varnames[: block.co_argcount + block.co_kwonlyargcount]

    def defines(self, name: str) -> bool:
        """Say if this is a function, a class, a variable, a field, or an attribute that a method sets."""
        return (
            name in self._named
            or name in self._variables
            or any(name in _set_on_self(block) for block in self._blocks if name in block.co_names)
        )

    def uses(self, name: str) -> bool:
        """Say if its code names this attribute or global, other than to define or import it."""
        return name in self._in_functions or (name in self._code.co_names and not self.defines(name))

    @functools.cached_property
    def _in_functions(self) -> frozenset[str]:
        functions = filter(_is_function, _nested(self._code))
        return frozenset(itertools.chain.from_iterable(code.co_names for code in functions))

    @functools.cached_property
    def strings(self) -> frozenset[str]:
        """Its string literals. The keys of a dictionary literal are compiled into a tuple."""
        constants = (constant for code in _nested(self._code) for constant in code.co_consts)
        items = (item for each in constants for item in (each if isinstance(each, tuple) else [each]))
        return frozenset(item for item in items if isinstance(item, str))

    @functools.cached_property
    def _variables(self) -> set[str]:
        code, block = self._code, None
        names: set[str] = set()
        for (before, loaded), (operation, index) in itertools.pairwise(_instructions(code)):
            if operation in ("STORE_NAME", "STORE_GLOBAL"):
                names.add(code.co_names[index])
                if code.co_names[index] == "__annotate_func__" and block:  # the fields, from Python 3.14 on
                    names.update(name for name in block.co_consts if isinstance(name, str))
            elif operation == "LOAD_CONST":
                if isinstance(constant := code.co_consts[index], CodeType):
                    block = constant
                elif before == "LOAD_NAME" and code.co_names[loaded] == "__annotations__":
                    names.add(constant)  # a field, which need not have a default
        return names


def body_of(owner: str) -> Body | None:
    """Take `package.module` or `package.module:Class`. Return None if there is no such thing."""
    module, _, inner = owner.partition(":")
    body = _module_body(module)
    return body.inner_class(inner) if body and inner else body


@functools.cache
def _module_body(module: str) -> Body | None:
    code = module_code(module)
    return code and Body(code)


def module_code(module: str) -> CodeType | None:
    """Return the code that importing this module would run. `find_spec` would import its parents."""
    package, *folders, _ = module.split(".")
    top = importlib.util.find_spec(package)
    path = [os.path.join(root, *folders) for root in (top and top.submodule_search_locations) or ()]
    for finder in sys.meta_path:
        if (spec := finder.find_spec(module, path)) is not None:
            loader: Any = spec.loader
            return loader.get_code(module) if hasattr(loader, "get_code") else None
    return None


@functools.cache
def _set_on_self(method: CodeType) -> set[str]:
    if method.co_varnames[:1] != ("self",):
        return set()
    names = set()
    for (before, local), (operation, index) in itertools.pairwise(_instructions(method)):
        if operation == "STORE_ATTR" and ("LOAD_FAST" in before or before == "LOAD_DEREF"):
            # From Python 3.13 on, an instruction may name two locals, in four bits each.
            is_self = (local & 15 if before.count("FAST") == 2 else local) == 0
            if is_self:
                names.add(method.co_names[index])
    return names


def _is_function(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def _blocks(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for block in _blocks(code):
        yield from _nested(block)


def _instructions(code: CodeType) -> Iterator[tuple[str, int]]:
    """Yield each operation with its argument. `dis.get_instructions` would double the time of the check."""
    high, raw = 0, code.co_code
    for opcode, argument in zip(raw[::2], raw[1::2], strict=True):
        if opcode == dis.EXTENDED_ARG:
            high = (high | argument) << 8
        elif (operation := dis.opname[opcode]) != "CACHE":
            yield operation, high | argument
            high = 0
