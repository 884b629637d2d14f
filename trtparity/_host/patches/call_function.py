"""Gives each result of a stock converter the dtype and the shape that it has in PyTorch.

Those converters return indices and sums of bools as int32, a vector for a 0-d tensor, and static sizes as
unknown ones. Torch-TensorRT casts only an engine's outputs, so the next node would get the wrong type.
They also compute on sizes in int32, where a product may wrap, and reshape an empty axis to the input's size.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from trtparity._host import host_api
from trtparity._host.loading import tensorrt, upstream
from trtparity._host.patching import replaced
from trtparity.graph.nodes import is_number
from trtparity.graph.sizes import Point, assumed_maximum, fits_int32, formula

_ENDS = ("min_shape", "opt_shape", "max_shape")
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
        is_size_arithmetic = isinstance(wanted, torch.SymInt) and all(map(is_number, node.all_input_nodes))
        maxima = _largest_sizes(self)
        if is_size_arithmetic and _needs_int64(node, maxima):
            args = [_in_int64(self.ctx, x, f"{node.name}_int64_{at}") for at, x in enumerate(args)]
        elif _is_a_size_beside_a_0d_int64(node):
            args = [_cast(network, x, "INT64") if isinstance(x, trt.ITensor) else x for x in args]
        first_layer = network.num_layers
        with unset_fake_temporarily():  # under torch.compile, what it computes from constants would be fake
            result = stock_call(self, target, tuple(args), kwargs)
        _take_computed_zeros_as_sizes(node, map(network.get_layer, range(first_layer, network.num_layers)))
        if is_size_arithmetic and isinstance(result, trt.ITensor) and fits_int32(wanted, maxima):
            result = _cast(network, result, "INT32")  # as the converters that take a size expect it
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


def _take_computed_zeros_as_sizes(node: Node, layers: Iterable[Any]) -> None:
    """By default, a 0 among a shuffle's sizes stands for the size of that axis of its input."""
    reshapes = [each for each in layers if each.type.name == "SHUFFLE" and each.num_inputs == 2]
    if reshapes and host_api.package_of_converter(node) == "torch_tensorrt":
        for layer in reshapes:
            layer.__class__ = tensorrt().IShuffleLayer
            layer.zero_is_placeholder = False


def _largest_sizes(interpreter: Any) -> Point:
    """A bound on each symbol in this engine. Noted once, since a body has inputs of its own."""
    if "_trtparity_maxima" not in vars(interpreter):
        inputs = (node.meta.get("val") for node in interpreter.module.graph.find_nodes(op="placeholder"))
        interpreter._trtparity_maxima = {
            formula(size): max(most, assumed_maximum(least, usual))
            for value, spec in zip(inputs, interpreter.input_specs, strict=False)
            if isinstance(spec.shape, dict)
            for size, least, usual, most in zip(
                getattr(value, "shape", [value]), *(spec.shape[end] for end in _ENDS), strict=False
            )
        }
    maxima: Point = interpreter._trtparity_maxima
    return maxima


def _needs_int64(node: Node, maxima: Point) -> bool:
    """Torch-TensorRT holds sizes in int32. That will do for a number which only becomes an axis's size."""
    number = node.meta["val"]
    if any(type(each) is int and not fits_int32(each) for each in node.args):
        return True
    shapes = (getattr(user.meta.get("val"), "shape", ()) for user in node.users)
    is_only_an_axis = all(formula(number) in map(formula, shape) for shape in shapes)
    return not is_only_an_axis and not fits_int32(number, maxima)


def _is_a_size_beside_a_0d_int64(node: Node) -> bool:
    """Torch-TensorRT holds a size as an int32 vector, whose type then wins over a 0-d tensor's."""
    values = [each.meta.get("val") for each in node.all_input_nodes]
    others = [each for each in values if not isinstance(each, torch.SymInt)]
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    are_0d_int64 = all(torch.is_tensor(x) and (x.dtype, x.dim()) == (torch.int64, 0) for x in others)
    return is_pointwise and 0 < len(others) < len(values) and are_0d_int64


def _in_int64(ctx: Any, number: Any, name: str) -> Any:
    if type(number) is int and not fits_int32(number):
        return upstream("dynamo.conversion.converter_utils:get_trt_tensor")(ctx, np.array([number]), name)
    return _cast(ctx.net, number, "INT64") if isinstance(number, tensorrt().ITensor) else number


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
