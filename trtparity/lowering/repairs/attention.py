"""Attention that TensorRT's layer computes otherwise than eager, or does not take."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.nodes import argument, dtype_of, value_of
from trtparity.graph.views import behind_views
from trtparity.lowering.repairs.operands import is_stored, stored_value
from trtparity.lowering.repairs.positions import positions
from trtparity.quant import HALVES
from trtparity.registry import node_repair

aten = torch.ops.aten

ATTENTION = aten.scaled_dot_product_attention.default
_FILLS = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.full_like.default: 1}
"""Which argument is the value."""


def sees_a_key(mask: Tensor) -> Tensor:
    return (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)


def _may_hide_a_whole_row(node: Node) -> bool:
    mask = argument(node, "attn_mask")
    return mask is not None and (mask.op != "get_attr" or not sees_a_key(stored_value(mask)).all())


def _is_inference(node: Node) -> bool:
    return not argument(node, "dropout_p")


@node_repair(ATTENTION, when=lambda node: _is_inference(node) and _may_hide_a_whole_row(node))
def zero_rows_that_see_no_key(
    node: Node, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """A softmax over nothing is NaN, where eager gives zeros. Left padding makes such rows."""
    return torch.where(sees_a_key(attn_mask), ATTENTION(query, key, value, attn_mask, *args, **kwargs), 0.0)


def _fits_into(mask: Any, dtype: torch.dtype) -> bool:
    """Whether that type holds every value that the mask can have."""
    mask, _ = behind_views(mask)
    if dtype_of(mask) in (torch.bool, dtype):
        return True
    if mask.target is aten._to_copy.default:
        return _fits_into(mask.args[0], dtype)
    if mask.target is aten.where.self:
        return all(_fits_into(each, dtype) for each in mask.args[1:])
    with unset_fake_temporarily():
        if mask.op == "get_attr":
            values = stored_value(mask)
        elif mask.target in _FILLS and isinstance(number := mask.args[_FILLS[mask.target]], int | float):
            values = torch.tensor(number, dtype=torch.float64, device="cpu")
        else:
            return False
        return torch.equal(values.to(dtype).to(values.dtype), values)


def has_wider_mask(node: Node) -> bool:
    mask, dtype = argument(node, "attn_mask"), value_of(node).dtype
    return mask is not None and dtype in HALVES and not _fits_into(mask, dtype)


@node_repair(ATTENTION, when=lambda node: _is_inference(node) and has_wider_mask(node))
def attend_in_float32(
    node: Node, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Torch-TensorRT rounds an fp32 mask to 16 bits, where -1e9 is infinite and a bias is coarse."""
    return ATTENTION(query.float(), key.float(), value.float(), *args, **kwargs).to(query.dtype)


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    return positions(query, -2) >= positions(key, -2).transpose(-1, -2)


def _has_no_layer(node: Node) -> bool:
    return _is_inference(node) and (value_of(node).dim() != 4 or any(map(is_stored, node.args[:3])))


@node_repair(ATTENTION, when=_has_no_layer)
@node_repair(ATTENTION, when=_is_inference, scope="unconverted")
def attend_by_matmuls(node: Node, query: Tensor, key: Tensor, value: Tensor, *args: Any, **_: Any) -> Tensor:
    """Torch-TensorRT takes only four axes, one batch size, one head size, and no constant operand."""
    dtype, scale = query.dtype, argument(node, "scale")
    wide = torch.float32 if capabilities.has("fp32_matmul") else dtype
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if argument(node, "enable_gqa"):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    # The scale comes first, so that fp16 scores overflow no sooner than they must.
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-1, -2)).float()
    mask = args[0] if args else None
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if argument(node, "is_causal"):
        scores = torch.where(causal_mask(query, key), scores, -math.inf)
    result = scores.softmax(-1).to(wide) @ value
    return (result if mask is None else torch.where(sees_a_key(scores), result, 0.0)).to(dtype)
