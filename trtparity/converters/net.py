"""Adds named, typed layers to the network that Torch-TensorRT is building."""

from __future__ import annotations

import itertools
import math
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from trtparity._host import host_api
from trtparity._host.builder import weak_typing
from trtparity._host.builder.layers import SIGNATURE
from trtparity._host.loading import tensorrt
from trtparity.converters.cache_key import refit_stamp
from trtparity.graph.marks import CONVERSION, Conversion, Outcome

Tensor = Any
"""TensorRT's `ITensor`."""

TYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.int8: "INT8",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float8_e4m3fn: "FP8",
    torch.float8_e8m0fnu: "E8M0",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.float32: "FLOAT",
}
_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def _users_place() -> str:
    """The line that called `Net`, unless it is trtparity's."""
    frames = traceback.walk_stack(sys._getframe())
    frame, line = next(each for each in frames if each[0].f_globals is not globals())
    is_ours = frame.f_globals.get("__name__", "").startswith("trtparity.")
    return "" if is_ours else f"-[{Path(frame.f_code.co_filename).name}:{line}]"


class Net:
    """The layers of one node. Types are given as `torch.dtype`, operations by their names in TensorRT."""

    def __init__(self, ctx: Any, name: str) -> None:
        self.trt = tensorrt()
        self.node: Node = ctx.current_node
        self.network = ctx.net
        self.refittable = not ctx.compilation_settings.immutable_weights
        self.weakly_typed = weak_typing.applies(ctx.compilation_settings)
        name = f"{name}:{refit_stamp(ctx)}" if self.refittable else name
        self._ctx, self._name, self._numbers = ctx, name, itertools.count()

    def report(self, outcome: Outcome, reason: str = "") -> None:
        """Says in `check`'s report how the node was converted."""
        self.node.meta[CONVERSION] = Conversion(outcome, reason)

    def named(self, layer: Any, kind: str) -> Any:
        if layer is None:
            raise RuntimeError(f"TensorRT refused to add a {kind} layer for {self._name}")
        # TensorRT validates a layer late, and its error has only the name. A refit pairs constants by that.
        place = "" if kind == "constant" else _users_place()
        layer.name = f"[{kind.upper()}]-{SIGNATURE}-[{self._name}]-[{next(self._numbers)}]{place}"
        return layer

    def add(
        self, kind: str, *args: Any, inputs: dict[int, Tensor] | None = None, **attributes: Any
    ) -> Tensor:
        """Calls the network's `add_<kind>`, sets more inputs and attributes, and returns the first output."""
        layer = self.named(getattr(self.network, f"add_{kind}")(*args), kind)
        for index, tensor in (inputs or {}).items():
            layer.set_input(index, tensor)
        for attribute, value in attributes.items():
            setattr(layer, attribute, value)
        return layer.get_output(0)

    def type(self, dtype: torch.dtype | str) -> Any:
        return getattr(self.trt.DataType, dtype if isinstance(dtype, str) else TYPE_NAMES[dtype])

    def dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype if isinstance(x, torch.Tensor) else _DTYPES[x.dtype.name]

    def constant(self, value: torch.Tensor, *, refit: bool = False, packed: str | None = None) -> Tensor:
        """With `refit`, the value belongs to the model. With `packed`, it holds two of that type per byte."""
        value = value.detach().cpu().contiguous()
        shape = (*value.shape[:-1], 2 * value.shape[-1]) if packed else tuple(value.shape)
        if not value.numel():  # TensorRT has no empty constant
            ones = [1] * len(shape)
            return self.add("slice", self.constant(value.new_zeros(ones)), [0] * len(shape), shape, ones)
        weights = self.trt.Weights(self.type(packed or value.dtype), value.data_ptr(), math.prod(shape))
        layer = self.named(self.network.add_constant(shape, weights), "constant")
        host_api.hold_until_built(self._ctx, value, f"{layer.name} CONSTANT" if refit else None)
        return layer.get_output(0)

    def tensor(self, value: Tensor | torch.Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A converter's argument as a tensor of the network. Constants are cast before they enter it."""
        if not isinstance(value, torch.Tensor):
            return value if dtype is None else self.cast(value, dtype)
        if dtype is None and value.dtype == torch.float64:
            dtype = torch.float32
        return self.constant(value.to(dtype or value.dtype), refit=True)

    def scalar(self, value: float, dtype: torch.dtype, rank: int) -> Tensor:
        """A number that belongs to the op, not to the model."""
        if self.refittable:  # Torch-TensorRT fails on a refittable constant that is not in its map
            return self.filled(value, dtype, rank)
        return self.constant(torch.full([1] * rank, value, dtype=dtype))

    def vector(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        """Like `scalar`, for a few numbers."""
        if self.refittable:
            return self.add("concatenation", [self.filled(each, dtype, 1) for each in values], axis=0)
        return self.constant(torch.tensor(values, dtype=dtype))

    def filled(self, value: float, dtype: torch.dtype, rank: int) -> Tensor:
        """A number that the engine computes, rather than stores."""
        filled, kind = (torch.float32, float) if dtype.is_floating_point else (torch.int64, int)
        fill = self.add(
            "fill", (1,), self.trt.FillOperation.LINSPACE, self.type(filled), alpha=kind(value), beta=kind(0)
        )
        return self.reshape(self.cast(fill, dtype), [1] * rank)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self.dtype(x) == dtype:
            return x
        if torch.uint8 in (self.dtype(x), dtype) and torch.float32 not in (self.dtype(x), dtype):
            x = self.cast(x, torch.float32)  # standard TensorRT casts UINT8 only to and from floats
        return self.add("cast", x, self.type(dtype))

    def binary(self, operation: str, a: Tensor, b: Tensor | float) -> Tensor:
        """An elementwise layer on tensors of one rank and type; `b` may be a number."""
        if isinstance(b, int | float):
            if b % 1 and not self.dtype(a).is_floating_point:
                raise TypeError(f"{self.dtype(a)} cannot hold {b}; cast the tensor to a float type first")
            b = self.scalar(b, self.dtype(a), self.rank(a))
        elif _users_place() and any(x != y and min(x, y) > 1 for x, y in zip(a.shape, b.shape, strict=False)):
            # TensorRT's own error for this names no layer.
            raise ValueError(f"the shapes {a.shape} and {b.shape} do not broadcast; reshape one of them")
        return self.add("elementwise", a, b, getattr(self.trt.ElementWiseOperation, operation))

    def unary(self, operation: str, x: Tensor) -> Tensor:
        return self.add("unary", x, getattr(self.trt.UnaryOperation, operation))

    def select(self, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
        return self.add("select", condition, then, otherwise)

    def clip(self, x: Tensor, lowest: float, highest: float) -> Tensor:
        return self.add("activation", x, self.trt.ActivationType.CLIP, alpha=lowest, beta=highest)

    def wrap(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """int64 `x` as a narrower integer holds it. TensorRT leaves the overflow of a cast undefined."""
        span = 2 ** torch.iinfo(dtype).bits
        limits = (span, span // 2) if dtype.is_signed else (span,)
        for limit in limits:
            x = self.binary("SUB", x, self.binary("PROD", self.floor_divide(x, limit), span))
        return x

    def floor_divide(self, a: Tensor, b: Tensor | int) -> Tensor:
        """Of int64 `a` by a positive `b`; exact even if the layer divides in float32, as is reported."""
        b = self.scalar(b, torch.int64, self.rank(a)) if isinstance(b, int) else b

        def rest(quotient: Tensor) -> Tensor:
            return self.binary("SUB", a, self.binary("PROD", quotient, b))

        quotient = self.binary("FLOOR_DIV", a, b)
        for _ in range(2):
            quotient = self.binary("SUM", quotient, self.binary("FLOOR_DIV", rest(quotient), b))
        last = rest(quotient)
        below = [self.cast(self.binary("LESS", last, each), torch.int64) for each in (0, b)]
        return self.binary("SUB", self.binary("SUM", quotient, 1), self.binary("SUM", *below))

    def rank(self, x: Tensor) -> int:
        return len(x.shape)

    def shape(self, x: Tensor) -> Tensor:
        return self.add("shape", x)

    def size(self, x: Tensor, axis: int) -> Tensor:
        """The size of an axis, as a vector of one element."""
        return self.add("slice", self.shape(x), (axis,), (1,), (1,))

    def sizes(self, sizes: Sequence[int | Tensor]) -> Tensor:
        """A shape tensor from numbers and results of `size`."""
        parts = [self.constant(torch.tensor([each])) if isinstance(each, int) else each for each in sizes]
        return self.add("concatenation", parts, axis=0)

    def reshape(self, x: Tensor, sizes: Sequence[int | Tensor]) -> Tensor:
        if all(isinstance(each, int) for each in sizes):
            return self.add("shuffle", x, reshape_dims=tuple(sizes), zero_is_placeholder=False)
        return self.add("shuffle", x, inputs={1: self.sizes(sizes)}, zero_is_placeholder=False)

    def swap_axes(self, x: Tensor, rank: int, first: int, second: int) -> Tensor:
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return x if order == sorted(order) else self.add("shuffle", x, first_transpose=order)

    def sizes_of(self, x: Tensor, shape: Sequence[int]) -> list[int | Tensor]:
        """`shape`, a fake tensor's, with each dynamic size read from `x`."""
        return [size if isinstance(size, int) else self.size(x, axis) for axis, size in enumerate(shape)]
