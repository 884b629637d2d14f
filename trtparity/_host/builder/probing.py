"""Tiny networks that ask the builder a question."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtparity._host import releases
from trtparity._host.builder import targets
from trtparity._host.builder.building import Built, build, collected_errors, require_builder
from trtparity._host.loading import tensorrt, upstream
from trtparity._host.silence import STDERR, diverted


class Probe:
    """A tiny network. Types go by name, since older bindings lack some."""

    def __init__(self) -> None:
        self.trt = tensorrt()
        self.builder = self.trt.Builder(upstream("logging:TRT_LOGGER"))
        self.net = self.builder.create_network(
            1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        self.borrowed: list[Any] = []
        self.profile = self.builder.create_optimization_profile()

    def type(self, name: str) -> Any:
        return getattr(self.trt.DataType, name)

    def input(self, *shape: int) -> Any:
        return self.net.add_input("x", self.type("FLOAT"), shape)

    def ranged_input(self, type_name: str, ranges: Sequence[tuple[int, int]]) -> Any:
        name, (smallest, largest) = f"x{self.net.num_inputs}", zip(*ranges, strict=True)
        self.profile.set_shape(name, smallest, largest, largest)
        return self.net.add_input(
            name, self.type(type_name), [-1 if low < high else low for low, high in ranges]
        )

    def constant(self, type_name: str, *shape: int) -> Any:
        count = math.prod(shape)
        if type_name == "FLOAT":
            data: Any = np.full(count, 0.5, np.float32)
        else:
            data = np.random.default_rng(0).integers(1, 120, 2 * count, np.uint8)
        self.borrowed.append(data)
        weights = self.trt.Weights(self.type(type_name), data.ctypes.data, count)
        return self.net.add_constant(shape, weights).get_output(0)

    def dequantize(self, codes: Any, scale: Any, axis: int = 0) -> Any:
        layer = self.net.add_dequantize(codes, scale, self.type("FLOAT"))
        layer.axis = axis
        return layer.get_output(0)

    def activation(self, type_name: str, shape: tuple[int, ...], per_row: bool = False) -> Any:
        scale = self.constant("FLOAT", shape[0]) if per_row else self.constant("FLOAT")
        layer = self.net.add_quantize(self.input(*shape), scale, self.type(type_name))
        layer.axis = 0
        return self.dequantize(layer.get_output(0), scale)

    def linear(self, x: Any, weight: Any) -> Any:
        operation = self.trt.MatrixOperation
        return self.net.add_matrix_multiply(x, operation.NONE, weight, operation.TRANSPOSE).get_output(0)


def built(network: Callable[[Probe], Any]) -> Built | None:
    require_builder()
    # A refusal is an answer here, not an error.
    with collected_errors(), diverted(STDERR), targets.current().on_its_device():
        probe = Probe()
        try:
            probe.net.mark_output(network(probe))
        except (AttributeError, TypeError):  # an unknown type, or a layer that was not added
            return None
        config = probe.builder.create_builder_config()
        if any(-1 in probe.net.get_input(index).shape for index in range(probe.net.num_inputs)):
            config.add_optimization_profile(probe.profile)
        if releases.is_rtx():  # in standard TensorRT, the level decides what is fused
            config.builder_optimization_level = 0
        return build(probe.builder, probe.net, config)
