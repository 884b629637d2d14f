"""A layer's weight as codes, scales and offsets, whatever ops lie between its dequantize and the layer."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from trtparity.graph.constants import Constants
from trtparity.graph.nodes import dtype_of, value_of
from trtparity.graph.views import REARRANGEMENTS, TRANSPOSES, VIEWS
from trtparity.lowering.quantization.canonical import Dequantize
from trtparity.lowering.quantization.patterns.recognition import coarsest
from trtparity.quant import DEQUANTIZE, Format
from trtparity.quant.blocks import in_blocks, spread, varying_axes
from trtparity.quant.ops import product_dtype
from trtparity.quant.packing import pack, unpack
from trtparity.quant.slices import parameter_rows, row_slices

aten = torch.ops.aten

_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_SHIFTS = (aten.add.Tensor, aten.sub.Tensor)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class NarrowWeight(NamedTuple):
    """`codes * scale + offset`. The last two have the rank of the codes, and vary by block."""

    source: Node
    """Its dequantize, or the first of them."""
    format: Format
    codes: Tensor
    scale: Tensor
    offset: Tensor | None
    roundings: frozenset[torch.dtype]
    """The types that eager rounds it to on the way."""
    is_plain: bool
    """Eager computes nothing but `codes * scale`, in the scale's dtype."""
    order: Tensor | None = None
    """Where each line of the codes stands in the weight, if elsewhere. Of their rank; one axis is long."""

    def transposed(self, transpose: Callable[[Tensor], Tensor]) -> NarrowWeight:
        offset, order = (None if each is None else transpose(each) for each in (self.offset, self.order))
        return self._replace(
            codes=transpose(self.codes), scale=transpose(self.scale), offset=offset, order=order
        )

    def as_matrix(self) -> NarrowWeight:
        """Without the leading axes of a batch of one."""
        return self.transposed(lambda each: each.flatten(end_dim=-2))

    def offsets(self) -> Tensor:
        return self.scale.new_zeros([1] * self.codes.dim()).float() if self.offset is None else self.offset

    @property
    def has_offsets(self) -> bool:
        return self.offset is not None and bool(self.offset.any())

    def with_zero_points(self, dtype: torch.dtype) -> Dequantize:
        """As one dequantize, whose codes are in their own order."""
        zero_point = -_combined(torch.div, self.offsets(), self.scale)
        whole = zero_point.round()
        zero_point = whole.where((zero_point - whole).abs() <= 1e-6 * whole.abs(), zero_point)
        scale = spread(self.scale, zero_point.shape).expand(zero_point.shape)
        scale = scale.to(dtype) if torch.equal(scale.to(dtype).to(scale.dtype), scale) else scale
        codes = self.codes.contiguous()
        codes = pack(codes, self.format) if self.format.bits == 4 and codes.shape[-1] % 2 == 0 else codes
        return Dequantize(codes, scale.contiguous(), zero_point.contiguous(), self.format, dtype, False)

    def in_slices(self) -> Iterator[tuple[slice, NarrowWeight]]:
        """A few rows at a time, so that it is never whole in fp32. Its `order` must be of the columns."""
        height = len(self.codes)
        for rows in row_slices(height, self.codes.numel(), fewest=1):
            scale, offset = (parameter_rows(each, height, rows) for each in (self.scale, self.offset))
            yield rows, self._replace(codes=self.codes[rows], scale=scale, offset=offset)

    def values(self) -> Tensor:
        """In fp32, and in the order of the codes."""
        return in_blocks(
            torch.add, in_blocks(torch.mul, self.codes.float(), self.scale.float()), self.offsets()
        )


def narrow_weight(constants: Constants, node: Any) -> NarrowWeight | None:
    """None unless the node is such a weight."""
    if not constants.is_known(node) or constants.is_foldable(node) or dtype_of(node) is None:
        return None
    weight = _dequantized(constants, node) if node.target is DEQUANTIZE else _derived(constants, node)
    if weight is None or not value_of(node).is_floating_point():
        return None
    return weight._replace(roundings=weight.roundings | {value_of(node).dtype})


def _dequantized(constants: Constants, node: Node) -> NarrowWeight | None:
    op = Dequantize.of(node.args)
    if not constants.is_foldable(op.codes) or not value_of(node).numel():
        return None
    codes, scale = constants.value(op.codes), constants.value(op.scale)
    codes = unpack(codes, op.format) if op.format.is_packed(codes.dtype) else codes.contiguous()
    product = product_dtype(scale.dtype)
    scale = scale.to(codes.device, product)
    is_plain = not op.divide and op.zero_point is None and product != torch.float64
    if not is_plain:
        scale = (1 / scale.double() if op.divide else scale).float()
    offset = None if op.zero_point is None else -_combined(torch.mul, constants.value(op.zero_point), scale)
    return NarrowWeight(node, op.format, codes, scale, offset, frozenset([product]), is_plain)


def _derived(constants: Constants, node: Any) -> NarrowWeight | None:
    if node.target is aten.cat.default:
        parts = [narrow_weight(constants, each) for each in node.args[0]]
        return _moved(lambda *tensors: node.target(tensors, *node.args[1:], **node.kwargs), parts)
    if node.target is operator.getitem and (split := node.args[0]).target in _SPLITS:
        whole = narrow_weight(constants, split.args[0])
        return _moved(lambda x: split.target(x, *split.args[1:], **split.kwargs)[node.args[1]], [whole])
    if node.target in (*_SCALINGS, *_SHIFTS):
        return _with_arithmetic(constants, node)
    if node.target is aten.index_select.default:
        return _reordered(constants, *node.args)
    if node.target is aten.index.Tensor:
        axes = [(axis, index) for axis, index in enumerate(node.args[1]) if index is not None]
        return _reordered(constants, node.args[0], *axes[0]) if len(axes) == 1 else None
    if node.target is aten._to_copy.default:
        return narrow_weight(constants, node.args[0])
    if node.target not in VIEWS or (weight := narrow_weight(constants, node.args[0])) is None:
        return None

    def view(x: Tensor) -> Tensor:
        return node.target(x, *map_arg(node.args[1:], constants.value), **node.kwargs)

    if node.target in TRANSPOSES:
        return weight.transposed(view)
    old, new = weight.codes.shape, value_of(node).shape
    if (
        weight.order is not None
        and node.target in REARRANGEMENTS
        and _sizes_other_than_1(old) == _sizes_other_than_1(new)
    ):

        def with_new_axes(x: Tensor) -> Tensor:
            sizes = (size for size, whole in zip(x.shape, old, strict=True) if whole != 1)
            return x.reshape([1 if whole == 1 else next(sizes) for whole in new])

        return weight.transposed(with_new_axes)
    return _moved(lambda x: view(x.contiguous()), [weight])


def _sizes_other_than_1(shape: torch.Size) -> list[str]:
    return [size for size in map(str, shape) if size != "1"]


def _reordered(constants: Constants, source: Node, axis: int, index: Node) -> NarrowWeight | None:
    weight = narrow_weight(constants, source) if constants.is_foldable(index) else None
    if weight is None or weight.order is not None or value_of(index).dim() != 1:
        return None
    taken, order = constants.value(index).to(weight.codes.device).sort()
    if not torch.equal(taken, torch.arange(weight.codes.shape[axis]).to(taken)):
        return None
    return weight._replace(order=order.reshape(-1, *[1] * (weight.codes.dim() - 1)).movedim(0, axis))


def _moved(move: Callable[..., Tensor], weights: list[NarrowWeight | None]) -> NarrowWeight | None:
    """Each element takes its scale along, and the blocks are found again afterwards."""
    parts = [each for each in weights if each is not None]
    if len(parts) < len(weights) or len({each.format for each in parts}) > 1:
        return None
    if any(each.order is not None for each in parts):
        return None
    if not (codes := move(*(each.codes for each in parts))).numel():
        return None

    def moved(parameter: Callable[[NarrowWeight], Tensor]) -> Tensor:
        return coarsest(move(*(spread(parameter(p), p.codes.shape).expand(p.codes.shape) for p in parts)))

    return parts[0]._replace(
        codes=codes,
        scale=moved(lambda each: each.scale),
        offset=moved(NarrowWeight.offsets) if any(each.offset is not None for each in parts) else None,
        roundings=frozenset().union(*(each.roundings for each in parts)),
        is_plain=all(each.is_plain and each.scale.dtype == parts[0].scale.dtype for each in parts),
    )


def _with_arithmetic(constants: Constants, node: Any) -> NarrowWeight | None:
    first, second = node.args
    if node.target in (aten.mul.Tensor, aten.add.Tensor) and constants.is_foldable(first):
        first, second = second, first
    if node.kwargs or (isinstance(second, Node) and not constants.is_foldable(second)):
        return None
    weight = narrow_weight(constants, first)
    if weight is None or weight.codes.shape != value_of(node).shape:
        return None
    other = torch.as_tensor(map_arg(second, constants.value), device=weight.codes.device)
    other = other.reshape([1] * (weight.codes.dim() - other.dim()) + [*other.shape])
    if weight.order is not None:
        for axis in set(varying_axes(weight.order.shape)) & set(varying_axes(other.shape)):
            other = other.index_select(axis, weight.order.flatten())
    other = coarsest(other)
    weight = weight._replace(is_plain=False)
    if node.target in _SHIFTS:
        return weight._replace(offset=_combined(node.target, weight.offsets(), other))
    offset = None if weight.offset is None else _combined(node.target, weight.offset, other)
    return weight._replace(scale=_combined(node.target, weight.scale, other), offset=offset)


def _combined(operation: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Applies `operation` to two parameters whose blocks may differ."""
    shape = torch.tensor(a.shape).lcm(torch.tensor(b.shape)).tolist()
    return operation(spread(a.float(), shape), spread(b.float().to(a.device), shape))
