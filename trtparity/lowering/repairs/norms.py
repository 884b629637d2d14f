"""Batch, layer and group norms, and softmax."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import (
    argument,
    arguments_of,
    bind_arguments,
    dtype_of,
    is_stored,
    stored_value,
    value_of,
)
from trtparity.graph.sizes import is_dynamic
from trtparity.quant import HALVES
from trtparity.registry import node_repair

aten = torch.ops.aten

_BATCH_NORMS = (
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_no_training.default,
)
_OPERANDS = ("weight", "bias", "running_mean", "running_var")
_FARTHEST_MEAN = 8
"""In standard deviations. A folded norm cancels the mean, which then costs at most three bits."""


def _uses_batch_statistics(node: Node) -> bool:
    return bool(arguments_of(node).get("training"))


def _has_wrong_statistics(node: Node) -> bool:
    x = value_of(node.args[0])
    is_reshaped_blindly = x.dim() == 3 and is_dynamic(x.shape[0]) and is_dynamic(x.shape[2])
    return _uses_batch_statistics(node) or is_reshaped_blindly or is_dynamic(x.shape[1])


def _updates_nothing(node: Node) -> bool:
    return not _uses_batch_statistics(node) or arguments_of(node).get("running_mean") is None


@node_repair(*_BATCH_NORMS, when=lambda node: _has_wrong_statistics(node) and _updates_nothing(node))
@node_repair(*_BATCH_NORMS, when=_updates_nothing, scope="unconverted")
def decompose_batch_norm(node: Node, x: Tensor, /, *args: Any) -> tuple[Tensor, ...]:
    """Torch-TensorRT ignores batch statistics, and fails on dynamic channels or two dynamic axes."""
    given, wanted = bind_arguments(node.target, (x, *args), {}), node.meta["val"]

    def by_channel(vector: Tensor) -> Tensor:
        return vector.float()[(..., *[None] * (x.dim() - 2))]

    if _uses_batch_statistics(node):
        axes = [0, *range(2, x.dim())]
        mean = x.float().mean(axes)
        variance = (x.float() - by_channel(mean)).square().mean(axes)
    else:
        mean, variance = given["running_mean"], given["running_var"]
    scale = (variance.float() + given["eps"]).rsqrt()
    factor = scale if given["weight"] is None else scale * given["weight"].float()
    result = (x.float() - by_channel(mean)) * by_channel(factor)
    if given["bias"] is not None:
        result = result + by_channel(given["bias"])
    saved = (
        each.to(like.dtype)[: like.numel()] for each, like in zip((mean, scale), wanted[1:], strict=True)
    )
    return result.to(x.dtype), *saved


def _folds_badly(node: Node) -> bool:
    """Whether a scale and a shift in the input's 16-bit type cannot stand for a batch norm."""
    weight, _, mean, variance = operands = [argument(node, name) for name in _OPERANDS]
    if None in operands or not all(map(is_stored, operands)):
        return True  # Torch-TensorRT fills in float32 constants, or computes on the statistics in 16 bits
    limits = torch.finfo(value_of(node.args[0]).dtype)
    with unset_fake_temporarily():
        weight, mean, variance = (stored_value(each).double() for each in (weight, mean, variance))
        variance = variance + argument(node, "eps")
        fits = (variance >= limits.tiny) & (weight.abs() * variance.rsqrt() < limits.max / _FARTHEST_MEAN)
        return not (fits & (variance < limits.max) & (mean.abs() <= _FARTHEST_MEAN * variance.sqrt())).all()


def _is_too_narrow(node: Node) -> bool:
    dtype = dtype_of(node.args[0])
    if dtype == torch.float64 or (node.target in _BATCH_NORMS and _has_wrong_statistics(node)):
        return False
    is_mixed = any(dtype_of(each) not in (dtype, None) for each in node.all_input_nodes)
    return is_mixed or (dtype in HALVES and node.target in _BATCH_NORMS and _folds_badly(node))


@node_repair(*_BATCH_NORMS, aten.native_layer_norm, aten.native_group_norm, when=_is_too_narrow)
def norm_in_float32(node: Node, /, *args: Any) -> list[Tensor]:
    """Torch-TensorRT rounds a norm's parameters to 16 bits, or fails on mixed types."""
    op: Any = node.target
    results = op(*pytree.tree_map_only(Tensor, Tensor.float, args))
    return [each.to(like.dtype) for each, like in zip(results, node.meta["val"], strict=True)]


def _has_dynamic_channels(node: Node) -> bool:
    return is_dynamic(value_of(node.args[0]).shape[1])


@node_repair(aten.native_group_norm, when=_has_dynamic_channels)
@node_repair(aten.native_group_norm, when=_has_dynamic_channels, scope="unconverted")
def decompose_group_norm(node: Node, x: Tensor, weight: Any, bias: Any, /, *_: Any) -> list[Tensor]:
    """TensorRT's group norm needs a static number of channels."""
    groups = x.float().reshape(x.shape[0], argument(node, "group"), -1)
    mean = groups.mean(2, keepdim=True)
    scale = ((groups - mean).square().mean(2, keepdim=True) + argument(node, "eps")).rsqrt()
    result, by_channel = ((groups - mean) * scale).reshape(x.shape), (..., *[None] * (x.dim() - 2))
    if weight is not None:
        result = result * weight[by_channel]
    if bias is not None:
        result = result + bias[by_channel]
    results = result, mean.squeeze(2), scale.squeeze(2)
    return [each.to(like.dtype) for each, like in zip(results, node.meta["val"], strict=True)]


@node_repair(aten.native_group_norm, when=lambda node: value_of(node.args[0]).dim() == 2)
def unsqueeze_group_norm(node: Node, x: Tensor, /, *args: Any) -> Any:
    """Torch-TensorRT's group norm needs an axis after the channels."""
    result, *statistics = aten.native_group_norm(x.unsqueeze(-1), *args)
    return result.squeeze(-1), *statistics


@node_repair(aten._softmax, when=lambda node: value_of(node).dim() < 2)
def unsqueeze_softmax(node: Node, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """TensorRT's softmax layer needs two axes."""
    return aten._softmax(x.reshape(1, -1), 1, half_to_float).reshape(x.shape)


@node_repair(aten._log_softmax.default, scope="unconverted")
def stable_log_softmax(node: Node, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Torch-TensorRT takes the log of a softmax, which gives -inf where the softmax underflows."""
    if statically_known_true(x.numel() == 0):
        return x
    shifted = x.float() - x.float().amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(dtype_of(node))
