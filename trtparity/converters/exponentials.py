"""`expm1`, `log1p`, `softplus` and `elu`, whose usual formulas pass through 1 and so lose every small value.

Near zero, a short series takes over. The two are blended and not selected, since the builder fuses no select
into a matmul. No formula relies on the rounding of `(1 + x) - 1`, which a compiler may cancel, and in each a
NaN has a way past the clips, which may drop it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtparity.converters import dtype_widening
from trtparity.converters.net import Net, Tensor
from trtparity.graph.nodes import argument, dtype_of, value_of
from trtparity.registry import converter

aten = torch.ops.aten

_SERIES_UP_TO = 0.25
"""The series are within fp32's last bit up to here, and the usual formulas within a few from half of it."""
_EXPM1 = [1 / math.factorial(power) for power in range(1, 7)]
_TWICE_ATANH = [2 / power for power in (1, 3, 5, 7)]


def _check(node: Node, settings: Any) -> str | None:
    x: Any = node.args[0]
    if value_of(node).is_complex():
        return "TensorRT has no complex numbers"
    if dtype_of(node) == torch.float64 and not settings.truncate_double:
        return "TensorRT has no float64; pass truncate_double=True to compute in float32"
    return dtype_widening.refuse_input(x) or dtype_widening.refuse_plain_int8(node, settings)


def _in_float32(op: Any) -> Callable[[Callable[[Net, Tensor], Tensor]], Any]:
    def register(formula: Callable[[Net, Tensor], Tensor]) -> Any:
        @converter(op, check=_check)
        def convert(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: Any, name: str) -> Tensor:
            net = Net(ctx, name)
            result, dtype = formula(net, net.tensor(args[0], torch.float32)), value_of(net.node).dtype
            return result if dtype == torch.float64 else net.cast(result, dtype)

        return formula

    return register


def _scaled(net: Net, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else net.binary("PROD", x, factor)


def _clipped(net: Net, x: Tensor, lowest: float, highest: float) -> Tensor:
    return net.binary("MIN", net.binary("MAX", x, lowest), highest)


def _polynomial(net: Net, x: Tensor, factors: Sequence[float]) -> Tensor:
    """`factors` go from the constant term up."""
    result = net.binary("PROD", x, factors[-1])
    for factor in reversed(factors[1:-1]):
        result = net.binary("PROD", net.binary("SUM", result, factor), x)
    return net.binary("SUM", result, factors[0])


def _blended(net: Net, size: Tensor, series: Tensor, usual: Tensor) -> Tensor:
    weight = _clipped(net, net.binary("SUB", _scaled(net, size, 2 / _SERIES_UP_TO), 1.0), 0.0, 1.0)
    excess = net.binary("PROD", series, net.binary("SUB", weight, 1.0))
    return net.binary("SUB", net.binary("PROD", usual, weight), excess)


@_in_float32(aten.expm1.default)
def expm1(net: Net, x: Tensor) -> Tensor:
    small = _clipped(net, x, -_SERIES_UP_TO, _SERIES_UP_TO)
    series = net.binary("PROD", small, _polynomial(net, small, _EXPM1))
    return _blended(net, net.unary("ABS", x), series, net.binary("SUB", net.unary("EXP", x), 1.0))


@_in_float32(aten.log1p.default)
def log1p(net: Net, x: Tensor) -> Tensor:
    """Its series is that of `2 * atanh(x / (x + 2))`."""
    small = _clipped(net, x, -_SERIES_UP_TO, _SERIES_UP_TO)
    divisor = net.binary("SUM", small, 2.0)
    ratio = net.binary("DIV", small, divisor)
    factor = net.binary("DIV", _polynomial(net, net.binary("PROD", ratio, ratio), _TWICE_ATANH), divisor)
    usual = net.unary("LOG", net.binary("SUM", x, 1.0))
    return _blended(net, net.unary("ABS", x), net.binary("PROD", small, factor), usual)


@_in_float32(aten.softplus.default)
def softplus(net: Net, x: Tensor) -> Tensor:
    """Its `exp` cannot overflow. A repair applies a threshold that is low enough to show."""
    beta = argument(net.node, "beta")
    excess = log1p(net, net.unary("EXP", net.unary("NEG", net.unary("ABS", _scaled(net, x, beta)))))
    return net.binary("SUM", net.binary("MAX" if beta > 0 else "MIN", x, 0.0), _scaled(net, excess, 1 / beta))


@_in_float32(aten.elu.default)
def elu(net: Net, x: Tensor) -> Tensor:
    alpha, scale, input_scale = (argument(net.node, name) for name in ("alpha", "scale", "input_scale"))
    at_most_one = net.unary("EXP", net.unary("NEG", net.unary("ABS", x)))  # but NaN for a NaN
    negative = net.binary("SUM", net.binary("MIN", x, 0.0), net.binary("PROD", at_most_one, 0.0))
    below = _scaled(net, expm1(net, _scaled(net, negative, input_scale)), alpha)
    return _scaled(net, net.binary("SUM", net.binary("MAX", x, 0.0), below), scale)
