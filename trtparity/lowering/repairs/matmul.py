"""Matrix and vector products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, is_integral, packet, value_of
from trtparity.graph.sizes import largest
from trtparity.lowering.repairs import operands
from trtparity.lowering.repairs.operands import wrapped
from trtparity.lowering.repairs.shared import (
    formula,
    is_split_after_a_bias,
    unsqueeze_bias,
    use_pytorchs_decomposition,
)
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_MOST_PRODUCTS = 2**24
"""The builder need not fuse the products with their sum, and each takes 8 bytes."""


def _scales_a_term(node: Node) -> bool:
    is_scaled = node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("beta", 1) not in (0, 1)
    return is_scaled and dtype_of(node) == torch.float16


@node_repair(aten.addmm, when=_scales_a_term)
def addmm_in_float32(node: Node, /, *args: Any, **kwargs: Any) -> Tensor:
    """Torch-TensorRT rounds the product to fp16 before it applies `alpha`, so it can overflow."""
    return operands.call_in(torch.float32, node, args, kwargs).half()


@node_repair(
    aten.mm,
    aten.bmm,
    aten.mv,
    aten.dot,
    aten.matmul,
    aten.addmm,
    aten.linear,
    when=lambda node: is_integral(dtype_of(node)),
)
def integer_matmul_as_sum(node: Node, /, *args: Any, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """TensorRT's matrix multiply layer does not take integers."""
    if packet(node) is aten.addmm:
        bias, a, b = args
    else:
        a, b, bias = args[0], args[1], args[2] if len(args) > 2 else None
    if packet(node) is aten.linear:
        b = b.t()
    if largest(value_of(node).numel()) * largest(a.shape[-1]) > _MOST_PRODUCTS:
        raise Refusal(
            "TensorRT has no integer matmul, and this one is too large to expand; cast to a float type"
        )
    a, b = a.long(), b.long()
    if b.dim() == 1:
        result = (a * b).sum(-1)
    else:
        result = (a.unsqueeze(-1) * (b if a.dim() == 1 else b.unsqueeze(-3))).sum(-2)
    if alpha != 1:
        result = result * int(alpha)
    if bias is not None:
        result = result + bias.long() * int(beta)
    return wrapped(result, value_of(node).dtype)


node_repair(aten.addmm, when=is_split_after_a_bias)(unsqueeze_bias)


@node_repair(
    aten.addmm, when=lambda node: node.kwargs.get("beta", 1) == 0 and not is_integral(dtype_of(node))
)
def addmm_without_addend(node: Node, _: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any = 1) -> Tensor:
    """Torch-TensorRT multiplies by a `beta` of 0, which makes NaN of an infinity that eager ignores."""
    if alpha == 1:
        return torch.mm(a, b)
    return aten.addmm(torch.zeros(1, dtype=a.dtype, device=a.device), a, b, alpha=alpha)


@node_repair(
    aten.addmm,
    when=lambda node: node.kwargs.get("alpha", 1) == 0 and dtype_of(node) in (torch.float32, torch.float64),
)
def addmm_without_product(
    node: Node, x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any
) -> Tensor:
    """Torch-TensorRT multiplies by an `alpha` of 0, which makes NaN of an infinity that BLAS ignores."""
    return (x * beta).expand(a.shape[0], b.shape[1])


@node_repair(
    aten._trilinear.default,
    when=lambda node: list(node.args[3:7]) == [[1, 3], [0], [1, 2], [2, 3]],
    scope="unconverted",
)
def bilinear_as_matmul(node: Node, left: Tensor, weight: Tensor, right: Tensor, /, *_: Any) -> Tensor:
    """Torch-TensorRT has no converter for `nn.Bilinear`."""
    products = left @ weight.transpose(0, 1).flatten(1)
    wide = torch.float32 if left.is_floating_point() else torch.int64
    return (products.unflatten(1, weight.shape[::2]).to(wide) * right.to(wide)[:, None]).sum(2).to(left.dtype)


@formula(aten.addbmm.default)
def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    cast = float if x.is_floating_point() else int
    return torch.bmm(a, b).sum(0) * cast(alpha) + (x * cast(beta) if beta else 0)


use_pytorchs_decomposition(aten.vdot.default, aten.addmv.default)
