"""TensorRT's FP8 attention kernel, which rounds the softmax to FP8 as well."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from trtparity._host.builder import targets
from trtparity._host.builder.probing import Probe, built
from trtparity._host.loading import upstream


class Input(NamedTuple):
    type_name: str
    ranges: tuple[tuple[int, int], ...]
    """The smallest and the largest size of each axis."""


def builds(operands: tuple[Input, ...], mask: Input | None, is_causal: bool) -> bool:
    """Whether there is a kernel for such a query, key and value. That depends on their sizes too."""
    return _builds(operands, mask, is_causal, targets.current())


@functools.cache
def _builds(operands: tuple[Input, ...], mask: Input | None, is_causal: bool, target: targets.Target) -> bool:
    if upstream("dynamo.conversion.impl.attention:_maybe_set_fp8_softmax", since=(2, 13)) is None:
        return False

    def network(probe: Probe) -> Any:
        trt, net, floats = probe.trt, probe.net, probe.type(operands[0].type_name)

        def through_fp8(x: Input) -> Any:
            scale = probe.constant("FLOAT")
            codes = net.add_quantize(probe.ranged_input(*x), scale, probe.type("FP8")).get_output(0)
            return net.add_dequantize(codes, scale, floats).get_output(0)

        attention = net.add_attention(
            *map(through_fp8, operands), trt.AttentionNormalizationOp.SOFTMAX, is_causal
        )
        if mask is not None and not is_causal:
            attention.mask = probe.ranged_input(*mask)
        attention.normalization_quantize_to_type = probe.type("FP8")
        attention.normalization_quantize_scale = probe.constant(operands[0].type_name)
        attention.decomposable = False
        return attention.get_output(0)

    return built(network) is not None
