"""Computes a size anew where Torch-TensorRT cannot follow the way that the model took to it.

PyTorch knows each size as a formula of the inputs' sizes, even one from `max`, `math.ceil` or a stride.
"""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trtparity._host import host_api
from trtparity.graph.constants import with_ancestors
from trtparity.lowering.context import Lowering
from trtparity.lowering.rewriting import Recorder
from trtparity.lowering.size_formulas import in_integers
from trtparity.registry import Refusal

_AS_POWERS = {"sym_float": 1.0, "_sym_sqrt": 0.5}


def _is_a_size(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)


def is_an_unconverted_size(node: Node) -> bool:
    return (
        _is_a_size(node) or _exponent(node) is not None
    ) and node.target not in host_api.stock_converters()


def _exponent(node: Node) -> float | None:
    return _AS_POWERS.get(getattr(node.target, "__name__", ""))


def is_a_remainder(node: Node) -> bool:
    return _is_a_size(node) and node.target is operator.mod


def recompute_sizes(graph: Lowering) -> None:
    for node in list(filter(is_an_unconverted_size, graph.gm.graph.nodes)):
        if not graph.may_rewrite(node):
            continue
        if exponent := _exponent(node):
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


def _infers_again(graph: Lowering, node: Node) -> bool:
    """A size that depends on data would get a new name. An old shape is as true as a new one."""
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
    if free_unbacked_symbols(size):
        return None
    recorder = Recorder(graph, node)
    for each in with_ancestors(node)[:-1]:
        if each.op == "placeholder" or each.target is torch.ops.aten.sym_size.int:
            recorder.show(each)
    with suppress(Refusal), graph.gm.graph.inserting_before(node):
        return recorder._size_node(in_integers(size.node.expr))
    return None
