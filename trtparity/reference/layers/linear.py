"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from ..dtypes import TORCH_DTYPES, widen
from ..registry import known, layer
from ..slices import MOST_ELEMENTS, in_slices


@layer("MATRIX_MULTIPLY")
def matrix_multiply(layer: Any, a: Tensor, b: Tensor) -> Tensor:
    left, right = (known(op, "NONE", "TRANSPOSE", "VECTOR") for op in (layer.op0, layer.op1))
    a, b = as_matrix(a, left, vector_axis=-2), as_matrix(b, right, vector_axis=-1)
    if a.ndim != b.ndim:
        raise ValueError(f"its operands differ in rank: {tuple(a.shape)} and {tuple(b.shape)}")
    if all(size == 1 for size in b.shape[:-2]):  # one large product is faster than a batch of small ones
        b = b.reshape(b.shape[-2:])
    product = multiplied(a, b, TORCH_DTYPES[layer.get_output(0).dtype.name])
    if left == "VECTOR":
        product = product.squeeze(-2)
    return product.squeeze(-1) if right == "VECTOR" else product


def multiplied(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """The larger factor is widened a slice at a time."""
    wide = torch.float64 if torch.float64 in (a.dtype, b.dtype) else widen(a.new_empty(0)).dtype
    larger = b if b.numel() >= a.numel() else a
    if larger.dtype == wide or larger.numel() <= MOST_ELEMENTS or a.shape[-1] != b.shape[-2]:
        return a.to(wide) @ b.to(wide)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    product = larger.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=dtype)
    if larger is b:
        a = a.to(wide)
        return in_slices(product, -1, b.numel(), lambda columns: a @ b[..., columns].to(wide))
    b = b.to(wide)
    return in_slices(product, -2, a.numel(), lambda rows: a[..., rows, :].to(wide) @ b)


def as_matrix(x: Tensor, operation: str, vector_axis: int) -> Tensor:
    if operation == "VECTOR":
        return x.unsqueeze(vector_axis)
    return x.mT if operation == "TRANSPOSE" else x


@layer("EINSUM")
def einsum(layer: Any, *operands: Tensor) -> Tensor:
    return torch.einsum(layer.equation, *map(widen, operands))
