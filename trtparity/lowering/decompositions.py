"""What takes the place of those decompositions of Torch-TensorRT's that are wrong."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trtparity.graph.nodes import is_integral
from trtparity.lowering.repairs.attention import sees_a_key
from trtparity.lowering.sizes import is_dynamic

aten = torch.ops.aten


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    """Torch-TensorRT's ends the slice of index -1 at 0. A KV cache is recognised by its `slice_scatter`."""
    start = index + x.shape[dim] if index < 0 else index
    return torch.slice_scatter(x, source.unsqueeze(dim), dim, start, start + 1, 1)


def _var(x: Tensor, dims: list[int] | None, correction: float | None = 1, **_: Any) -> Tensor:
    """Torch-TensorRT's fixes the count at the example's, and raises where eager gives NaN."""
    dims = dims or list(range(x.dim()))
    correction = 1 if correction is None else correction
    deviations = x - x.mean(dims, keepdim=True)
    count = math.prod(x.shape[dim] for dim in dims) - (correction if correction % 1 else int(correction))
    return (deviations * deviations).sum(dims) / (max(count, 0) if isinstance(count, int | float) else count)


def _linspace(start: Any, end: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For an integer result, eager truncates the ends first."""
    if is_integral(kwargs.get("dtype")):
        start, end = (int(each) if isinstance(each, float) else each for each in (start, end))
    return torch._decomp.decomposition_table[aten.linspace.default](start, end, *args, **kwargs)


def _complex(real: Tensor, imaginary: Tensor) -> Any:
    """Torch-TensorRT stacks the two parts, and does not broadcast them."""
    if str(real.shape) == str(imaginary.shape):
        return NotImplemented
    return torch.complex(*torch.broadcast_tensors(real, imaginary))


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    """PyTorch's does not cast the value."""
    return torch._decomp.decomposition_table[aten.index_fill.int_Tensor](x, dim, index, value.to(x.dtype))


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """PyTorch's goes by strides, which take an index for each element at a dynamic size."""
    if not is_dynamic(*x.shape):
        return torch._decomp.decomposition_table[aten.unfold.default](x, dim, size, step)
    dim, count = dim % x.dim(), (x.shape[dim] - size) // step + 1
    places = torch.arange(count, device=x.device)[:, None] * step + torch.arange(size, device=x.device)
    return x.index_select(dim, places.flatten()).unflatten(dim, places.shape).movedim(dim + 1, -1)


def decompose_attention(
    stock: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Torch-TensorRT's gives NaN for a query that sees no key."""
    result = stock(query, key, value, attn_mask, *args, **kwargs)
    return result if attn_mask is None else torch.where(sees_a_key(attn_mask), result, 0.0)


DECOMPOSITIONS = {
    aten.complex.default: _complex,
    aten.index_fill.int_Tensor: _index_fill,
    aten.linspace.default: _linspace,
    aten.select_scatter.default: _select_scatter,
    aten.unfold.default: _unfold,
    torch.ops.prims.var.default: _var,
    # These stay whole, for a stand-in.
    **dict.fromkeys((aten.scatter_add.default, aten.scatter_reduce.two, aten._log_softmax.default)),
    aten.slice_scatter.default: None,  # newer releases keep it whole themselves
}
