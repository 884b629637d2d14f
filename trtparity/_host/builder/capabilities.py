"""What this TensorRT can do for the target GPU. Asked of the builder, never read from a version number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from trtparity._host import releases
from trtparity._host.builder import targets
from trtparity._host.builder.building import collected_errors, require_builder
from trtparity._host.builder.probing import Probe, built
from trtparity._host.loading import tensorrt
from trtparity._host.releases import is_before


def _builds(network: Callable[..., Any], *args: Any) -> Callable[[], bool]:
    return lambda: built(lambda probe: network(probe, *args)) is not None


def _reads(type_name: str, network: Callable[..., Any], *args: Any, count: int = 1) -> Callable[[], bool]:
    """Whether the matmul's own kernel reads `count` operands in that type. An unknown plan is trusted."""

    def answer() -> bool:
        result = built(lambda probe: network(probe, *args))
        if result is None or result.plan is None:
            return result is not None
        multiplying = (kernel for kernel in result.plan.kernels if kernel.multiplies)
        return sum(each.type == type_name for kernel in multiplying for each in kernel.tensors) >= count

    return answer


def _weight_only(probe: Probe, type_name: str) -> Any:
    weight = probe.dequantize(probe.constant(type_name, 64, 64), probe.constant("FLOAT", 64))
    return probe.linear(probe.input(16, 64), weight)


def _both_in_blocks(probe: Probe, type_name: str, scale_type: str, block: int) -> Any:
    scale = probe.constant(scale_type, 64, 128 // block)
    scale = probe.dequantize(scale, probe.constant("FLOAT")) if scale_type == "FP8" else scale
    weight = probe.dequantize(probe.constant(type_name, 64, 128), scale, 1)
    return probe.linear(_dynamic_blocks(probe, type_name, scale_type, block), weight)


def _convolution(probe: Probe, type_name: str) -> Any:
    nothing = probe.trt.Weights()
    layer = probe.net.add_convolution_nd(
        probe.activation(type_name, (1, 32, 8, 8)), 32, (3, 3), nothing, nothing
    )
    layer.set_input(1, probe.dequantize(probe.constant(type_name, 32, 32, 3, 3), probe.constant("FLOAT", 32)))
    return layer.get_output(0)


def _matmul(probe: Probe, type_name: str, per_row: bool) -> Any:
    weight = probe.dequantize(probe.constant(type_name, 64, 64), probe.constant("FLOAT", 64))
    return probe.linear(probe.activation(type_name, (16, 64), per_row), weight)


def _blocks(probe: Probe, type_name: str, scale_type: str, block: int) -> Any:
    weight = probe.dequantize(
        probe.constant(type_name, 64, 128), probe.constant(scale_type, 64, 128 // block), 1
    )
    return probe.linear(probe.input(16, 128), weight)


def _halves_with_fp32_scale(probe: Probe) -> Any:
    half, scale = probe.type("HALF"), probe.constant("FLOAT")
    codes = probe.net.add_quantize(probe.net.add_input("x", half, (16, 64)), scale, probe.type("INT8"))
    return probe.net.add_dequantize(codes.get_output(0), scale, half).get_output(0)


def _float_matmul(probe: Probe, type_name: str) -> Any:
    x = probe.net.add_input("x", probe.type(type_name), (16, 64))
    return probe.linear(x, probe.constant(type_name, 64, 64))


def _has_weak_typing() -> bool:
    require_builder()
    with collected_errors():
        builder = Probe().builder
        return not builder.create_network(0).get_flag(tensorrt().NetworkDefinitionCreationFlag.STRONGLY_TYPED)


def _dynamic_blocks(probe: Probe, type_name: str, scale_type: str, block: int) -> Any:
    types = probe.type(type_name), probe.type(scale_type)
    layer = probe.net.add_dynamic_quantize(probe.input(16, 128), 1, block, *types)
    scale = layer.get_output(1)
    if scale_type == "FP8":
        layer.set_input(1, outer := probe.constant("FLOAT"))
        scale = probe.dequantize(scale, outer)
    return probe.dequantize(layer.get_output(0), scale, 1)


def _widens_fp8_weights() -> bool:
    """Whether FP8 weights are stored as floats unless their scale is computed in the engine."""
    side = 512

    def network(probe: Probe, computed: bool) -> Any:
        scale = probe.constant("FLOAT", 1)
        if computed:
            fill = probe.net.add_fill((1,), probe.trt.FillOperation.LINSPACE, probe.type("FLOAT"))
            fill.alpha, fill.beta = 1.0, 0.0
            scale = fill.get_output(0)
        return probe.linear(probe.input(16, side), probe.dequantize(probe.constant("FP8", side, side), scale))

    plain, computed = (built(functools.partial(network, computed=each)) for each in (False, True))
    return (
        plain is not None
        and computed is not None
        and plain.engine_bytes - computed.engine_bytes > side * side
    )


def _is_rtx_on_turing() -> bool:
    """TensorRT-RTX builds layers for Turing that its support matrix rules out, so no probe can tell."""
    return releases.is_rtx() and (7, 5) in targets.current().capabilities


# FP8 blocks with float scales are not probed, and never emitted: they crash TensorRT-RTX 1.6.
_PROBES: dict[str, Callable[[], bool]] = {
    "cumulative": lambda: hasattr(tensorrt().INetworkDefinition, "add_cumulative"),
    "cache_update": lambda: (
        not is_before(2, 14) and hasattr(tensorrt().INetworkDefinition, "add_kv_cache_update")
    ),
    "key_lengths": lambda: hasattr(getattr(tensorrt(), "IAttention", None), "key_value_lengths"),
    "bf16": _builds(_float_matmul, "BF16"),
    "fp32_matmul": lambda: not _is_rtx_on_turing(),
    "int8_convolution": _builds(_convolution, "INT8"),
    "fp8_convolution": _builds(_convolution, "FP8"),
    "per_axis_activations": _builds(_matmul, "INT8", True),
    "fp8": _builds(_matmul, "FP8", False),
    "int4": _builds(_blocks, "INT4", "FLOAT", 64),
    "fp4": _builds(_blocks, "FP4", "FLOAT", 16),
    "int8_blocks": _builds(_blocks, "INT8", "FLOAT", 64),
    "any_block_size": _builds(_blocks, "INT4", "FLOAT", 8),
    "e8m0": _builds(_blocks, "FP8", "E8M0", 32),
    "dynamic_nvfp4": _builds(_dynamic_blocks, "FP4", "FP8", 16),
    "dynamic_mxfp4": _builds(_dynamic_blocks, "FP4", "E8M0", 32),
    "dynamic_mxfp8": _builds(_dynamic_blocks, "FP8", "E8M0", 32),
    "int8_weight_kernel": lambda: not _is_rtx_on_turing() and _reads("int8", _weight_only, "INT8")(),
    "fp8_weight_kernel": _reads("fp8", _weight_only, "FP8"),
    "int4_weight_kernel": _reads("int4", _blocks, "INT4", "FLOAT", 64),
    "nvfp4_kernel": _reads("fp4", _both_in_blocks, "FP4", "FP8", 16, count=2),
    "mxfp4_kernel": _reads("fp4", _both_in_blocks, "FP4", "E8M0", 32, count=2),
    "mxfp8_kernel": _reads("fp8", _both_in_blocks, "FP8", "E8M0", 32, count=2),
    "mixed_scale_types": _builds(_halves_with_fp32_scale),
    "weak_typing": _has_weak_typing,
    "widens_fp8_weights": _widens_fp8_weights,
}
_assumed: Mapping[str, bool] = MappingProxyType({})


@functools.cache
def _probed(name: str, target: targets.Target) -> bool:
    return _PROBES[name]()


def has(name: str) -> bool:
    """Each capability is probed once for a target, and only when a model needs the answer."""
    return _assumed[name] if name in _assumed else _probed(name, targets.current())


def probe_all() -> dict[str, bool]:
    return {name: has(name) for name in _PROBES}


@contextmanager
def assuming(**answers: bool) -> Iterator[None]:
    """Overrides probes, to take the paths meant for another TensorRT on this one."""
    global _assumed
    if unknown := answers.keys() - _PROBES.keys():
        raise ValueError(f"unknown capabilities {sorted(unknown)}; use {', '.join(_PROBES)}")
    before, _assumed = _assumed, MappingProxyType({**_assumed, **answers})
    try:
        yield
    finally:
        _assumed = before
