"""Computes a size anew where Torch-TensorRT converts none of the ways that the model took to it.

PyTorch knows each size as a formula of the inputs' sizes, even one from `max`, `math.ceil` or a stride.
"""

from __future__ import annotations

from contextlib import suppress
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv

from trtparity._host import seams
from trtparity.graph.constants import with_ancestors
from trtparity.graph.rewriting import Recorder
from trtparity.lowering.context import Lowering
from trtparity.registry import Refusal


def is_an_unconverted_size(node: Node) -> bool:
    is_a_size = node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)
    return is_a_size and node.target not in seams.stock_converters()


def recompute_sizes(graph: Lowering) -> None:
    for node in list(filter(is_an_unconverted_size, graph.gm.graph.nodes)):
        size = node.meta["val"].node
        if graph.may_rewrite(node) and not any(
            map(size.shape_env.is_unbacked_symint, size.expr.free_symbols)
        ):
            recorder = Recorder(graph, node)
            for each in with_ancestors(node)[:-1]:
                if each.op == "placeholder" or each.target is torch.ops.aten.sym_size.int:
                    recorder.show(each)
            with suppress(Refusal), graph.gm.graph.inserting_before(node):
                if isinstance(result := recorder._size_node(_in_integers(size.expr)), Node):
                    graph.replace(node, result)


def _in_integers(size: Any) -> Any:
    """With divisions that round down in place of floats that are rounded."""
    kind = type(size).__name__
    if kind in ("FloorToInt", "CeilToInt", "TruncToInt"):
        above, below = sympy.fraction(sympy.together(_as_a_fraction(size.args[0])))
        if kind == "TruncToInt" and not (above / below).is_nonnegative:
            raise Refusal
        return FloorDiv(above + below - 1 if kind == "CeilToInt" else above, below)
    if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 1:
        return sympy.Mul(*[_in_integers(size.args[0])] * int(size.args[1]), evaluate=False)
    return size.func(*map(_in_integers, size.args)) if size.args else size


def _as_a_fraction(number: Any) -> Any:
    kind = type(number).__name__
    if number.is_Float and (exact := Fraction(float(number))).denominator <= 2**16:  # so nothing is rounded
        return sympy.Rational(exact)
    if kind == "ToFloat":
        return _in_integers(number.args[0])
    if kind in ("IntTrueDiv", "FloatTrueDiv") and number.args[1].is_positive:
        return _as_a_fraction(number.args[0]) / _as_a_fraction(number.args[1])
    if number.is_integer:
        return _in_integers(number)
    if kind == "Mul" and not any("TrueDiv" in type(each).__name__ for each in number.args):
        return sympy.Mul(*map(_as_a_fraction, number.args))
    raise Refusal
