"""The ops of PyTorch's attention kernels become its one public op, which the repairs and passes know.

Torch-TensorRT would swap a causal mask in for any bias of the efficient kernel.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.attention import ATTENTION, causal_mask
from trtparity.graph.nodes import argument, packet, value_of
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Stage, rule

aten = torch.ops.aten

# Not CUDA's flash kernel: it has no bias, and aligns a causal mask with the last key, as its converter does.
_BIAS_NAMES = {
    aten._scaled_dot_product_efficient_attention: "attn_bias",
    aten._scaled_dot_product_cudnn_attention: "attn_bias",
    aten._scaled_dot_product_flash_attention_for_cpu: "attn_mask",
}


def _only_the_output_is_used(node: Node) -> bool:
    return all(user.args[1] == 0 or not user.users for user in node.users)


@rule(*_BIAS_NAMES, stage=Stage.NORMALIZATION, when=_only_the_output_is_used)
def call_public_attention(graph: Lowering, node: Any) -> list[Node]:
    query, key, value = node.args[:3]
    bias, is_causal = argument(node, _BIAS_NAMES[packet(node)]), argument(node, "is_causal")
    if bias is not None and graph.constants.is_foldable(bias) and _is_causal(graph.constants.value(bias)):
        bias, is_causal = None, True
    elif bias is not None and is_causal:
        bias, is_causal = graph.emit(node, _with_a_causal_mask, bias, query, key), False
    is_grouped = not statically_known_true(value_of(query).shape[1] == value_of(key).shape[1])
    arguments = (query, key, value, bias, argument(node, "dropout_p"), is_causal)
    output = graph.call(node, ATTENTION, *arguments, scale=argument(node, "scale"), enable_gqa=is_grouped)
    return [output] * len(node.meta["val"])


def _is_causal(bias: Tensor) -> bool:
    """The attention layer's flag is cheaper than the same mask as a tensor."""
    if bias.dim() < 2 or not bias.is_floating_point() or not bias.shape[-2] == bias.shape[-1] > 1:
        return False
    return bool((bias == torch.full(bias.shape[-2:], -math.inf, dtype=bias.dtype).triu(1)).all())


def _with_a_causal_mask(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.where(causal_mask(query, key), bias, -math.inf)
