"""TensorRT's top-k layer with a count that may be a dynamic size."""

from __future__ import annotations

from typing import Any

from trtparity.converters.net import Net, Tensor
from trtparity.graph.top_k_op import top_k
from trtparity.registry import converter


@converter(top_k)
def convert_top_k(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: Any, name: str) -> list[Tensor]:
    net, (x, count, dim, largest) = Net(ctx, name), args
    order = net.trt.TopKOperation.MAX if largest else net.trt.TopKOperation.MIN
    is_static = isinstance(count, int)
    layer = net.named(net.network.add_topk(net.tensor(x), order, count if is_static else 1, 1 << dim), "topk")
    if not is_static:
        layer.set_input(1, net.reshape(count, []))
    return [layer.get_output(0), net.cast(layer.get_output(1), net.node.meta["val"][1].dtype)]
