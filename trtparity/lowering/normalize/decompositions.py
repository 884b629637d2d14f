"""Decompositions for the ops that Torch-TensorRT decomposes wrongly, or not at all."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._export.utils import _get_decomp_for_cia
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.traceback import get_current_meta
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from trtparity.graph.attention import sees_a_key
from trtparity.graph.nodes import is_integral
from trtparity.graph.positions import first_position, positions
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.rewriter.decomposition_table import decomposition, keep_whole

aten = torch.ops.aten

_RECURRENT = (
    *(aten.rnn_tanh.input, aten.rnn_relu.input, aten.gru.input, aten.lstm.input),
    *(aten.rnn_tanh_cell.default, aten.rnn_relu_cell.default, aten.gru_cell.default, aten.lstm_cell.default),
)

# For their repairs. Newer releases of Torch-TensorRT keep `slice_scatter` whole themselves.
keep_whole(
    aten.scatter_add.default, aten.scatter_reduce.two, aten._log_softmax.default, aten.slice_scatter.default
)


@decomposition(aten.select_scatter.default)
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    """Torch-TensorRT's decomposition makes an empty slice for index -1.

    This one keeps the `slice_scatter`, by which a later pass recognises a KV cache.
    """
    if is_dynamic(index) and free_unbacked_symbols(index):  # read from a tensor, so its sign is unknown
        is_chosen = positions(x, dim) == first_position(x, dim, index)
        return torch.where(is_chosen, source.unsqueeze(dim).to(x.dtype), x)
    start = index + x.shape[dim] if index < 0 else index
    return torch.slice_scatter(x, source.unsqueeze(dim), dim, start, start + 1, 1)


@decomposition(torch.ops.prims.var.default)
def _var(x: Tensor, dims: list[int] | None, correction: float | None = 1, **_: Any) -> Tensor:
    """Torch-TensorRT's decomposition divides by the example's count, and raises where eager gives NaN."""
    dims = dims or list(range(x.dim()))
    correction = 1 if correction is None else correction
    deviations = x - x.mean(dims, keepdim=True)
    sizes = x.shape or (1,)  # a 0-d tensor takes the axes 0 and -1
    count = math.prod(sizes[dim] for dim in dims) - (correction if correction % 1 else int(correction))
    return (deviations * deviations).sum(dims) / (max(count, 0) if isinstance(count, int | float) else count)


@decomposition(aten.linspace.default)
def _linspace(start: Any, end: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For an integer result, eager truncates the ends first."""
    if is_integral(kwargs.get("dtype")):
        start, end = (int(each) if isinstance(each, float) else each for each in (start, end))
    return torch._decomp.decomposition_table[aten.linspace.default](start, end, *args, **kwargs)


@decomposition(aten.empty_strided.default)
def _empty_strided(sizes: list[Any], strides: list[Any], **options: Any) -> Tensor:
    """Torch-TensorRT's decomposition drops the dtype, and leaves no room for gaps between the elements."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.zeros([torch.sym_max(span, 0)], **options).as_strided(sizes, strides)


@decomposition(aten.complex.default)
def _complex(real: Tensor, imaginary: Tensor) -> Any:
    """Torch-TensorRT stacks the two parts, and does not broadcast them."""
    if str(real.shape) == str(imaginary.shape):
        return NotImplemented
    return torch.complex(*torch.broadcast_tensors(real, imaginary))


@decomposition(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """Torch-TensorRT has no decomposition, and PyTorch's gives the loss of a single sample an axis."""
    decompose = torch._decomp.decomposition_table[aten.multilabel_margin_loss_forward.default]
    loss, is_target = decompose(x, target, reduction)
    return loss if x.dim() > 1 else loss.reshape(()), is_target


@decomposition(aten.nll_loss2d_forward.default)
def _nll_loss2d(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Torch-TensorRT has no decomposition for it."""
    return torch._decomp.decomposition_table[aten.nll_loss2d_forward.default](*args, **kwargs)


@decomposition(aten.unfold.default)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """PyTorch's decomposition uses strides, which need an index for each element at a dynamic size."""
    if not is_dynamic(*x.shape):
        return torch._decomp.decomposition_table[aten.unfold.default](x, dim, size, step)
    dim, count = dim % x.dim(), (x.shape[dim] - size) // step + 1
    places = torch.arange(count, device=x.device)[:, None] * step + torch.arange(size, device=x.device)
    return x.index_select(dim, places.flatten()).unflatten(dim, places.shape).movedim(dim + 1, -1)


def _fold_axis(x: Tensor, size: Any, kernel: int, dilation: int, padding: int, stride: int) -> Tensor:
    """Sums the last two axes, a kernel's offsets and the windows, into one of `size` elements."""
    count, places = x.shape[-1], torch.arange(size, device=x.device) + padding
    windows = places // stride - torch.arange((kernel - 1) * dilation // stride + 1, device=x.device)[:, None]
    offsets = (places - windows * stride) // dilation
    is_hit = (
        (offsets * dilation + windows * stride == places)
        & (offsets < kernel)
        & (windows >= 0)
        & (windows < count)
    )
    taken = x.flatten(-2).index_select(-1, ((offsets * count + windows) * is_hit).flatten())
    return torch.where(is_hit, taken.unflatten(-1, is_hit.shape), 0).sum(-2)


@decomposition(aten.col2im.default)
def _fold(x: Tensor, *options: list[Any]) -> Tensor:
    """PyTorch's decomposition is an accumulating scatter, for which TensorRT has no layer."""
    rows, columns = zip(*options, strict=True)
    counts = [
        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, dilation, padding, stride in (rows, columns)
    ]
    windows = x.unflatten(-1, counts).unflatten(-3, (-1, rows[1], columns[1])).transpose(-3, -2)
    windows = windows.to(torch.promote_types(x.dtype, torch.float32))
    return _fold_axis(_fold_axis(windows, *columns).movedim(-1, -3), *rows).mT.to(x.dtype).contiguous()


@decomposition(*(getattr(aten, f"_upsample_nearest_exact{rank}d").vec for rank in (1, 2, 3)))
def _nearest_exact(x: Tensor, sizes: list[Any] | None, factors: list[float] | None) -> Tensor:
    """PyTorch's decomposition computes the step from the two sizes, which rounds differently in float32."""
    for axis, length in enumerate(upsample_compute_output_size(x.shape, sizes, factors), 2):
        zero = torch.zeros((), device=x.device)
        step = 1 / factors[axis - 2] if factors else (zero + x.shape[axis]) / (zero + length)
        places = (torch.arange(length, device=x.device) + 0.5) * step
        x = x.index_select(axis, places.long().clamp(max=x.shape[axis] - 1))
    return x


def _fused_rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    """Only CUDA has the op. Torch-TensorRT squares in 16 bits, and has another default for `eps`."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale if weight is None else wide * scale * weight).to(x.dtype), scale


if hasattr(aten, "_fused_rms_norm"):  # older releases of PyTorch lack the op
    decomposition(aten._fused_rms_norm.default)(_fused_rms_norm)


@decomposition(aten.instance_norm.default)
def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    """Torch-TensorRT's decomposition drops the update of the running statistics."""
    uses_input, momentum, eps, _ = options
    if not uses_input:
        return torch.nn.functional.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    if mean is not None:
        axes = list(range(2, x.dim()))
        for running, new in ((mean, x.float().mean(axes)), (variance, x.float().var(axes))):
            running.copy_(running * (1 - momentum) + new.mean(0) * momentum)
    if not is_dynamic(x.shape[1]):
        return torch.nn.functional.group_norm(x, x.shape[1], weight, bias, eps)
    # The number of groups cannot be dynamic.
    axes, by_channel = list(range(2, x.dim())), (..., *[None] * (x.dim() - 2))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    deviations = wide - wide.mean(axes, keepdim=True)
    result = deviations * ((deviations * deviations).mean(axes, keepdim=True) + eps).rsqrt()
    result = result if weight is None else result * weight[by_channel]
    return (result if bias is None else result + bias[by_channel]).to(x.dtype)


def _in_the_exported_types(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """Autocast narrows the matmuls inside a recurrent op, and no longer does once the op is decomposed."""

    def decompose_and_cast(*args: Any, **kwargs: Any) -> Any:
        exported = tree_leaves(get_current_meta().get("val"))  # `torch.compile` exports nothing
        results, spec = tree_flatten(decompose(*args, **kwargs))
        if len(exported) == len(results) and all(isinstance(each, Tensor) for each in exported):
            results = [x.to(like.dtype) for x, like in zip(results, exported, strict=True)]
        return tree_unflatten(results, spec)

    return decompose_and_cast


for _op in _RECURRENT:
    decomposition(_op)(_in_the_exported_types(_get_decomp_for_cia(_op)))


def decompose_attention(
    stock: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Torch-TensorRT's decomposition gives NaN for a fully masked query, and adds masks in 16 bits."""
    dtype = query.dtype
    if attn_mask is not None and attn_mask.is_floating_point():
        query, key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value))
    result = stock(query, key, value, attn_mask, *args, **kwargs).to(dtype)
    return result if attn_mask is None else torch.where(sees_a_key(attn_mask), result, 0.0)
