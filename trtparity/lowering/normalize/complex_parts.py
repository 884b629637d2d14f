"""Complex arithmetic, such as a rotary embedding, on its real and imaginary parts.

Torch-TensorRT's own rewriter fails on dynamic sizes, or fixes them. It still unpacks complex inputs, packs
complex results, and gets each op that is not listed here.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree

from trtparity.graph.marks import EQUALS
from trtparity.graph.nodes import dtype_of
from trtparity.graph.sizes import is_dynamic
from trtparity.graph.views import VIEWS
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten


class Parts(NamedTuple):
    real: Any
    imag: Any


def _parts(x: Any) -> Parts:
    return x if isinstance(x, Parts) else Parts(x.real, x.imag) if isinstance(x, complex) else Parts(x, None)


def _product(op: Any, a: Parts, b: Parts) -> Parts:
    return Parts(op(a.real, b.real) - op(a.imag, b.imag), op(a.real, b.imag) + op(a.imag, b.real))


def _multiply(a: Any, b: Any) -> Parts:
    a, b = sorted(map(_parts, (a, b)), key=lambda each: each.imag is None)
    if b.imag is None:
        return Parts(a.real * b.real, a.imag * b.real)
    return _product(operator.mul, a, b)


def _add(a: Any, b: Any, *, alpha: Any = 1) -> Parts:
    a, b = _parts(a), _parts(b if alpha == 1 else _multiply(_with_both_parts(b), alpha))
    real, imags = a.real + b.real, [each for each in (a.imag, b.imag) if each is not None]
    return Parts(real, sum(imags, torch.zeros_like(real)))


def _with_both_parts(x: Any) -> Parts:
    real, imag = _parts(x)
    return Parts(real, 0 if imag is None else imag)


def _on_each_part(op: Any, *args: Any, **_: Any) -> Parts:
    def part(at: int) -> Any:
        return pytree.tree_map_only(Parts, lambda x: x[at], args, is_leaf=lambda x: isinstance(x, Parts))

    return Parts(op(*part(0)), op(*part(1)))


def _divide(a: Any, b: Any) -> Parts:
    a, b = _with_both_parts(a), _parts(b)
    if b.imag is None:
        return Parts(a.real / b.real, a.imag / b.real)
    length = _length(b) if isinstance(b.real, Tensor) else abs(complex(*b))
    return _divide(_multiply(a, Parts(b.real / length, -b.imag / length)), length)


def _length(x: Parts) -> Tensor:
    return torch.hypot(*x)


_LINEAR = (
    *(*VIEWS, aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.embedding.default),
    *(aten.repeat.default, aten.cat.default, aten.flip.default, aten.roll.default),
    *(aten.neg.default, aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
)
_FORMULAS: dict[Any, Callable[..., Any]] = {
    **{op: functools.partial(_on_each_part, op) for op in _LINEAR},
    **{
        op: functools.partial(_product, op) for op in (aten.mm.default, aten.bmm.default, aten.matmul.default)
    },
    aten.abs.default: _length,
    aten.div.Tensor: _divide,
    aten.view_as_complex.default: lambda x: Parts(x.select(-1, 0), x.select(-1, 1)),
    aten.complex.default: lambda real, imag: Parts(*torch.broadcast_tensors(real, imag)),
    aten.polar.default: lambda length, angle: Parts(length * angle.cos(), length * angle.sin()),
    aten.view_as_real.default: lambda x: torch.stack(list(x), -1),
    aten.sym_size.int: lambda x, axis: x.real.shape[axis],
    aten._conj.default: lambda x: Parts(x.real, -x.imag),
    aten._conj_physical.default: lambda x: Parts(x.real, -x.imag),
    aten._to_copy.default: lambda x, **_: x,
    aten.mul.Tensor: _multiply,
    aten.add.Tensor: _add,
    aten.sub.Tensor: lambda a, b, alpha=1: _add(a, b, alpha=-alpha),
    aten.exp.default: lambda x: Parts(x.real.exp() * x.imag.cos(), x.real.exp() * x.imag.sin()),
}


def is_complex(node: Node) -> bool:
    return getattr(dtype_of(node), "is_complex", False)


def _has_a_formula(graph: Lowering, node: Any) -> bool:
    dtypes = {dtype_of(each) for each in (node, *node.all_input_nodes)}
    casts = node.target is aten.cat.default or "dtype" in node.kwargs
    if (casts and dtypes != {torch.complex64}) or dtypes & {torch.complex32, torch.complex128}:
        return False
    return node.target in _FORMULAS and graph.may_rewrite(node)


def compute_on_real_parts(graph: Lowering) -> None:
    nodes = [
        node
        for node in graph.gm.graph.nodes
        if node.users
        and node.op != "placeholder"
        and not graph.constants.is_foldable(node)
        and any(map(is_complex, (node, *node.all_input_nodes)))
    ]
    output = graph.gm.graph.output_node()
    known = dict.fromkeys(node for node in nodes if _has_a_formula(graph, node))
    # If Torch-TensorRT's rewriter must run anyway, it is enough for static sizes without a division.
    host_must_run = len(known) < len(nodes) or any(map(is_complex, known.keys() & output.all_input_nodes))
    is_static = not any(is_dynamic(*getattr(each.meta["val"], "shape", ())) for each in nodes)
    if host_must_run and is_static and not any(node.target is aten.div.Tensor for node in known):
        return
    parts: dict[Node, Parts] = {}
    for node in (*nodes, output):
        if node not in known:
            for each in (each for each in node.all_input_nodes if each in known):
                pairs = graph.emit(node, _FORMULAS[aten.view_as_real.default], parts[each])
                node.replace_input_with(each, graph.call(node, aten.view_as_complex.default, pairs))
            continue
        for each in node.all_input_nodes:
            if is_complex(each) and each not in parts:  # an input, a constant, or an op without a formula
                parts[each] = graph.emit(node, lambda x: Parts(*_split(x)), each)
        args = map_arg(node.args, lambda each: parts.get(each, each))
        result = graph.emit(node, _FORMULAS[node.target], *args, **node.kwargs)
        if is_complex(node):
            parts[node] = result
        else:
            node.replace_all_uses_with(result)
            result.meta.update({key: node.meta[key] for key in node.meta.keys() & {EQUALS}})
    for node in reversed(known):  # with them go the assertions on their types
        for user in list(node.users):
            graph.gm.graph.erase_node(user)
        graph.gm.graph.erase_node(node)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    pairs = torch.view_as_real(x.resolve_conj())
    return pairs.select(-1, 0), pairs.select(-1, 1)
