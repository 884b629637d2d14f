"""Looks names up in the source of a Torch-TensorRT wheel, without importing it."""

import ast
import functools
from inspect import Parameter, Signature

from matrix.workspace import wheel

PACKAGE = "torch_tensorrt"


def signature_of(definition):
    """Of a function, a lambda or a class's constructor."""
    if isinstance(definition, ast.ClassDef):
        if constructor := next((each for each in definition.body if name_of(each) == "__init__"), None):
            return Signature(list(signature_of(constructor).parameters.values())[1:])
        fields = [each for each in definition.body if isinstance(each, ast.AnnAssign)]
        return Signature([_parameter(name_of(each), "POSITIONAL_OR_KEYWORD", each.value) for each in fields])
    args = definition.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    rows = [
        *((each, "POSITIONAL_OR_KEYWORD", value) for each, value in zip(positional, defaults, strict=True)),
        (args.vararg, "VAR_POSITIONAL", None),
        *(
            (each, "KEYWORD_ONLY", value)
            for each, value in zip(args.kwonlyargs, args.kw_defaults, strict=True)
        ),
        (args.kwarg, "VAR_KEYWORD", None),
    ]
    return Signature([_parameter(each.arg, kind, value) for each, kind, value in rows if each])


def _parameter(name, kind, default):
    return Parameter(name, getattr(Parameter, kind), default=... if default else Parameter.empty)


def name_of(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    return getattr(targets[0], "id", None)


def _statements(body):
    """Also those under a top-level `if` or `try`."""
    for statement in body:
        yield statement
        if isinstance(statement, ast.If | ast.Try):
            yield from _statements([*statement.body, *statement.orelse])


class WheelSource:
    def __init__(self, version):
        archive = wheel(f"torch-tensorrt=={version}")
        self._files = {name: archive.read(name) for name in archive.namelist() if name.endswith(".py")}
        self._parse = functools.cache(lambda path: ast.parse(self._files[path]))

    def _path(self, module):
        stem = module.replace(".", "/")
        return next((each for each in (f"{stem}.py", f"{stem}/__init__.py") if each in self._files), None)

    def find(self, name):
        """The definition at "module:attribute", or None. An instance may stand for its class."""
        module, _, attributes = name.partition(":")
        path = self._path(f"{PACKAGE}.{module}")
        if path is None or not attributes:
            return path and self._parse(path)
        first, *rest = attributes.split(".")
        found = self._global(path, first)
        for name in rest:
            found = found and self._member(*found, name)
        return found and found[1]

    def _global(self, path, name):
        for statement in _statements(self._parse(path).body):
            if name_of(statement) == name:
                return path, statement
            for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name:
                    parents = path.split("/")[: -statement.level] if statement.level else []
                    home = self._path(".".join(filter(None, [*parents, statement.module])))
                    is_foreign = not statement.level and not statement.module.startswith(PACKAGE)
                    return (path, statement) if is_foreign else home and self._global(home, alias.name)
        return None

    def _member(self, path, owner, name):
        if not isinstance(owner, ast.ClassDef):  # `x = Class(...)` or `x = Class.make(...)`
            maker = getattr(getattr(owner, "value", None), "func", None)
            found = maker and self._global(path, ast.unparse(maker).partition(".")[0])
            return found and self._member(*found, name)
        for statement in owner.body:
            if name_of(statement) == name:
                return path, statement
        for node in ast.walk(owner):
            if isinstance(node, ast.Attribute) and ast.unparse(node) == f"self.{name}":
                return path, node
        return None

    def members(self, name):
        """The names that a class defines, or sets on its instances."""
        owner = self.find(name)
        attributes = (node for node in ast.walk(owner) if isinstance(node, ast.Attribute))
        stored = {
            each.attr
            for each in attributes
            if isinstance(each.ctx, ast.Store) and ast.unparse(each.value) == "self"
        }
        return stored | set(filter(None, map(name_of, owner.body)))

    def calls_of(self, name):
        """The calls of a function or method of that name on the dynamo path."""
        for path, text in self._files.items():
            if path.startswith(f"{PACKAGE}/dynamo/") and name.encode() in text:
                for node in ast.walk(self._parse(path)):
                    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name:
                        yield node
