"""Finds the names of SGLang's that kvguard's source relies on, and compares them with the contract.

Hooks and overrides are resolved on the real classes, so they must stand under the right owner. So must a
name on a variable or protocol that is called like its class. Any other name is compared without its owner.
"""

import ast
import importlib
import inspect
import pkgutil
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from kvguard.sglang.compiled import body_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_BY_NAME = {"getattr": "reads", "hasattr": "reads", "setattr": "assigns", "delattr": "assigns"}
_BY_KEY = {"get": "reads", "pop": "reads", "setdefault": "assigns"}


class Use(NamedTuple):
    kind: str
    """`hooks`, `overrides`, `assigns` or `reads`, as in the contract, or `keyword` or `unknown`."""
    name: str
    place: str
    receiver: str = ""
    """The last word of the expression that has the name."""
    owner: str = ""
    may_be_own: bool = False
    """It is an attribute of an object that may be kvguard's."""


class Source:
    """One module. `values` are its globals."""

    def __init__(self, label, text, values):
        self.label, self.values, self.tree = label, values, ast.parse(text)
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.classes = [node for node in self.nodes if isinstance(node, ast.ClassDef)]

    def around(self, node, kinds):
        while (node := self.parents.get(node)) is not None:
            if isinstance(node, kinds):
                yield node


def sources_of(package, never_import=()):
    sources = []
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        path = found.module_finder.find_spec(found.name).origin
        with open(path, encoding="utf-8") as file:
            values = {} if found.name in never_import else vars(importlib.import_module(found.name))
            sources.append(Source(found.name, file.read(), values))
    return sources


def complaints(adapter, core, names, not_sglangs):
    """Return what to add to `names` and remove from them. `core` is the code that never imports SGLang."""
    uses = [use for source in adapter for use in _uses(source, adapter)]
    own = {name for source in (*adapter, *core) for name in _own_names(source)}
    owners = {owner: body for owner in {name.owner for name in names} if (body := body_of(owner))}
    found, excused = {}, set()
    for use in uses:
        if _is_listed(use, names, owners):
            continue
        homes = sorted(owner for owner, body in owners.items() if ":" in owner and body.defines(use.name))
        # A name that both have is taken for SGLang's, until `not_sglangs` says otherwise.
        if use.may_be_own and use.name in own and not homes:
            continue
        if patterns := [p for p in not_sglangs if fnmatchcase(f"{use.receiver}.{use.name}", p)]:
            excused.update(patterns)
        else:
            found.setdefault(
                (use.kind, use.name, use.owner, use.receiver), _to_add(use, _namesakes(use, owners) or homes)
            )
    idle = [f"remove {pattern!r} from NOT_SGLANGS" for pattern in not_sglangs if pattern not in excused]
    return [*found.values(), *_to_remove(names, uses, [*adapter, *core]), *idle]


def _is_listed(use, names, owners):
    if use.kind == "keyword":
        return any(
            use.name in name.keywords or (name.use, name.name) == ("mentions", use.name) for name in names
        )
    same = [name for name in names if name.name == use.name]
    if use.owner:
        return any(name.applies and (name.use, name.owner) == (use.kind, use.owner) for name in same)
    if namesakes := _namesakes(use, owners):
        same = [name for name in same if name.owner in namesakes]
    return any(use.kind == "reads" or name.use in ("assigns", "overrides") for name in same)


def _namesakes(use, owners):
    """`req.rid` is `Req.rid` if there is such a thing, whichever other classes have a `rid`."""
    called_so = (owner for owner in owners if owner.lower().endswith(f":{use.receiver.lower()}"))
    return [owner for owner in called_so if owners[owner].defines(use.name)]


def _to_add(use, homes):
    if use.owner:
        return f"{use.place}: add {use.name} to {use.kind}= of Owner({use.owner!r})"
    otherwise = f"or, if it is not SGLang's, '{use.receiver}.{use.name}' to NOT_SGLANGS"
    if use.kind == "unknown":
        return f"{use.place}: take the name from a literal or a module's constant; {otherwise}"
    if use.kind == "keyword":
        return f"{use.place}: add ({use.name}) after the function of SGLang's that takes it, {otherwise}"
    perhaps = f" (perhaps {' or '.join(homes[:4])})" if homes else ""
    return f"{use.place}: add {use.name} to {use.kind}= of the Owner that defines it{perhaps}, {otherwise}"


def _to_remove(names, uses, sources):
    seen = {(use.kind, use.name, use.owner) for use in uses}
    kinds = {(use.kind, use.name) for use in uses}
    nodes = [node for source in sources for node in source.nodes]
    written = {use.name for use in uses} | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    written |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    written |= {name.name for name in names if name.use in ("hooks", "overrides")}
    for name in names:
        if not name.applies:
            continue  # the run on the other version judges it
        if name.use == "hooks":
            used = ("hooks", name.name, name.owner) in seen
        elif name.use == "overrides":
            used = ("overrides", name.name, name.owner) in seen or ("assigns", name.name) in kinds
        else:
            used = ("assigns", name.name) in kinds if name.use == "assigns" else name.name in written
        if not used:
            yield f"remove {name.name} from {name.use}= of Owner({name.owner!r})"
        for keyword in name.keywords:
            if ("keyword", keyword) not in kinds:
                yield f"remove ({keyword}) from {name.name} of Owner({name.owner!r})"


def _own_names(source):
    """What kvguard's classes define. A protocol only describes somebody else's object."""
    for node in source.classes:
        if not _is_protocol(node):
            yield from (name for name, _ in _members(node))


def _members(scope):
    for node in scope.body:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))
    for node in ast.walk(scope) if isinstance(scope, ast.ClassDef) else ():
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and _word(node.value) == "self"
        ):
            yield node.attr, node


def _is_protocol(node):
    return any(
        _word(getattr(b, "value", b) if isinstance(b, ast.Subscript) else b) == "Protocol" for b in node.bases
    )


def _word(node):
    while isinstance(node, ast.Subscript | ast.Call | ast.NamedExpr):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _uses(source, adapter):
    yield from _hooks(source)
    for node in source.classes:
        yield from _class_uses(source, node)
    for node in source.nodes:
        for kind, name, receiver in _node_uses(source, node, adapter):
            is_own = isinstance(node, ast.Attribute) and _is_own_object(source, node.value)
            if not is_own and not name.startswith(("kvguard", "__")):
                yield Use(kind, name, f"{source.label}:{node.lineno}", receiver, may_be_own=is_own is None)


def _is_own_object(source, node):
    """Go by a parameter's annotation. Return None where that does not tell."""
    if not isinstance(node, ast.Name):
        return None
    for function in source.around(node, _FUNCTIONS):
        for argument in (*function.args.args, *function.args.kwonlyargs):
            if argument.arg == node.id:
                kind = source.values.get(_word(getattr(argument.annotation, "left", argument.annotation)))
                if kind is Any or getattr(kind, "_is_protocol", False):
                    return False
                homes = {base.__module__.partition(".")[0] for base in getattr(kind, "__mro__", ())}
                return ("kvguard" in homes and "sglang" not in homes) or None
    return None


def _hooks(source):
    """A table of hooks is a global dictionary from dotted names to functions, alone or in a tuple."""
    for value in source.values.values():
        tables = [table for table in (value if type(value) is tuple else [value]) if type(table) is dict]
        for target, hook in (item for table in tables for item in table.items()):
            if isinstance(target, str) and target.startswith("sglang.") and callable(hook):
                holder, _, name = target.rpartition(".")
                function = getattr(pkgutil.resolve_name(holder), name)
                owner = f"{function.__module__}:{function.__qualname__.rpartition('.')[0]}".rstrip(":")
                yield Use("hooks", name, source.label, owner=owner)


def _class_uses(source, node):
    if _is_protocol(node):
        for name, member in _members(node):
            if not name.startswith(("kvguard", "__")):
                yield Use("reads", name, f"{source.label}:{member.lineno}", node.name)
        return
    real = source.values.get(node.name)
    if not inspect.isclass(real):
        return
    bases = [base for base in real.__mro__ if base.__module__.startswith("sglang")]
    bodies = {path: body_of(path) for path in (f"{base.__module__}:{base.__qualname__}" for base in bases)}
    # A method of kvguard's own base class may meet another of SGLang's classes in this one.
    inherited = [(name, node) for base in real.__mro__[1:] if base not in bases for name in vars(base)]
    for name, member in (*_members(node), *inherited) if bases else ():
        is_declaration = isinstance(member, ast.AnnAssign) and member.value is None
        owner = next((path for path, body in bodies.items() if body.defines(name)), None)
        if owner and not is_declaration and not name.startswith("__"):
            kind = "assigns" if bodies[owner].parameters(name) is None else "overrides"
            yield Use(kind, name, f"{source.label}:{member.lineno}", "self", owner)


def _node_uses(source, node, adapter):
    def named(kind, name, holder):
        if _is_kwargs(source, holder):
            kind = "keyword"
        strings = _strings(source, name, adapter, set())
        passes_all_on = any(getattr(f, "name", "") == "__getattr__" for f in source.around(node, _FUNCTIONS))
        if not strings and not passes_all_on:
            yield "unknown", _word(name), _word(holder)
        yield from ((kind, string, _word(holder)) for string in sorted(strings))

    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) if _word(node.value) != "self":
            yield "assigns", node.attr, _word(node.value)
        case ast.Attribute(ctx=ast.Load()) if node.attr.startswith("_") and not _is_on_own_self(source, node):
            yield "reads", node.attr, _word(node.value)
        case ast.ImportFrom(module=str(module)) if module.startswith("sglang"):
            yield from (("reads", alias.name, "") for alias in node.names if alias.name.startswith("_"))
        case ast.Call(func=ast.Name(id=function), args=[holder, name, *_]) if function in _BY_NAME:
            yield from named(_BY_NAME[function], name, holder)
        case ast.Call(func=ast.Attribute(value=holder, attr=method), args=[key, *_]) if method in _BY_KEY:
            if _is_text(key) or _is_vars(source, holder) or _is_kwargs(source, holder):
                yield from named(_BY_KEY[method], key, holder)
        case ast.Call(func=ast.Attribute(value=holder, attr="update")) if _is_vars(source, holder):
            yield from (("assigns", keyword.arg, _word(holder)) for keyword in node.keywords)
        case ast.Subscript(value=holder) if _is_text(node.slice):
            if _is_vars(source, holder) or _is_kwargs(source, holder):
                yield from named("reads" if isinstance(node.ctx, ast.Load) else "assigns", node.slice, holder)
        case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[holder]) if _is_text(key):
            if _is_vars(source, holder) or _is_kwargs(source, holder):
                yield from named("reads", key, holder)
        # The name of a class, or of a member of an enumeration, compared as text.
        case ast.Compare(left=ast.Attribute(attr="name" | "__name__"), comparators=[text]) if _is_text(text):
            yield "reads", text.value, node.left.attr
        case ast.MatchValue(value=text) if _is_text(text):
            if _word(subject := next(source.around(node, ast.Match)).subject) in ("name", "__name__"):
                yield "reads", text.value, _word(subject)
        # Under another name, the argument would go to `**kwargs`, and the default would take its place.
        case ast.FunctionDef(args=taken) | ast.AsyncFunctionDef(args=taken) if taken.kwarg:
            for argument in (*taken.args[len(taken.args) - len(taken.defaults) :], *taken.kwonlyargs):
                yield "keyword", argument.arg, node.name


def _is_text(node):
    return isinstance(node, ast.Constant) and bool(_texts(node.value))


def _is_on_own_self(source, node):
    """Whether this is `self._name`, and the class sets or defines that name itself."""
    if not (isinstance(node.value, ast.Name) and node.value.id == "self"):
        return False
    return any(node.attr == name for cls in source.around(node, ast.ClassDef) for name, _ in _members(cls))


def _is_kwargs(source, node):
    taken = (function.args.kwarg for function in source.around(node, _FUNCTIONS))
    return isinstance(node, ast.Name) and any(kwarg and kwarg.arg == node.id for kwarg in taken)


def _is_vars(source, node):
    if isinstance(node, ast.Name):
        return any(_word(value) in ("vars", "__dict__") for value in _bindings(source, node))
    return _word(node) in ("vars", "__dict__")


def _bindings(source, variable):
    """Yield what a local variable is assigned or loops over, and the keys under which it gets items."""
    for function in source.around(variable, _FUNCTIONS):
        for node in ast.walk(function):
            match node:
                case ast.Subscript(value=ast.Name(id=variable.id), ctx=ast.Store()):
                    yield node.slice
                case (
                    ast.For(target=target, iter=value)
                    | ast.comprehension(target=target, iter=value)
                    | ast.Assign(targets=[ast.Name() as target], value=value)
                    | ast.AnnAssign(target=target, value=ast.expr() as value)
                    | ast.NamedExpr(target=target, value=value)
                ) if any(_word(name) == variable.id for name in ast.walk(target)):
                    is_loop = isinstance(node, ast.For | ast.comprehension)
                    scope = source.parents[node] if isinstance(node, ast.comprehension) else node
                    if not is_loop or scope in source.around(variable, ast.AST):
                        yield value


def _strings(source, node, adapter, visited):
    """Return the names that an expression may stand for, following variables, constants and arguments."""
    if node in visited:
        return set()
    visited.add(node)
    if isinstance(node, ast.Constant):
        return _texts(node.value)
    if isinstance(node, ast.Attribute) and (holder := source.values.get(_word(node.value))) is not None:
        return _texts(getattr(holder, node.attr, holder))
    if not isinstance(node, ast.Name):
        parts = node.keys if isinstance(node, ast.Dict) else ast.iter_child_nodes(node)
        return {name for part in parts if part for name in _strings(source, part, adapter, visited)}
    origins = [*((source, value) for value in _bindings(source, node)), *_arguments(source, node, adapter)]
    if not origins:
        return _texts(source.values.get(node.id))
    return {name for where, value in origins for name in _strings(where, value, adapter, visited)}


def _texts(value):
    items = value if isinstance(value, tuple | list | set | frozenset | dict) else [value]
    return {item for item in items if isinstance(item, str) and item.isidentifier()}


def _arguments(source, variable, adapter):
    """Yield what the callers of a function pass for this parameter."""
    for function in source.around(variable, (ast.FunctionDef, ast.AsyncFunctionDef)):
        parameters = [argument.arg for argument in function.args.args if argument.arg != "self"]
        if variable.id not in parameters:
            continue
        place = parameters.index(variable.id)
        for caller in [source] if function.name.startswith("_") else adapter:
            for call in caller.nodes:
                if isinstance(call, ast.Call) and _word(call.func) == function.name:
                    yield from ((caller, given) for given in call.args[place : place + 1])
                    yield from ((caller, given.value) for given in call.keywords if given.arg == variable.id)
