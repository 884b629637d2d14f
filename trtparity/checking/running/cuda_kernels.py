"""Makes eager on the CPU compute in 16 bits as CUDA does: it sums in fp32, and rounds once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trtparity.graph.dispatch import EagerMode
from trtparity.quant import HALVES
from trtparity.quant.slices import MOST_ELEMENTS, row_slices

aten = torch.ops.aten

_RIGHT_FACTORS = {
    **dict.fromkeys([aten.mm.default, aten.bmm.default, aten.matmul.default, aten.linear.default], 1),
    **dict.fromkeys([aten.addmm.default, aten.baddbmm.default], 2),
}
"""Each matmul, and which argument is its right factor. The left one comes just before."""

_SLOW = ("convolution", "_convolution", "_scaled_dot_product_flash_attention_for_cpu")
_ROUND_THEIR_SUMS = (
    *("_log_softmax", "_softmax", "prod", "_adaptive_avg_pool3d", "col2im", "grid_sampler_2d"),
    *("grid_sampler_3d", "nll_loss_forward", "nll_loss2d_forward"),
    *("_embedding_bag", "_embedding_bag_forward_only"),
)
_MISSING = ("avg_pool3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
_WIDENED = {getattr(aten, name) for name in (*_SLOW, *_ROUND_THEIR_SUMS, *_MISSING)}
"""The other ops whose 16-bit kernels for the CPU are unlike CUDA's."""


def is_half(value: Any) -> bool:
    return _is_plain(value) and value.dtype in HALVES


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested


def is_large_matmul(op: Any, args: Any) -> bool:
    """Whether `matmul_in` takes it in several slices."""
    at = _RIGHT_FACTORS.get(op, 0)
    factors = args[at - 1 : at + 1] if at else ()
    are_matrices = len(factors) == 2 and all(_is_plain(each) and each.dim() > 1 for each in factors)
    return are_matrices and max(each.numel() for each in factors) > MOST_ELEMENTS


def matmul_in(dtype: torch.dtype, op: Any, args: Any, kwargs: Any, result_dtype: torch.dtype) -> Tensor:
    """Computes in `dtype`, to which the larger factor is widened only a slice at a time."""
    at = _RIGHT_FACTORS[op]
    if args[at].numel() >= args[at - 1].numel():
        axis, factor_axis = -1, -2 if op is aten.linear.default else -1
    else:
        at, axis, factor_axis = at - 1, -2, -2
    factor, size = args[at], args[at].shape[factor_axis]
    other = at - 1 if axis == -1 else at + 1
    given = [x.to(dtype) if isinstance(x, Tensor) and index != at else x for index, x in enumerate(args)]
    parts = []
    for rows in row_slices(size, factor.numel()):
        sliced, count = list(given), rows.stop - rows.start
        sliced[at] = factor.narrow(factor_axis, rows.start, count).to(dtype)
        for index, bias in enumerate(given):
            is_bias = index not in (at, other) and isinstance(bias, Tensor)
            if is_bias and bias.dim() >= -axis and bias.shape[axis] != 1:
                sliced[index] = bias.narrow(axis, rows.start, count)
        parts.append(op(*sliced, **kwargs).to(result_dtype))
    return torch.cat(parts, axis)


class CudaKernels(EagerMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._to_copy.default and _is_large_cast_of_codes(args[0], kwargs):
            return _cast_through_float32(args[0], kwargs["dtype"])
        is_listed = op in _RIGHT_FACTORS or getattr(op, "overloadpacket", None) in _WIDENED
        if types or not is_listed or not _computes_in_16_bits(op, args, kwargs):
            return op(*args, **kwargs)
        dtype = args[0].dtype
        if is_large_matmul(op, args):
            return matmul_in(torch.float32, op, args, kwargs, dtype)
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.float() if is_half(x) else x, (args, kwargs))
        result = op(*args, **kwargs)
        if op.overloadpacket is aten._scaled_dot_product_flash_attention_for_cpu:
            return result[0].to(dtype), result[1]
        return pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, result)


def _computes_in_16_bits(op: Any, args: Any, kwargs: Any) -> bool:
    """Mixed types are left for the op to refuse."""
    floats = [each for each in args if isinstance(each, Tensor) and each.is_floating_point()]
    is_uniform = is_half(args[0]) and all(is_half(each) and each.dtype == args[0].dtype for each in floats)
    return is_uniform and not op._schema.is_mutable and kwargs.get("dtype") is None


def _is_large_cast_of_codes(x: Tensor, kwargs: Any) -> bool:
    is_codes = _is_plain(x) and x.dtype in (torch.int8, torch.uint8) and x.is_contiguous()
    return is_codes and x.numel() > MOST_ELEMENTS and kwargs.keys() == {"dtype"} and kwargs["dtype"] in HALVES


def _cast_through_float32(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The same values in a third of the time. Eager does this to each quantized weight in each call."""
    result = torch.empty_like(codes, dtype=dtype)
    for rows in row_slices(codes.numel(), codes.numel()):
        result.view(-1)[rows] = codes.view(-1)[rows].float()
    return result
