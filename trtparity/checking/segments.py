"""Runs the compiled model with eager's values fed in at chosen nodes, so that no error is passed on.

With the nodes around each quantize and scan chosen, this checks the stretches between them. With all
nodes chosen, it finds the first one that diverges.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from trtparity.checking import compiled as running
from trtparity.checking.codes import compare_codes
from trtparity.checking.compare import compare, locate, same, widened
from trtparity.checking.compiled import Compiled
from trtparity.checking.scan_bounds import compare_scan, is_bounded
from trtparity.checking.source import EagerValues
from trtparity.checking.subject import private
from trtparity.graph.marks import EQUALS, PLAN
from trtparity.graph.nodes import argument, value_of
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization.canonical import Dequantize, Plan, Quantize
from trtparity.lowering.replacing import is_ours
from trtparity.quant import DEQUANTIZE, QUANTIZE
from trtparity.quant.blocks import spread
from trtparity.report import Difference


def stretch_ends(lowered: Iterable[Node]) -> set[str]:
    """The model's own nodes at, and next before, each op that has a converter or a frontend here."""
    ends, seen = set(), set()
    for node in filter(is_ours, lowered):
        if EQUALS in node.meta:
            ends.add(node.meta[EQUALS])
        waiting = list(node.all_input_nodes)
        while waiting:
            if (each := waiting.pop()) not in seen:
                seen.add(each)
                if EQUALS not in each.meta:
                    waiting.extend(each.all_input_nodes)
                elif each.op == "call_function":
                    ends.add(each.meta[EQUALS])
    return ends


def all_nodes(lowered: Iterable[Node]) -> set[str]:
    return {node.meta[EQUALS] for node in lowered if node.op != "placeholder" and EQUALS in node.meta}


class _Diverged(Exception):
    pass


class Stretches:
    def __init__(
        self, compiled: Compiled, inputs: Sequence[Any], ends: Collection[str], *, node_by_node: bool = False
    ) -> None:
        self.outputs: list[Any] = []
        self.exported: list[Any] = []
        """Eager's outputs for the graph that the values come from. Both are empty after a difference."""
        self.node: Node | None = None
        self.difference: Difference | None = None
        self.deviations: dict[str, float] = {}
        """The largest error at each end, which was within its tolerance."""
        self.unconstrained = False
        """The contract leaves a value open: the code of a NaN, or a scan past fp32's range."""
        self._truncated = compiled.settings.truncate_double
        self._precision = compiled.source.own_precision if node_by_node else compiled.source.precision
        self._own_precision, last = compiled.source.own_precision, next(reversed(compiled.source.steps))
        self._eager = EagerValues(compiled.source, [private(each) for each in inputs], {*ends, last})
        self._mistyped: dict[Node, Difference] = {}
        self._operands: dict[Node, Tensor] = {}
        self._unread: dict[Node, int] = {}
        self._unspecified: dict[Node, Tensor] = {}
        with suppress(_Diverged):
            self.outputs, _ = running.run(compiled.module, inputs, self._tap)
            self.exported = list(self._eager.take(last))[: len(self.outputs)]

    def _tap(self, node: Node, value: Tensor) -> Tensor:
        if node.op == "get_attr" and EQUALS in node.meta:  # folded at compile time
            self._checked(node, value)
        elif node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            value = self._checked(node, value)
            for each in node.all_input_nodes if is_ours(node) else ():
                self._unread[each] = self._unread.get(each, 0) - 1
                if not self._unread[each]:
                    self._operands.pop(each)
        if readers := sum(map(is_ours, node.users)):
            self._operands[node], self._unread[node] = value, readers
        return value

    def _checked(self, node: Node, got: Tensor) -> Tensor:
        where, name = f'node "{node.name}"', node.meta.get(EQUALS, "")
        wanted = self._eager.take(name)
        wanted = (
            wanted[0] if isinstance(wanted, tuple | list) else wanted
        )  # the host drops a pooling's indices
        has_operands = is_ours(node) and all(each in self._operands for each in node.all_input_nodes)
        args: Any = map_arg(node.args, self._operands.__getitem__) if has_operands else None
        plan = node.meta.get(PLAN, Plan())
        if node.target is QUANTIZE and args:
            op = Quantize.of(args)
            difference, codes, unspecified = compare_codes(
                where, op, got, plan.exact_ties and not self._truncated
            )
            self._stop_at(node, difference)
            if op.format.is_integer and unspecified.any():
                self._unspecified[node], self.unconstrained = unspecified, True
            got = codes.nan_to_num(op.qmin).to(got.dtype) if op.format.is_integer else codes.to(got.dtype)
        if not isinstance(wanted, Tensor) or wanted.is_complex():
            return got
        shape = got.shape
        if (
            got.numel() == wanted.numel() and min(got.dim(), wanted.dim()) == 0
        ):  # the host gives scalars an axis
            got = got.reshape(wanted.shape)
        if args and got.shape == wanted.shape and is_bounded(node.target, wanted.dtype):
            difference, left = compare_scan(
                where, node.target, args[0], argument(node, "dim"), wanted.dtype, got
            )
            self.unconstrained |= left
        elif args and got.shape == wanted.shape and node.target is DEQUANTIZE and not self._truncated:
            difference = self._compare_dequantized(where, node, Dequantize.of(args), got, wanted, plan)
        else:
            precision = (self._own_precision if args else self._precision)[name]
            precision = precision if wanted.itemsize > 1 else None
            difference = compare(where, got, wanted, precision, self._unspecified.get(node))
        self._stop_at(node, difference)
        if is_ours(node) and got.itemsize < wanted.itemsize and wanted.dtype != torch.float64:
            self._mistyped[node] = Difference(
                where, "dtypes must match", got=str(got.dtype), wanted=str(wanted.dtype)
            )
        if wanted.is_floating_point() and wanted.numel():
            self.deviations[name] = float((widened(got) - widened(wanted)).nan_to_num(0, 0, 0).abs().max())
        return wanted.to(got.dtype).reshape(shape)

    def _compare_dequantized(
        self, where: str, node: Node, op: Dequantize, got: Tensor, wanted: Tensor, plan: Plan
    ) -> Difference | None:
        got, wanted = widened(got), widened(wanted)
        wrong = ~same(got, wanted)
        if not wrong.any():
            return None
        if plan.inexact:
            wrong &= ~((got - wanted).abs() <= torch.finfo(value_of(node).dtype).eps * wanted.abs())
        source, views = behind_views(node.args[0])
        if (unspecified := self._unspecified.get(source)) is not None:
            for view in views:
                target: Any = view.target
                unspecified = (
                    target(unspecified, *view.args[1:])
                    if len(view.all_input_nodes) == 1
                    else unspecified.any()
                )
            wrong &= ~unspecified
        difference = locate(where, "dequantized values must match exactly", got, wanted, wrong)
        if difference is None or not op.format.is_integer:
            return difference
        scale = float(spread(op.scale.double(), got.shape).expand(got.shape)[tuple(difference.index)].abs())
        error = abs(difference.got - difference.wanted)
        return replace(difference, steps=float(f"{error * scale if op.divide else error / (scale or 1):.3g}"))

    def _stop_at(self, node: Node, difference: Difference | None) -> None:
        if difference is not None:
            # A reader computes in the type that it is given, so a narrow one is its maker's fault.
            maker = next((each for each in node.all_input_nodes if each in self._mistyped), node)
            self.node, self.difference = maker, self._mistyped.get(maker, difference)
            raise _Diverged
