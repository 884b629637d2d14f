"""Eager with other roundings than its own: none at all, or random ones."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.checking.running.cuda_kernels import is_large_matmul, matmul_in
from trtparity.checking.verdict.compare import TOLERANCES, is_finite, precision_of
from trtparity.graph.bits import flat_views
from trtparity.graph.nodes import dtype_of
from trtparity.graph.running import Compute
from trtparity.lowering.rewriter.driver import has_frontend

FP32_NOISE = 8 * torch.finfo(torch.float32).eps
_PERIOD = 2**17 - 1
"""A large tensor's steps repeat after this many values. It is prime, so no two rows or channels match."""


def is_quantization(node: Node) -> bool:
    return has_frontend(node) or getattr(node.target, "namespace", "") == "trtparity"


def _random_steps(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Odd numbers from -127 to 127. One draw serves eight values, since drawing is the slowest part."""
    draws = torch.empty(shape.numel() // 8 + 1, dtype=torch.int64)
    steps = draws.random_(-(2**63), None, generator=generator).view(torch.int8)
    return steps.bitwise_or_(1)[: shape.numel()].view(shape)


def moved(value: Any, share: float, generator: torch.Generator, noise: Any = None) -> Any:
    """Moves each float at random, by up to that share of its magnitude plus `noise`."""
    if not precision_of(value):
        return value
    value = value.detach()  # `out=` takes no tensor that requires a gradient
    if value.is_complex():
        return torch.view_as_complex(moved(torch.view_as_real(value.resolve_conj()), share, generator))
    sizes = value if noise is None else value.abs().float() + noise / share
    result = torch.empty_like(value)
    if value.numel() > 2 * _PERIOD and (flat := flat_views(value, sizes, result)):
        steps = _random_steps(torch.Size([_PERIOD]), generator).to(sizes.dtype)
        for values, own_sizes, results in zip(*(each.split(_PERIOD) for each in flat), strict=True):
            torch.addcmul(values, steps[: len(values)], own_sizes, value=share / 127, out=results)
    else:
        torch.addcmul(value, _random_steps(value.shape, generator), sizes, value=share / 127, out=result)
    return result if is_finite(result) else result.where(result.isfinite(), value)


def in_float64(compute: Compute, node: Node, args: Any, kwargs: Any, *, casts: bool = True) -> Any:
    """A node that quantizes, or has no float64 kernel, keeps its own types: its rounding is its meaning."""

    def wide(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, torch.float64)) if precision_of(x) else x

    if is_large_matmul(node.target, args) and all(x.is_floating_point() for x in args[:2]):
        return matmul_in(torch.float64, node.target, args, kwargs, torch.float64)
    if not is_quantization(node) and not any(isinstance(each, torch.dtype) for each in args):
        given, named = list(args), dict(kwargs)
        if named.get("dtype") in TOLERANCES:
            given[:1] = [x.to(named["dtype"]) if casts and isinstance(x, Tensor) else x for x in given[:1]]
            named["dtype"] = torch.float64
        with suppress(RuntimeError, TypeError):
            return compute(node, *pytree.tree_map_only(Tensor, wide, (given, named)))
    values, structure = pytree.tree_flatten((args, kwargs))
    dtypes = map(dtype_of, pytree.tree_leaves((node.args, node.kwargs)))
    narrow = [
        x.to(dtype) if precision_of(x) and dtype else x for x, dtype in zip(values, dtypes, strict=True)
    ]
    return compute(node, *structure.unflatten(narrow))
