"""Each node must compute what eager does from the inputs that it got, or declare its loss of precision."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from trtparity.checking.running.calls import Call
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.running.convolutions import SharedConvolutions
from trtparity.checking.running.source import Source
from trtparity.checking.verdict.codes import compare_codes, compare_dequantized
from trtparity.checking.verdict.compare import (
    beyond_tolerance,
    compare_shapes,
    compare_values,
    distance,
    gap,
    identical,
    locate,
    precision_of,
    same,
    slices_of,
    widened,
)
from trtparity.checking.verdict.decomposed import DecomposedOps, find_decompositions
from trtparity.checking.verdict.floats import (
    compare_floats,
    compare_within,
    explained_by_rounding,
    is_cast_or_copy,
    is_near_eager,
)
from trtparity.checking.verdict.indices import Selection
from trtparity.checking.verdict.overflow import Overflow, find_overflow
from trtparity.checking.verdict.shadow import BodyShadow, Segment, Shadow
from trtparity.checking.verdict.ties import Choices, is_discontinuous, is_whole_step
from trtparity.graph.bits import LARGE, have_same_bits
from trtparity.graph.bodies import COND
from trtparity.graph.layers import is_convolution
from trtparity.graph.marks import EQUALS, LOSSY, OPERAND, RECIPE, Lossy
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization.canonical import Dequantize, Quantize, Recipe
from trtparity.lowering.quantization.recipes import ROUNDED_SCALE
from trtparity.quant import DEQUANTIZE, QUANTIZE
from trtparity.report import Difference


class _Diverged(Exception):
    def __init__(self, node: Node, difference: Difference) -> None:
        self.node, self.difference = node, difference


class NodeByNode:
    """`node` is always one of the compiled model's, and `own` its counterpart in the model's own graph."""

    def __init__(
        self, compiled: Compiled, inputs: Sequence[Any], before: Mapping[str, Any], body: Source | None = None
    ) -> None:
        self.evaluated: Call | None = None
        """The run's results, unless a node diverged."""
        self.divergence: Node | None = None
        self.difference: Difference | None = None
        self.errors: dict[str, float] = {}
        """What each node adds, as relative RMS, up to the first divergence."""
        self.overflow: Overflow | None = None
        self.choices = Choices()
        self.replayed = False
        """Whether the run went on with eager's codes at a tie."""
        self.branches: set[tuple[Node, int]] = set()
        """The branches that ran: the model's `cond`, and the position of the branch among its arguments."""
        self._compiled, self._inputs, self._source = compiled, inputs, body or compiled.source
        self._shadow = BodyShadow(body) if body else Shadow(self._source, inputs, before)
        decompositions = [] if body else find_decompositions(compiled.program, self._source)
        self.decomposed = DecomposedOps(self._source, decompositions, self._shadow.values)
        self._in_bodies: dict[Graph, NodeByNode | None] = {}
        self._before, self._convolutions = before, SharedConvolutions(self._source.steps)
        self._made_while_converting = {node for each in compiled.partitions for node in each.constants}
        self._operands: dict[Node, Tensor] = {}
        self._unread: dict[Node, int] = {}
        self._nan_codes: dict[Node, Tensor] = {}
        self._narrowed: dict[Node, Difference] = {}
        self._last_tuple: tuple[Node | None, Any] = None, None
        self._calls: dict[Node, Any] = {}
        """The arguments of each step in the segment at hand."""
        losses = filter(None, (own.meta.get(LOSSY) for own in self._source.steps))
        self._read_by_bounds: dict[str, Any] = dict.fromkeys(name for each in losses for name in each.reads)

    def run(self) -> NodeByNode:
        """Runs the compiled model and judges each node."""

        def tap(node: Node, value: Tensor) -> Tensor:
            with self._convolutions.off():
                return self._dispatch(node, value)

        try:
            with self._convolutions.on():
                self.evaluated = self._compiled.run(self._inputs, tap, self._before)
        except _Diverged as diverged:
            self.divergence, self.difference = diverged.node, diverged.difference
        return self

    def compare_output(self, where: str, own: Any, got: Any) -> Difference | None:
        """Finds an output that is not its node's value, or whose node the compiled model does not have."""
        if not isinstance(own, Node) or not isinstance(got, Tensor):
            return None
        segment = self._shadow.segment(own)
        wanted = segment.run(compute=self._eager) if segment.steps else segment.given[own]
        if not isinstance(wanted, Tensor) or identical(got, wanted):
            return None
        return (
            self._compare(where, segment, got, wanted)
            if segment.steps
            else compare_values(where, got, wanted)
        )

    def _dispatch(self, node: Node, value: Tensor) -> Tensor:
        """Each branch and each loop's body is followed on its own."""
        if node.graph not in self._in_bodies:
            body = self._source.body_of(node)
            self._in_bodies[node.graph] = NodeByNode(self._compiled, (), {}, body) if body else None
        if (inner := self._in_bodies[node.graph]) is None:
            return self._tap(node, value)
        inner.choices.exemptions = self.choices.exemptions
        value = inner._tap(node, value)
        self.replayed |= inner.replayed
        return value

    def _tap(self, node: Node, value: Tensor) -> Tensor:
        if isinstance(self._shadow, BodyShadow) and node.op == "placeholder" and OPERAND in node.meta:
            self._shadow.enter(self._source.nodes[node.meta[OPERAND]], value)
            self._last_tuple = None, None
        if node.name in self._read_by_bounds:
            self._read_by_bounds[node.name] = value
        if node.op != "placeholder" and isinstance(node.meta.get("val"), Tensor):
            operands = self._take_operands(node)
            if node.target is QUANTIZE and operands:
                value = self._checked_codes(node, Quantize.of(operands), value)
            self._check(node, value, operands)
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
        self.choices.note(node, flipped, "codes at a tie are one step from eager's")
        if op.format.is_integer and is_nan.any():
            self.choices.note(node, is_nan, "the integer code of a NaN is unspecified")
            self._nan_codes[node], codes = is_nan, codes.nan_to_num(op.qmin)
        if not flipped.any() and node not in self._nan_codes:
            return got
        self.replayed = True
        return codes.to(got.dtype)

    def _check(self, node: Node, value: Tensor, operands: Any) -> None:
        own = self._source.nodes.get(node.meta.get(EQUALS, ""))
        if own is None or not self._is_due(node, own):
            if node.target is DEQUANTIZE and operands and own is None:
                self._check_on_its_own(node, operands, value)
            return
        segment = self._shadow.segment(own)
        self._calls.clear()
        result = segment.run(compute=self._eager)
        wanted = result[0] if isinstance(result, tuple | list) else result  # a pooling without its indices
        if not isinstance(wanted, Tensor) or wanted.is_complex() != value.is_complex():
            return
        got = value.reshape(wanted.shape) if _differs_only_in_axes(node, value, wanted) else value
        if wanted.dtype == torch.bool and all(user.op == "output" for user in node.users):
            got = got.bool()  # as the engine does with its output
        if self.overflow is None and got.shape == wanted.shape:
            self.overflow = find_overflow(node, segment, got)
        self.errors[node.name] = 0.0
        if self._source.constants.is_known(own) and _can_stand_for(got, wanted):
            wanted = got  # or a weight that the compile has folded would be held twice
        elif not identical(got, wanted):
            self._judge(node, segment, got, wanted, operands)
            wanted = torch.empty_like(wanted).copy_(got)  # with eager's strides, which its views rely on
        self._follow(own, wanted)
        is_wider = precision_of(got) and precision_of(wanted) and got.itemsize > wanted.itemsize
        adopted = (wanted, *result[1:]) if isinstance(result, tuple | list) else wanted
        self._shadow.adopt(own, adopted, got if is_wider and adopted is wanted else None)

    def _is_due(self, node: Node, own: Node) -> bool:
        """A tensor that a converter made from a static shape shows up early, and is judged in its users."""
        is_early = node in self._made_while_converting and not self._source.constants.is_known(own)
        return self._shadow.awaits(own) and not is_early

    def _eager(self, own: Node, args: Any, kwargs: Any) -> Any:
        last, value = self._last_tuple
        if own is not last:  # an op with many results runs once, not once for each
            with self._convolutions.on() if is_convolution(own) else nullcontext():
                value = self._source.compute(own, args, kwargs)
        if any(user.target is operator.getitem for user in own.users):
            self._last_tuple = own, value
        self._calls[own] = args, kwargs
        self.decomposed.see(own, value)
        if own.target is COND:
            self.branches.add((own, 1 if args[0] else 2))
        self._follow(own, value)
        return value

    def _follow(self, own: Node, value: Any) -> None:
        is_computed = isinstance(value, Tensor) and not self._source.constants.is_known(own)
        if is_computed and (is_discontinuous(own, value) or own in self.choices.losses or LOSSY in own.meta):
            self.choices.values[own] = value

    def _judge(self, node: Node, segment: Segment, got: Tensor, wanted: Tensor, operands: Any) -> None:
        if not (difference := compare_shapes(_where(node), got, wanted)):
            self.errors[node.name] = distance(got, wanted)
            if node.target is DEQUANTIZE and operands and wanted.dtype != torch.float64:
                difference = self._compare_dequantized(node, operands, got, wanted)
            elif node.target is not QUANTIZE or node not in self._nan_codes:
                difference = self._compare(_where(node), segment, got, wanted)
        if difference:
            # A layer computes in the type that it is given, so blame the node that made too narrow a one.
            makers = [each for each in node.all_input_nodes if each in self._narrowed]
            maker = next((each for each in makers if self._narrowed[each].got == str(got.dtype)), None)
            if maker and difference.total and not _can_represent(got.dtype, wanted):
                raise _Diverged(maker, self._narrowed[maker])
            raise _Diverged(node, difference)
        if got.itemsize < wanted.itemsize and wanted.dtype != torch.float64:
            names = {"got": str(got.dtype), "wanted": str(wanted.dtype)}
            self._narrowed[node] = Difference(_where(node), "dtypes must match", **names)  # type: ignore[arg-type]

    def _compare(self, where: str, segment: Segment, got: Tensor, wanted: Tensor) -> Difference | None:
        own, maker = segment.steps[-1], (segment.computed or segment.steps)[-1]
        selection = Selection.of(own)
        if selection and not selection.is_stable and (selection.is_indices or selection.is_unordered):
            return selection.compare(where, self._calls[selection.node][0][0], got, wanted)
        bound: Any = 0.0
        if loss := maker.meta.get(LOSSY):
            self.choices.note(maker, ~same(widened(got), widened(wanted)), loss.reason)
            known, bound = self._declared(loss, segment, maker, wanted)
            self.choices.losses[own] = bound + abs(known)
            got = got.float() - known if isinstance(known, Tensor) else got
            if loss.is_total:
                return compare_within(where, loss.reason, got, wanted, segment.exact(), bound)
            if bound.isinf().any():
                got = torch.where(bound.isinf(), wanted, got)
                bound = bound[..., None] if wanted.is_complex() else bound
        is_whole = segment.computed == [maker] and is_whole_step(maker, wanted)
        if is_whole and not loss and not segment.unrounded and wanted.dtype != torch.float64:
            got, wanted = widened(got), widened(wanted)
            return locate(where, "whole numbers must match exactly", got, wanted, ~same(got, wanted))
        if precision_of(wanted) and (loss or not is_cast_or_copy(segment, wanted)):
            if not loss and (doubtful := explained_by_rounding(got, wanted, segment)):
                if far := _farthest_beyond_tolerance(*doubtful):
                    self.choices.losses.setdefault(own, far)
                return None
            if is_near_eager(got, wanted, segment, bound):
                return None
            self.choices.losses.setdefault(own, _farthest_beyond_tolerance(got, wanted))
            constants = set(filter(self._source.constants.is_known, segment.given))
            return compare_floats(where, got, wanted, segment, constants, bound)
        if segment.unrounded or (got.dtype, wanted.dtype) == (torch.float32, torch.float64):
            wanted = segment.exact().to(got.dtype) if precision_of(wanted) else segment.exact()
        if not precision_of(wanted):
            return compare_values(where, got, wanted)
        got, wanted = widened(got), widened(wanted)
        return locate(where, "a cast or a copy must be exact", got, wanted, ~same(got, wanted))

    def _declared(self, loss: Lossy, segment: Segment, maker: Any, wanted: Tensor) -> tuple[Any, Tensor]:
        """The known error and the bound on the rest, for each element of the segment's result."""
        later: list[Any] = segment.steps[segment.steps.index(maker) + 1 :]
        views = [each for each in later if each.target is not operator.getitem]
        result = self._source.compute(maker, *self._calls[maker]) if views else wanted
        result = result[0] if isinstance(result, tuple | list) else result
        declared = loss.bound(*self._calls[maker], result, *map(self._read_by_bounds.get, loss.reads))
        known, bound = declared if isinstance(declared, tuple) else (0, declared)

        def viewed(field: Tensor) -> Tensor:
            if not views or not field.dim():
                return field
            values = {maker: torch.empty_like(result, dtype=field.dtype).copy_(field)}
            for each in later:
                args, kwargs = self._calls[each]
                if (x := values.get(each.all_input_nodes[0])) is not None:
                    values[each] = each.target(x, *args[1:], **kwargs) if each in views else x
            return values[segment.steps[-1]]

        return viewed(known) if isinstance(known, Tensor) else known, viewed(torch.as_tensor(bound))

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
        for view in views:
            if is_nan is None:
                break
            target: Any = view.target
            is_nan = target(is_nan, *view.args[1:]) if len(view.all_input_nodes) == 1 else torch.tensor(True)
        loss = ROUNDED_SCALE if self._compiled.settings.truncate_double else node.meta.get(LOSSY)
        if loss:
            counts = (torch.count_nonzero(~same(*map(widened, each))) for each in slices_of(got, wanted))
            self.choices.note(node, torch.stack(list(counts)), loss.reason)
        return compare_dequantized(_where(node), Dequantize.of(operands), got, wanted, loss, is_nan)


def _where(node: Node) -> str:
    return f'node "{node.name}"'


def _differs_only_in_axes(node: Node, got: Tensor, wanted: Tensor) -> bool:
    """Torch-TensorRT gives scalars an axis, and lowering runs some pointwise steps on a matrix of rows."""
    if wanted.dim() > 2 and node.meta["val"].dim() == 2:
        return got.shape == (wanted.shape[:-1].numel(), wanted.shape[-1])
    return got.numel() == wanted.numel() and min(got.dim(), wanted.dim()) == 0


def _farthest_beyond_tolerance(got: Tensor, wanted: Tensor) -> Tensor:
    far = gap(widened(got), widened(wanted)).where(beyond_tolerance(got, wanted), 0)
    return far.max() if far.numel() else far.sum()


def _can_stand_for(got: Tensor, wanted: Tensor) -> bool:
    if got.numel() < LARGE or got.layout != torch.strided or wanted.layout != torch.strided:
        return False
    layouts = [(x.stride(), x.storage_offset(), x.untyped_storage().nbytes()) for x in (got, wanted)]
    return layouts[0] == layouts[1] and have_same_bits(got, wanted)


def _can_represent(dtype: torch.dtype, values: Tensor) -> bool:
    return bool(same(widened(values.to(dtype)), widened(values)).all())
