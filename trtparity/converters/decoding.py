"""The layers for one token beside a KV cache."""

from __future__ import annotations

from typing import Any

import torch

from trtparity._host.loading import upstream
from trtparity.converters.net import Net, Tensor
from trtparity.graph.cache_ops import ATTEND, WRITE_CACHE
from trtparity.registry import converter


@converter(WRITE_CACHE)
def convert_write_cache(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Tensor:
    """Through Torch-TensorRT, whose runtime must learn that the result lies in the input's memory."""
    net, (cache, new, starts) = Net(ctx, name), args
    net.report("native", "the engine updates the cache in place")
    add_layer = upstream("dynamo.conversion.impl.slice_scatter:emit_kv_cache_update_layer", since=(2, 14))
    return add_layer(ctx, name, cache, net.tensor(new), net.tensor(starts, torch.int32))


@converter(ATTEND)
def convert_attend(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Tensor:
    net, (*tensors, scale) = Net(ctx, name), args
    net.report("native", "one kernel reads the keys and values where they lie")
    query, key, value, mask, lengths = (None if each is None else net.tensor(each) for each in tensors)
    # The layer does not scale, and a 16-bit type would round the factor.
    query = net.cast(net.binary("PROD", net.cast(query, torch.float32), float(scale)), net.dtype(query))
    softmax, unmasked = net.trt.AttentionNormalizationOp.SOFTMAX, net.trt.CausalMaskKind.NONE
    attention = net.network.add_attention_v2(query, key, value, softmax, unmasked)
    attention.decomposable = True
    if mask is not None:
        attention.mask = mask
    if lengths is not None:
        attention.key_value_lengths = net.cast(lengths, torch.int32)
    return attention.get_output(0)
