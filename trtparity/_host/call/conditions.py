"""What export assumed of the sizes and the integer arguments, and no engine tests."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

from trtparity.graph.nodes import argument, value_of

aten = torch.ops.aten

# Conditions are Python expressions, in which `args` holds the flat arguments.
_SIZES = r"\(?args\[\d+\]\.shape\[\d+\](\*args\[\d+\]\.shape\[\d+\])*\)?"
_AT_LEAST_TWO = re.compile(rf"{_SIZES} (!= [01]|> [01]|>= [12])|[12] <= {_SIZES}")
"""Export takes each size for 2 or more, and may note that, though the graph serves 0 and 1."""
_LAYOUT_CODE = re.compile(
    r"torch.(_prims_common|_prims.__init__|_dynamo.utils|.*:(infer_size|matmul|_reshape_view_helper\w*)$)"
)
_CPP_CODE = re.compile(r"torch._ops\.py")
"""Its guards name no function. Those on a remainder decide values, as in `tensor_split`."""
_CUTS = aten.slice.Tensor, aten.narrow.default, aten.select.int


def conditions_of(program: ExportedProgram, arguments: list[Any]) -> list[str]:
    """`arguments` are the values of its placeholders."""
    kinds = _relations, _branches, _cuts
    return list(dict.fromkeys(condition for kind in kinds for condition in kind(program, arguments)))


def _dynamic_axes(at: int, value: Any) -> dict[str, Any]:
    """The formula of each, by its name in a condition."""
    sizes = enumerate(getattr(value, "shape", ()))
    return {f"args[{at}].shape[{axis}]": n.node.expr for axis, n in sizes if isinstance(n, torch.SymInt)}


def _relations(program: ExportedProgram, arguments: list[Any]) -> Iterator[str]:
    """Between sizes that share a `Dim`, and the range of each integer."""
    sizes: dict[str, Any] = {}
    for at, value in enumerate(arguments):
        if isinstance(value, torch.SymInt):
            sizes[name := f"args[{at}]"] = value.node.expr
            if bounds := program.range_constraints.get(value.node.expr):
                ends = (">=", bounds.lower), ("<=", bounds.upper)
                yield from (f"{name} {sign} {end}" for sign, end in ends if end.is_Integer)
        sizes |= _dynamic_axes(at, value)
    known: dict[Any, Any] = {}
    for name, size in sorted(sizes.items(), key=lambda each: not each[1].is_Symbol):
        unknown = size.free_symbols - known.keys()
        if len(unknown) == 1 and (line := size.as_poly(*unknown)) and line.degree() == 1:
            step, start = (each.xreplace(known) for each in line.all_coeffs())
            known[unknown.pop()] = sympy.Symbol(
                name if size.is_Symbol else f"(({name} - ({start})) // {step})"
            )
            if step != 1:
                yield f"({name} - ({start})) % {step} == 0"
        elif not unknown and size.is_polynomial():
            yield f"{name} == {size.xreplace(known)}"


def _form(guard: str) -> str:
    return re.sub(r"[() ]", "", re.sub(r"L(\[[^]]*\])+(\.size\(\)\[\d+\])?|\bs\d+", "_", guard))


def _on_layout(arguments: list[Any]) -> set[str]:
    """The forms of the guards that only chose a tensor's strides. A loaded program no longer tells."""
    mode, forms = detect_fake_mode(arguments), {True: set[str](), False: set[str]()}
    for guard in mode.shape_env.guards if mode and mode.shape_env else ():
        place = ":".join(getattr(guard.sloc.framework_loc, each, "") for each in ("filename", "name"))
        is_on_a_remainder = any(isinstance(side, Mod | PythonMod) for side in guard.expr.args)
        is_on_layout = _LAYOUT_CODE.search(place) or (_CPP_CODE.search(place) and not is_on_a_remainder)
        forms[bool(is_on_layout) and not guard.expr.is_Equality].add(
            _form(PythonPrinter().doprint(guard.expr))
        )
    return forms[True] - forms[False]


def _branches(program: ExportedProgram, arguments: list[Any]) -> Iterator[str]:
    """The comparisons of sizes that the model made while it was traced."""
    guards, call = getattr(program, "_guards_code", []), program.module_call_graph[0].signature
    if not guards or call is None:
        return
    count, on_layout = len(arguments), _on_layout(arguments)
    args, kwargs = call.in_spec.unflatten(range(count))
    places = {f"L['flat_args'][{at}]": at for at in range(count)}
    names = [name for name in call.forward_arg_names or () if name not in kwargs]
    for name, nested in [*zip(names, args, strict=False), *kwargs.items()]:
        roots = f"L[{name!r}]", re.sub(r"^(\w+)_(\d+)$", r"L['\1'][\2]", name), f"L['kwargs'][{name!r}]"
        for path, at in pytree.tree_leaves_with_path(nested):
            places |= {root + pytree.keystr(path): at for root in roots if root != name}
    for guard in (each for each in guards if _form(each) not in on_layout):
        for source in sorted(places, key=len, reverse=True):
            guard = guard.replace(source, f"args[{places[source]}]")
        guard = guard.replace(".size()[", ".shape[")
        is_on_strides = re.search(r"L\[|\]\.(?!shape)", guard)  # which do not matter to an engine
        if not is_on_strides and not _AT_LEAST_TWO.fullmatch(guard):
            yield guard


def _cuts(program: ExportedProgram, arguments: list[Any]) -> Iterator[str]:
    """Export gives `x[-2:]` two rows whatever `x` has, and an engine would read past a single one."""
    axes = {size: name for at, x in enumerate(arguments) for name, size in _dynamic_axes(at, x).items()}
    for node in _cutting_nodes(program.graph_module) if axes else ():
        x, bounds = value_of(node.args[0]), map_arg(node.args[1:], value_of)
        symbols = free_symbols([*bounds, x.shape[argument(node, "dim")]])
        if len(symbols) == 1 and (axis := axes.get(*symbols)) and not _fits_size_one(node, *symbols):
            yield f"{axis} >= 2"


def _cutting_nodes(gm: GraphModule) -> Iterator[Node]:
    """Also in bodies, but not in a branch on a size, which may be there to keep a single row away."""
    for node in gm.graph.nodes:
        if node.target in _CUTS and node.users:
            yield node
        inputs = node.all_input_nodes
        if not any(isinstance(each.meta.get("val"), torch.SymBool) for each in inputs):
            for body in (getattr(gm, each.target, None) for each in inputs if each.op == "get_attr"):
                yield from _cutting_nodes(body) if isinstance(body, GraphModule) else ()


def _fits_size_one(node: Any, symbol: Any) -> bool:
    def at_one(number: Any) -> Any:
        if not isinstance(number, torch.SymInt):
            return number
        value = number.node.expr.xreplace({symbol: sympy.S.One})
        return int(value) if value.is_Integer else 1  # the size of an axis that is not cut

    x, *bounds = map_arg(node.args, value_of)
    try:
        given, exported = ([max(at_one(size), 0) for size in each.shape] for each in (x, value_of(node)))
        return list(node.target(torch.empty(given, device="meta"), *map(at_one, bounds)).shape) == exported
    except (IndexError, RuntimeError, ZeroDivisionError):
        return False
