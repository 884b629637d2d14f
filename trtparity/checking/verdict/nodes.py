"""Runs the compiled model, and holds each node to what eager computes from the inputs that the node got."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from trtparity.checking.running import compiled as running
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.running.source import Call
from trtparity.checking.verdict.allowances import Allowances
from trtparity.checking.verdict.codes import compare_codes, compare_dequantized
from trtparity.checking.verdict.compare import (
    compare_shapes,
    compare_values,
    distance,
    identical,
    precision_of,
    same,
    widened,
)
from trtparity.checking.verdict.floats import Reruns, compare_floats
from trtparity.checking.verdict.indices import Selection
from trtparity.checking.verdict.scan_bounds import compare_scan, is_bounded
from trtparity.checking.verdict.shadow import Segment, Shadow
from trtparity.graph.marks import EQUALS, RECIPE
from trtparity.graph.nodes import argument, packet
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization.canonical import Dequantize, Quantize, Recipe
from trtparity.quant import DEQUANTIZE, QUANTIZE
from trtparity.report import Difference

aten = torch.ops.aten

_UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty)


class _Diverged(Exception):
    def __init__(self, node: Node, difference: Difference) -> None:
        self.node, self.difference = node, difference


class NodeByNode:
    """`node` is always one of the compiled model's, and `own` its counterpart in the model's own graph."""

    def __init__(self, compiled: Compiled, inputs: Sequence[Any]) -> None:
        self.divergence: Node | None = None
        self.difference: Difference | None = None
        self.errors: dict[str, float] = {}
        """What each node adds, as relative RMS, up to the first divergence."""
        self.allowances = Allowances(compiled)
        self.replayed = False
        """Whether a value was replaced by eager's, at a tie or where the engine's type is wider."""
        self._compiled, self._inputs, self._source = compiled, inputs, compiled.source
        self._shadow = Shadow(self._source, inputs)
        self._made_while_converting = {node for each in compiled.partitions for node in each.constants}
        self._operands: dict[Node, Tensor] = {}
        self._unread: dict[Node, int] = {}
        self._nan_codes: dict[Node, Tensor] = {}
        self._narrowed: dict[Node, Difference] = {}
        self._last_tuple: tuple[Node | None, Any] = None, None
        self._arguments: dict[Node, Any] = {}
        self._uninitialised: set[Node] = set()
        for own in self._source.steps:
            if packet(own) in _UNINITIALISED or (
                self._source.constants.is_known(own) and self._uninitialised.intersection(own.all_input_nodes)
            ):
                self._uninitialised.add(own)

    def run(self) -> Call | None:
        """None after a divergence."""
        try:
            return running.run(self._compiled.module, self._inputs, self._tap)
        except _Diverged as diverged:
            self.divergence, self.difference = diverged.node, diverged.difference
            return None

    def compare_output(self, where: str, own: Any, got: Any) -> Difference | None:
        """Finds an output that is not its node's value, or whose node the compiled model does not have."""
        if not isinstance(own, Node) or not isinstance(got, Tensor):
            return None
        segment = self._shadow.segment(own)
        wanted = segment.run(self._eager) if segment.steps else segment.given[own]
        if not isinstance(wanted, Tensor) or identical(got, wanted):
            return None
        return (
            self._compare(where, segment, got, wanted)
            if segment.steps
            else compare_values(where, got, wanted)
        )

    def _tap(self, node: Node, value: Tensor) -> Tensor:
        if node.op != "placeholder" and isinstance(node.meta.get("val"), Tensor):
            operands = self._take_operands(node)
            if node.target is QUANTIZE and operands:
                value = self._checked_codes(node, Quantize.of(operands), value)
            value = self._checked(node, value, operands)
        if readers := sum(user.target in (QUANTIZE, DEQUANTIZE) for user in node.users):
            self._operands[node], self._unread[node] = value, readers
        return value

    def _take_operands(self, node: Node) -> Any:
        """The values of a quantize's or dequantize's arguments, which lowering may have changed."""
        inputs = node.all_input_nodes
        if node.target not in (QUANTIZE, DEQUANTIZE) or not all(each in self._operands for each in inputs):
            return None
        operands = map_arg(node.args, self._operands.__getitem__)
        for each in inputs:
            self._unread[each] -= 1
            if not self._unread[each]:
                del self._operands[each]
        return operands

    def _checked_codes(self, node: Node, op: Quantize, got: Tensor) -> Tensor:
        """Goes on with eager's codes, since a fused layer may be the next value that both sides have."""
        exact = node.meta.get(RECIPE, Recipe()).exact_ties and not self._compiled.settings.truncate_double
        difference, codes, is_nan = compare_codes(_where(node), op, got, exact)
        if difference:
            raise _Diverged(node, difference)
        flipped = ~same(widened(got), codes) & ~is_nan
        self.allowances.note(node, flipped, "codes at a tie are one step from eager's")
        if op.format.is_integer and is_nan.any():
            self.allowances.note(node, is_nan, "the integer code of a NaN is unspecified")
            self._nan_codes[node], codes = is_nan, codes.nan_to_num(op.qmin)
        self.replayed |= bool(flipped.any()) or node in self._nan_codes
        return codes.to(got.dtype)

    def _checked(self, node: Node, value: Tensor, operands: Any) -> Tensor:
        own = self._source.nodes.get(node.meta.get(EQUALS, ""))
        if own is None or not self._is_due(node, own):
            if node.target is DEQUANTIZE and operands and own is None:
                self._check_on_its_own(node, operands, value)
            return value
        segment = self._shadow.segment(own)
        self._arguments.clear()
        result = segment.run(self._eager)
        wanted = result[0] if isinstance(result, tuple | list) else result  # a pooling without its indices
        if not isinstance(wanted, Tensor) or wanted.is_complex() != value.is_complex():
            return value
        is_scalar = value.numel() == wanted.numel() and min(value.dim(), wanted.dim()) == 0
        got = value.reshape(wanted.shape) if is_scalar else value  # Torch-TensorRT gives scalars an axis
        if wanted.dtype == torch.bool and all(user.op == "output" for user in node.users):
            got = got.bool()  # as the engine does with its output
        self.errors[node.name] = 0.0
        if not identical(got, wanted):
            self._judge(node, segment, got, wanted, operands)
            wanted = torch.empty_like(wanted).copy_(got)  # with eager's strides, which its views rely on
            if precision_of(got) and got.itemsize > wanted.itemsize:
                rounded = wanted.to(got.dtype).reshape(value.shape)
                self.replayed, value = self.replayed or not identical(rounded, value), rounded
        self.allowances.follow(own, wanted)
        self._shadow.adopt(own, (wanted, *result[1:]) if isinstance(result, tuple | list) else wanted)
        return value

    def _is_due(self, node: Node, own: Node) -> bool:
        """A tensor that a converter made from a static shape shows up early, and is judged in its users."""
        is_early = node in self._made_while_converting and not self._source.constants.is_known(own)
        return self._shadow.awaits(own) and not is_early

    def _eager(self, own: Node, args: Any, kwargs: Any) -> Any:
        last, value = self._last_tuple
        if own is not last:  # an op with many results runs once, not once for each
            value = self._source.compute(own, args, kwargs)
        if any(user.target is operator.getitem for user in own.users):
            self._last_tuple = own, value
        self._arguments[own] = args
        self.allowances.measure_noise(own, args, kwargs, value)
        self.allowances.follow(own, value)
        return value

    def _judge(self, node: Node, segment: Segment, got: Tensor, wanted: Tensor, operands: Any) -> None:
        difference = compare_shapes(_where(node), got, wanted)
        if not difference and segment.steps[-1] not in self._uninitialised:
            self.errors[node.name] = _relative_error(got, wanted)
            if node.target is DEQUANTIZE and operands and wanted.dtype != torch.float64:
                difference = self._compare_dequantized(node, operands, got, wanted)
            elif node.target is not QUANTIZE or node not in self._nan_codes:
                difference = self._compare(_where(node), segment, got, wanted)
        if difference:
            # A layer computes in the type that it is given, so blame the node that made too narrow a one.
            makers = [each for each in node.all_input_nodes if each in self._narrowed]
            maker = next((each for each in makers if self._narrowed[each].got == str(got.dtype)), None)
            if maker and difference.total and not _holds(got.dtype, wanted):
                raise _Diverged(maker, self._narrowed[maker])
            raise _Diverged(node, difference)
        if got.itemsize < wanted.itemsize and wanted.dtype != torch.float64:
            names = {"got": str(got.dtype), "wanted": str(wanted.dtype)}
            self._narrowed[node] = Difference(_where(node), "dtypes must match", **names)  # type: ignore[arg-type]

    def _compare(self, where: str, segment: Segment, got: Tensor, wanted: Tensor) -> Difference | None:
        """Each kind of node by its own rule."""
        own = segment.steps[-1]
        if is_bounded(own.target, wanted.dtype):
            x, axis = self._arguments[own][0], argument(own, "dim")
            difference, left_range = compare_scan(where, own.target, x, axis, wanted.dtype, got)
            if left_range:
                self.allowances.note(
                    own, ~same(widened(got), widened(wanted)), "a partial result leaves fp32's range"
                )
            return difference
        selection = Selection.of(own)
        if selection and not selection.is_stable and (selection.is_indices or selection.is_unordered):
            return selection.compare(where, self._arguments[selection.node][0], got, wanted)
        if _searches_unsorted_edges(own, self._arguments.get(own)):
            self.allowances.note(
                own, got != wanted, "its boundaries are not sorted, so the result is unspecified"
            )
            self.allowances.choices[own] = got
            return None
        if not precision_of(wanted):
            return compare_values(where, got, wanted)
        if shift := max(self.allowances.shifts.get(each, 0.0) for each in segment.steps):
            got = got - (got - wanted).nan_to_num(0, 0, 0).clamp(-shift, shift)
        constant = set(filter(self._source.constants.is_known, segment.given))
        reruns = Reruns(segment, self._source.compute, self.allowances.noise, constant)
        if self.allowances.fp8_softmax.keys() & segment.steps:
            rounded = segment.run(self.allowances.compute)
            with_fp8 = Reruns(segment, self.allowances.compute, self.allowances.noise, constant)
            if not compare_floats(where, got, rounded, with_fp8):
                self.allowances.note(own, got != wanted, "the FP8 attention kernel rounds the softmax")
                return None
        return compare_floats(where, got, wanted, reruns)

    def _check_on_its_own(self, node: Node, operands: Any, got: Tensor) -> None:
        """A dequantize that lowering has changed equals no node of the model, but must do what it says."""
        codes = operands[0].to(node.all_input_nodes[0].meta["val"].dtype)
        wanted = DEQUANTIZE(codes, *operands[1:])
        if wanted.dtype == torch.float64 or got.shape != wanted.shape or identical(got, wanted):
            return
        if difference := self._compare_dequantized(node, operands, got, wanted):
            raise _Diverged(node, difference)

    def _compare_dequantized(
        self, node: Node, operands: Any, got: Tensor, wanted: Tensor
    ) -> Difference | None:
        quantize, views = behind_views(node.args[0])
        is_nan = self._nan_codes.get(quantize)
        for view in views if is_nan is not None else ():
            target: Any = view.target
            is_nan = target(is_nan, *view.args[1:]) if len(view.all_input_nodes) == 1 else torch.tensor(True)
        inexact = node.meta.get(RECIPE, Recipe()).inexact or self._compiled.settings.truncate_double
        return compare_dequantized(_where(node), Dequantize.of(operands), got, wanted, inexact, is_nan)


def _where(node: Node) -> str:
    return f'node "{node.name}"'


def _searches_unsorted_edges(own: Node, args: Any) -> bool:
    """As they are once a check has resized them by repeating."""
    if packet(own) not in (aten.searchsorted, aten.bucketize) or own.kwargs.get("sorter") is not None:
        return False
    edges = args[packet(own) is aten.bucketize]
    return bool((edges[..., 1:] < edges[..., :-1]).any())


def _holds(dtype: torch.dtype, values: Tensor) -> bool:
    return bool(same(widened(values.to(dtype)), widened(values)).all())


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    """`distance`, which takes several passes, unless two will do."""
    got, wanted = widened(got), widened(wanted)
    if (
        got.is_floating_point()
        and (error := float(torch.dist(got, wanted.to(got.dtype)) / wanted.float().norm())) < torch.inf
    ):
        return error
    return distance(got, wanted)
