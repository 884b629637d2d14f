"""Recomputes a dynamic size where Torch-TensorRT cannot convert the ops that the model computed it with.

PyTorch knows each size as a formula of the inputs' sizes, even one from `max`, `math.ceil` or a stride.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import IntTrueDiv, ToFloat

from trtparity._host import host_api
from trtparity.graph.constants import with_ancestors
from trtparity.graph.marks import hold_back
from trtparity.graph.nodes import dtype_of, is_integral, is_pointwise
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.recorder import Recorder
from trtparity.lowering.rewriter.size_formulas import as_a_quotient, in_integers, may_cancel
from trtparity.lowering.sizes.tables import from_a_table
from trtparity.registry import Refusal

aten = torch.ops.aten

_FILLS = aten.full.default, aten.full_like.default, aten.scalar_tensor.default
_ROUNDED_ONCE = ToFloat, IntTrueDiv
_MONOTONIC = torch.sym_min, torch.sym_max, operator.neg
_EXPONENTS: dict[Any, float] = {torch.sym_float: 1.0, torch.sym_sqrt: 0.5}


def _is_a_size(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)


def is_an_unconverted_size(node: Node) -> bool:
    if _is_a_size(node) and node.target is operator.pow:  # Torch-TensorRT would compute it in fp32
        return True
    computes_a_number = _is_a_size(node) or node.target in _EXPONENTS
    return computes_a_number and node.target not in host_api.stock_converters()


def is_a_remainder(node: Node) -> bool:
    return _is_a_size(node) and node.target is operator.mod


def recompute_sizes(graph: Lowering) -> None:
    for node in list(filter(is_an_unconverted_size, graph.gm.graph.nodes)):
        if not graph.may_rewrite(node):
            continue
        if exponent := _EXPONENTS.get(node.target):
            node.target, node.args = operator.mul if exponent == 1 else operator.pow, (*node.args, exponent)
        elif isinstance(result := _by_its_formula(graph, node), Node):
            graph.replace(node, result)


def divide_in_place_of_remainders(graph: Lowering) -> None:
    """Torch-TensorRT gives a remainder the dividend's sign, in layers that take the builder minutes.

    A length that is padded to whole blocks then reads `8 * ((n + 7) // 8)`. So PyTorch works out the
    shapes behind it again, and this time sees which of them are static.
    """
    changed: set[Node] = set()
    sizes: Any = graph.fake_mode.shape_env
    with sizes.suppress_guards():
        for node in list(graph.gm.graph.nodes):
            if is_a_remainder(node) and graph.may_rewrite(node):
                quotient = graph.call(node, operator.floordiv, *node.args)
                multiple = graph.call(node, operator.mul, quotient, node.args[1])
                node.target, node.args = operator.sub, (node.args[0], multiple)
            elif node not in changed or node.op != "call_function":
                continue
            changed.update(node.users)
            if "val" not in node.meta or not _infers_again(graph, node):
                continue
            size = _by_its_formula(graph, node) if _is_a_size(node) else node.meta["val"]
            if isinstance(size, Node) or (type(size) is int and all(x.op != "output" for x in node.users)):
                _replace_in_users(node, size)


def takes_a_rounded_number(node: Node) -> bool:
    """Where float64 decides a size or an integer, or meets a float64 tensor, PyTorch computes the number."""
    if not any(map(_rounds_more_than_once, node.all_input_nodes)):
        return False
    takes_a_float = is_pointwise(node) or (node.target in _FILLS and not is_integral(dtype_of(node)))
    return takes_a_float and torch.float64 not in map(dtype_of, [node, *node.all_input_nodes])


def _rounds_more_than_once(number: Node) -> bool:
    value = number.meta.get("val")
    return isinstance(value, torch.SymFloat) and not isinstance(value.node.expr, _ROUNDED_ONCE)


def round_numbers_once(graph: Lowering) -> None:
    """Python computes `25 * 0.6` in float64, and eager rounds that to 15. In fp32 it is 15.000001.

    A table holds Python's very results. Sizes with too many values for one get a quotient of whole
    numbers, which is rounded once too. Where there is none, and fp32 would cancel, Python computes it.
    """
    tabled = functools.cache(functools.partial(from_a_table, graph))
    for node in filter(graph.may_rewrite, list(filter(takes_a_rounded_number, graph.gm.graph.nodes))):
        numbers = list(filter(_rounds_more_than_once, node.all_input_nodes))
        numbers = [each for each in numbers if not free_unbacked_symbols(each.meta["val"])]
        if numbers and all(map(tabled, numbers)) and _takes_tensors(graph, node, tabled):
            continue
        for number in numbers:
            node.replace_input_with(number, _rounded_once(graph, number))


def _takes_tensors(graph: Lowering, node: Node, tabled: Callable[[Node], Node | None]) -> bool:
    """Gives the node 0-d tensors for its numbers, unless its op has no such form."""

    def as_tensor(each: Node) -> Node:
        return (_rounds_more_than_once(each) and tabled(each)) or each

    try:
        args, kwargs = map_arg((node.args, node.kwargs), as_tensor)
        graph.replace(node, graph.emit(node, _with_tensors, node.target, dtype_of(node), args, kwargs))
    except (Refusal, RuntimeError):
        return False
    return True


def _with_tensors(op: Any, dtype: torch.dtype, args: Any, kwargs: Any) -> torch.Tensor:
    if op is aten.scalar_tensor.default:
        return args[0].to(dtype)
    if op in _FILLS:
        return args[1].to(dtype).expand(getattr(args[0], "shape", args[0])).clone()
    if op.overloadpacket is aten.clamp:  # its bounds are two numbers or two tensors
        zero = torch.zeros((), dtype=torch.float32)
        args = [args[0], *(None if each is None else zero + each for each in args[1:])]
    return op.overloadpacket(*args, **kwargs).to(dtype)


def _rounded_once(graph: Lowering, number: Node) -> Node:
    if number.target in _MONOTONIC:  # rounding first or last gives the same
        for each in filter(_rounds_more_than_once, number.all_input_nodes):
            number.replace_input_with(each, _rounded_once(graph, each))
        return number
    formula = number.meta["val"].node.expr
    if (quotient := as_a_quotient(formula)) is not None:
        with suppress(Refusal):
            parts = [_in_floats(graph, number, each) for each in quotient.as_numer_denom()]
            if any(isinstance(each, Node) for each in parts):
                return graph.call(number, operator.truediv, *parts)
    if may_cancel(formula):
        hold_back(number, "fp32 is too imprecise for this number; give its sizes a Dim with a smaller max")
    return number


def _in_floats(graph: Lowering, before: Node, whole: Any) -> Any:
    """Torch-TensorRT holds sizes in int32, which a product may outgrow."""
    if whole.is_Integer:
        return float(whole)
    if whole.is_Add or whole.is_Mul:
        combine = functools.partial(graph.call, before, operator.add if whole.is_Add else operator.mul)
        return functools.reduce(combine, (_in_floats(graph, before, each) for each in whole.args))
    return _size_from(graph, before, whole)


def _infers_again(graph: Lowering, node: Node) -> bool:
    """False if the node keeps its old shape, which still holds. A data-dependent size would be renamed."""
    with suppress(RuntimeError, TypeError, AssertionError):
        if not free_unbacked_symbols(node.meta["val"]):
            graph.infer_value(node)
            return True
    return False


def _replace_in_users(node: Node, size: Node | int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: size if x is node else x)


def _by_its_formula(graph: Lowering, node: Node) -> Node | int | None:
    size = node.meta["val"]
    with suppress(Refusal):
        return None if free_unbacked_symbols(size) else _size_from(graph, node, size.node.expr)
    return None


def _size_from(graph: Lowering, node: Node, formula: Any) -> Any:
    """Computes the formula before the node, from the sizes that the node depends on."""
    recorder = Recorder(graph, node)
    for each in with_ancestors(node)[:-1]:
        if each.op == "placeholder" or each.target is aten.sym_size.int:
            recorder.show(each)
    with graph.gm.graph.inserting_before(node):
        return recorder.size_node(in_integers(formula))
