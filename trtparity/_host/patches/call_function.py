"""Gives each result of a stock converter the dtype and the shape that it has in PyTorch.

Those converters return indices and sums of bools as int32, a vector for a 0-d tensor, and static sizes as
unknown ones. Torch-TensorRT casts only an engine's outputs, so the next node would get the wrong type.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Node

from trtparity._host import host_api
from trtparity._host.loading import tensorrt, upstream
from trtparity._host.patching import replaced

_TYPES = {
    torch.bool: "BOOL",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.float32: "FLOAT",
}


def patch() -> AbstractContextManager[None]:
    interpreter, trt = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter"), tensorrt()
    stock_call = interpreter.call_function

    def call_function(self: Any, target: Any, args: Any, kwargs: Any) -> Any:
        node, network = self._cur_node, self.ctx.net
        wanted = node.meta.get("val")
        if isinstance(wanted, torch.SymFloat):  # or `1 / x.shape[0]` would be computed in integers
            args = [_cast(network, x, "FLOAT") if isinstance(x, trt.ITensor) else x for x in args]
        result = stock_call(self, target, tuple(args), kwargs)
        if result is None and wanted is not None and node.users:  # such as a layer norm's mean
            raise ValueError("the converter does not compute a result that the model uses")
        if isinstance(result, trt.ITensor) and isinstance(wanted, torch.Tensor) and wanted.dtype in _TYPES:
            result = _typed(network, node, result, wanted)
        if isinstance(result, trt.ITensor) and any(map(_leaves_the_engine, node.users)):
            # A converter with nothing to do returns its argument, and an output must be a tensor of its own.
            returned = vars(self).setdefault("_trtparity_returned", set())
            if result.is_network_input or result.name in returned:
                result = network.add_cast(result, result.dtype).get_output(0)
            returned.add(result.name)
        return result

    return replaced(interpreter, "call_function", call_function)


def _leaves_the_engine(user: Node) -> bool:
    return user.op == "output" and not host_api.is_body(user.graph.owning_module)


def _typed(network: Any, node: Node, result: Any, wanted: torch.Tensor) -> Any:
    is_returned = list(map(_leaves_the_engine, node.users))
    try:
        shape = tuple(result.shape)
    except (RuntimeError, ValueError):
        if any(is_returned):  # Torch-TensorRT would raise the same, once no node can be blamed
            raise
        return result
    sizes = [each if isinstance(each, int) else -1 for each in wanted.shape]
    fits = _agree(shape, sizes)
    has_its_type = all(is_returned) or result.dtype.name == _TYPES[wanted.dtype]
    # A dynamic reshape leaves its `-1` unknown, and a split, a squeeze or an attention needs that size.
    lacks_a_size = fits and not all(is_returned) and any(a < 0 < b for a, b in zip(shape, sizes, strict=True))
    if fits and has_its_type and not lacks_a_size:
        return result
    if host_api.package_of_converter(node) != "torch_tensorrt":
        return result
    if lacks_a_size and 0 not in sizes:
        layer = network.add_shuffle(result)
        layer.reshape_dims = [max(each, 0) for each in sizes]  # 0 keeps the input's size
        result = layer.get_output(0)
    if not fits:
        if not _agree(_squeezed(shape), _squeezed(sizes)) or sizes.count(-1) > 1:
            raise ValueError(f"the converter returned the shape {shape}, where PyTorch has {tuple(sizes)}")
        layer = network.add_shuffle(result)
        layer.reshape_dims, layer.zero_is_placeholder = sizes, False
        result = layer.get_output(0)
    return _cast(network, result, _TYPES[wanted.dtype])


def _squeezed(shape: Any) -> list[int]:
    return [size for size in shape if size != 1]


def _agree(shape: Any, sizes: Any) -> bool:
    return len(shape) == len(sizes) and all(a == b or -1 in (a, b) for a, b in zip(shape, sizes, strict=True))


def _cast(network: Any, x: Any, type_name: str) -> Any:
    if x.dtype.name == type_name:
        return x
    return network.add_cast(x, getattr(tensorrt().DataType, type_name)).get_output(0)
