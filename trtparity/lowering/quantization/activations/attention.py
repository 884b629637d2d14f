"""Attention on an FP8 query, key and value. Its FP8 kernel rounds the softmax, which eager does not."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity._host.builder import fp8_attention
from trtparity.graph.layers import factors, layer_kind
from trtparity.graph.marks import HAS_FP8_KERNEL, SOFTMAX_SCALE
from trtparity.graph.nodes import arguments_of, value_of
from trtparity.graph.sizes import size_range
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization import fusion
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import FORMATS

_TYPE_NAMES = {torch.float16: "HALF", torch.bfloat16: "BF16", torch.bool: "BOOL"}


def choose_fp8_attention(graph: Lowering) -> None:
    attentions = [node for node in graph.gm.graph.nodes if layer_kind(node) == "attention"]
    sources = {node: [behind_views(each)[0] for each in factors(node)] for node in attentions}
    native = fusion.native_operands(graph.constants, (each for three in sources.values() for each in three))
    for node in attentions:
        is_fp8 = all(
            each in native and native[each].element == "fp8" and value_of(each.args[1]).numel() == 1
            for each in sources[node]
        )
        if is_fp8 and _has_kernel(node):
            node.meta[HAS_FP8_KERNEL] = True
            if graph.options.prefer == "speed":
                node.meta[SOFTMAX_SCALE] = 1 / FORMATS["fp8"].highest


def _has_kernel(node: Any) -> bool:
    given = arguments_of(node)
    mask, query = given.get("attn_mask", given.get("attn_bias")), value_of(node.args[0])
    if query.dtype not in _TYPE_NAMES or any(value_of(each).dim() != 4 for each in factors(node)):
        return False

    def described(tensor: Node) -> fp8_attention.Input:
        value = value_of(tensor)
        ranges = (*[(1, 1)] * (4 - value.dim()), *map(size_range, value.shape))
        type_name = _TYPE_NAMES[torch.bool if value.dtype == torch.bool else query.dtype]
        return fp8_attention.Input(
            type_name, tuple((max(low, 1), high or 4096 * max(low, 1)) for low, high in ranges)
        )

    tensors = tuple(map(described, factors(node)))
    return fp8_attention.builds(tensors, mask and described(mask), bool(given.get("is_causal")))
