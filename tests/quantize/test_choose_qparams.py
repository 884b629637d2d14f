"""Scales computed at run time."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.beside_eager import assert_matches_eager
from tests.quantize.sources import FLOATS, around_ties, limits, qd, weight
from tests.support import assert_identical, build, outcomes

INPUTS = {
    "mixed": lambda: torch.randn(3, 5, 16) * 3,
    "positive": lambda: torch.rand(3, 5, 16) + 1,
    "negative": lambda: -torch.rand(3, 5, 16),
    "zeros": lambda: torch.zeros(3, 5, 16),
    "on_ties": lambda: torch.arange(-128, 112).reshape(3, 5, 16) / 2,
}


def per_tensor(choose, dtype):
    def model(x):
        arguments = (*choose(x, *limits(dtype), 2.0**-12, dtype), *limits(dtype), dtype)
        codes = qd.quantize_per_tensor.tensor(x, *arguments)
        return qd.dequantize_per_tensor.tensor(codes, *arguments, out_dtype=x.dtype)

    return model


def per_token(choose):
    def model(x):
        arguments = (*choose(x, torch.int8), -128, 127, torch.int8)
        return qd.dequantize_per_token(qd.quantize_per_token(x, *arguments), *arguments, x.dtype)

    return model


MODELS = {
    "affine_uint8": per_tensor(qd.choose_qparams.tensor, torch.uint8),
    "affine_int8": per_tensor(qd.choose_qparams.tensor, torch.int8),
    "symmetric_int8": per_tensor(qd.choose_qparams_symmetric.tensor, torch.int8),
    "symmetric_uint8": per_tensor(qd.choose_qparams_symmetric.tensor, torch.uint8),
    "per_token": per_token(qd.choose_qparams_per_token),
    "per_token_asymmetric": per_token(qd.choose_qparams_per_token_asymmetric),
    "per_token_asymmetric_impl": per_token(qd._choose_qparams_per_token_asymmetric_impl),
}


@pytest.mark.sweep
@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
@pytest.mark.parametrize("dtype", FLOATS)
def test_values_are_eagers(model, dtype):
    inputs = [make().to(dtype) for make in INPUTS.values()]
    module, _ = build(model, inputs[:1], exact_rounding=True)
    for x in inputs:
        torch.testing.assert_close(module(x), model(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_linear_layer_runs_on_int8(model, dtype):
    kernel, bias = weight(8, 16, out=dtype), torch.randn(8, dtype=dtype)
    x, shapes = INPUTS["mixed"]().to(dtype), ({0: Dim("batch", max=4), 1: Dim("tokens", max=7)},)
    report = assert_matches_eager(
        lambda x: functional.linear(model(x), kernel(), bias), (x,), dynamic_shapes=shapes
    )
    assert [layer.quantization for layer in report.layers] == ["native"]
    assert outcomes(report, "quantize") == {"native"}


@pytest.mark.parametrize("zero_point", [0, 1, -77, 100])
def test_true_ties_fall_as_in_float64(zero_point):
    """With few bits in the scale, `x / scale` is exactly a tie, and float64's reciprocal decides."""
    scales = torch.cat([torch.arange(1.0, 400.0) / 1024, torch.rand(50) * 1e6, -torch.rand(9)])[:, None]
    zero_points = torch.full(scales.shape, zero_point)

    def model(x, scales):
        arguments = (-128, 127, torch.int8)
        return (
            qd.quantize_per_token(x, scales.double(), zero_points, *arguments),
            qd.quantize_per_channel(x, scales.double().flatten(), zero_points.flatten(), 0, *arguments),
        )

    x = around_ties(scales[:, 0])
    assert not torch.equal(
        model(x, scales)[0], (x.double() / scales + zero_point).round().clamp(-128, 127).char()
    )
    assert_identical(model, (x, scales), exact_rounding=True)
