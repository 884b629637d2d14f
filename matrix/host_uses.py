"""Reads from trtparity's own source what it takes from Torch-TensorRT."""

import ast
import logging
from dataclasses import dataclass

from matrix.wheel_source import name_of
from matrix.workspace import ROOT

PASSED_IN = (
    "dynamo.conversion._ConversionContext:ConversionContext",
    "dynamo._settings:CompilationSettings",
    "dynamo.conversion._TRTInterpreter:TRTInterpreter",
)
"""The classes whose instances reach our code as arguments, with no call of `upstream` to follow."""
# Their owners are Python's or PyTorch's: an FX graph has methods of the same names as an interpreter.
_NOT_CHECKED = {
    *dir(dict),
    *dir(list),
    *dir(logging.Logger),
    "placeholder",
    "get_attr",
    "call_function",
    "call_method",
    "call_module",
    "output",
}


@dataclass(frozen=True)
class Use:
    path: str
    where: str
    since: tuple[int, int] = (0, 0)
    before: tuple[int, int] = (99, 0)
    """The releases on which our code gets there."""
    call: ast.Call | None = None
    """How we call it."""
    replacement: ast.AST | None = None
    """The function that we put in its place."""


def our_modules():
    """All but the evaluator, which never meets Torch-TensorRT."""
    for path in sorted(set(ROOT.glob("trtparity/**/*.py")) - set(ROOT.glob("trtparity/reference/**/*.py"))):
        yield path.relative_to(ROOT), ast.parse(path.read_text())


def host_uses(members):
    """`members` maps each name that a class of `PASSED_IN` has in some release to that class.

    An attribute of such a name counts as that member, whatever the object is called in our code.
    """
    modules = list(our_modules())
    ours = {name for _, tree in modules for name in _attributes_defined(tree)}
    members = {name: owner for name, owner in members.items() if name not in ours}
    return [use for path, tree in modules for use in _Module(path, tree, members).uses()]


def _attributes_defined(tree):
    """Functions, the members of classes, and attributes that the code sets on any object."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from filter(None, map(name_of, node.body))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
    yield from (each.name for each in tree.body if isinstance(each, ast.FunctionDef))


def _callee(node):
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def _releases(call):
    return {each.arg: ast.literal_eval(each.value) for each in call.keywords if each.arg != "otherwise"}


def _child(path, name):
    path = path.removesuffix(":")
    return f"{path}.{name}" if ":" in path else f"{path}:{name}"


class _Module:
    def __init__(self, path, tree, members):
        self._path, self._nodes, self._members = path, list(ast.walk(tree)), members
        self._releases = {
            node: _releases(decorator)
            for function in tree.body
            for decorator in getattr(function, "decorator_list", ())
            if _callee(decorator) == "only_on"
            for node in ast.walk(function)
        }
        self._values = {
            node.targets[0].id: node.value
            for node in self._nodes
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        }
        self._functions = {node.name: node for node in self._nodes if isinstance(node, ast.FunctionDef)}

    def _text(self, node):
        """None for a text that is known only at run time."""
        if isinstance(node, ast.JoinedStr):
            parts = list(map(self._text, node.values))
            return None if None in parts else "".join(parts)
        if isinstance(node, ast.FormattedValue):
            return self._text(self._values.get(getattr(node.value, "id", None)))
        return node.value if isinstance(node, ast.Constant) else None

    def _upstream(self, node):
        """The path that an expression evaluates to, if any."""
        if _callee(node) == "upstream":
            return self._text(node.args[0])
        if isinstance(node, ast.Name) and _callee(self._values.get(node.id)) == "upstream":
            return self._upstream(self._values[node.id])
        if isinstance(node, ast.Attribute):
            owner = self._upstream(node.value)
            if (
                owner is None or owner.rpartition(".")[0] in PASSED_IN
            ):  # the types of their members are unknown
                owner = self._members.get(node.attr)
            return _child(owner, node.attr) if owner and node.attr not in _NOT_CHECKED else None
        return None

    def uses(self):
        limits = {
            self._upstream(node): _releases(node) for node in self._nodes if _callee(node) == "upstream"
        }
        for node in self._nodes:
            found, extra = self._upstream(node), {}
            if found is None and isinstance(node, ast.Call):
                found, extra = self._upstream(node.func), {"call": node}
                if _callee(node) == "replaced":
                    found, extra = self._replaced(*node.args)
                elif _callee(node) == "replaced_throughout":
                    found, extra = self._upstream(node.args[1]), {"replacement": self._function(node.args[2])}
                elif _callee(node) == "attribute_of" and (owner := self._members.get(node.args[1].value)):
                    found, extra = _child(owner, node.args[1].value), _releases(node)
            if found:
                yield Use(
                    found,
                    f"{self._path}:{node.lineno}",
                    **self._releases.get(node, {}) | limits.get(found, {}) | extra,
                )

    def _replaced(self, owner, name, value):
        owner = self._upstream(owner) or self._members.get(getattr(name, "value", None))
        is_named = owner and isinstance(name, ast.Constant) and name.value not in _NOT_CHECKED
        return _child(owner, name.value) if is_named else None, {"replacement": self._function(value)}

    def _function(self, value):
        value = value.args[0] if _callee(value) == "staticmethod" else value
        return value if isinstance(value, ast.Lambda) else self._functions.get(getattr(value, "id", None))
