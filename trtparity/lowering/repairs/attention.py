"""`scaled_dot_product_attention` that TensorRT's layer computes otherwise than eager, or does not take."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host.builder import capabilities
from trtparity.graph.attention import ATTENTION, causal_mask, has_wider_mask, sees_a_key
from trtparity.graph.nodes import argument, is_stored, stored_value, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.repairs.shared import refuse_random_numbers
from trtparity.registry import node_repair

aten = torch.ops.aten


def _may_hide_a_whole_row(node: Node) -> bool:
    mask = argument(node, "attn_mask")
    return mask is not None and (mask.op != "get_attr" or not sees_a_key(stored_value(mask)).all())


def _is_inference(node: Node) -> bool:
    return not argument(node, "dropout_p")


@node_repair(ATTENTION, when=lambda node: _is_inference(node) and _may_hide_a_whole_row(node))
def zero_fully_masked_rows(
    node: Node, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """TensorRT gives NaN for a query whose keys are all masked, as by left padding. Eager gives zeros."""
    return torch.where(sees_a_key(attn_mask), ATTENTION(query, key, value, attn_mask, *args, **kwargs), 0.0)


@node_repair(ATTENTION, when=lambda node: _is_inference(node) and has_wider_mask(node))
def attention_in_float32(
    node: Node, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Torch-TensorRT rounds an fp32 mask to 16 bits, so -1e9 becomes -inf and a bias loses digits."""
    return ATTENTION(query.float(), key.float(), value.float(), *args, **kwargs).to(query.dtype)


def _has_no_layer(node: Node) -> bool:
    return _is_inference(node) and (value_of(node).dim() != 4 or any(map(is_stored, node.args[:3])))


@node_repair(ATTENTION, when=_has_no_layer)
@node_repair(ATTENTION, when=_is_inference, scope="unconverted")
def attention_as_matmuls(
    node: Node, query: Tensor, key: Tensor, value: Tensor, *args: Any, **_: Any
) -> Tensor:
    """Torch-TensorRT's attention needs 4-D, non-constant operands with equal batch and head sizes."""
    dtype, scale = query.dtype, argument(node, "scale")
    wide = torch.float32 if capabilities.has("fp32_matmul") else dtype
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if argument(node, "enable_gqa"):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if scale is None:
        width = query.shape[-1]
        scale = (torch.zeros((), dtype=torch.float32) + width).rsqrt() if is_dynamic(width) else width**-0.5
    # The scale comes first, so that fp16 scores overflow no sooner than they must.
    scores = (query * scale @ key.transpose(-1, -2)).float()
    mask = args[0] if args else None
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if argument(node, "is_causal"):
        scores = torch.where(causal_mask(query, key), scores, -math.inf)
    result = scores.softmax(-1).to(wide) @ value
    return (result if mask is None else torch.where(sees_a_key(scores), result, 0.0)).to(dtype)


def _is_causal_and_not_square(node: Node) -> bool:
    queries, keys = (value_of(each).shape[-2] for each in node.args[:2])
    return bool(argument(node, "is_causal")) and not statically_known_true(queries == keys)


@node_repair(aten.scaled_dot_product_attention, when=_is_causal_and_not_square)
def explicit_causal_mask(
    node: Node, query: Tensor, key: Tensor, value: Tensor, /, *_: Any, **__: Any
) -> Tensor:
    """Torch-TensorRT aligns a causal mask with the last key, and PyTorch with the first."""
    rows, columns = (torch.arange(each.shape[-2], device=query.device) for each in (query, key))
    return aten.scaled_dot_product_attention(
        query, key, value, rows[:, None] >= columns, argument(node, "dropout_p"), **node.kwargs
    )


node_repair(
    aten.scaled_dot_product_attention,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    when=lambda node: not _is_inference(node),
)(refuse_random_numbers)
