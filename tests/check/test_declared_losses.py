"""What the lowerings of quantized layers declare excuses no fault just past it."""

import pytest
import torch
from torch.nn.functional import linear

import trtparity
from tests.check.faults import aten, check
from tests.kernels.layers import BF16, FLOAT, HALF
from tests.quantize.sources import dq_channels, qdq
from trtparity.converters.quantization.dequantize import dequantize
from trtparity.quant import DEQUANTIZE


def plant(register, op, operation, factors):
    """Scales the channels of each result of `op` that has as many."""

    def convert(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        y = net.binary(operation, *(net.tensor(x) if torch.is_tensor(x) else x for x in args))
        return net.binary("PROD", y, net.tensor(factors[None], net.dtype(y))) if y.shape[-1] == 64 else y

    register(trtparity.converter(op), convert)


@pytest.mark.parametrize(
    ("zero_point", "op", "operation"),
    [(torch.full((64, 4), 3), aten.sub.Tensor, "SUB"), (None, aten.mul.Tensor, "PROD")],
    ids=["a second matmul", "rounded scales"],
)
@pytest.mark.parametrize("gain", [1, 0, 1.06])
def test_small_channels_beside_a_large_one(register, zero_point, op, operation, gain):
    codes, scale = torch.randint(-8, 8, (64, 128), dtype=torch.int8), (torch.rand(64, 4) + 1) / 100
    scale[0] *= 512

    def model(x):
        return linear(x, trtparity.dequantize(codes, scale, zero_point, format="int4", dtype=BF16))

    plant(register, op, operation, torch.tensor([1, *[gain] * 63], dtype=FLOAT))
    assert check(model, torch.randn(16, 128).bfloat16()).ok == (gain == 1)


def test_a_zero_point_of_the_input_declares_nothing(register):
    codes, scales = torch.randint(-127, 128, (64, 4096), dtype=torch.int8), torch.rand(64) / 100 + 0.01

    def model(x):
        return linear(qdq(x, 0.061, 0, torch.uint8), dq_channels(codes, scales))

    plant(register, aten.mul.Tensor, "PROD", torch.full((64,), 1 + 2e-4))
    assert not check(model, torch.eye(4, 4096) * 0.061)


@pytest.mark.parametrize("dtype", [FLOAT, HALF], ids=str)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_scale_that_is_rounded_to_a_factor(register, dtype, steps):
    def convert(ctx, target, args, kwargs, name):
        y = dequantize(ctx, target, args, kwargs, name)
        return trtparity.Net(ctx, f"{name}_fault").binary("PROD", y, 1 + steps * torch.finfo(dtype).eps)

    def model(codes):
        return trtparity.dequantize(codes, torch.tensor([37.3]), dtype=dtype, divide=True).abs()

    register(trtparity.converter(DEQUANTIZE), convert)
    report = check(model, torch.arange(-128, 128, dtype=torch.int8))
    assert report.ok == (not steps)
    assert steps or dtype == HALF or "rounded to an fp32 factor" in report.exemptions[0].reason


@pytest.mark.parametrize("shift", [0, 1e-6])
def test_a_sigmoid_that_is_subnormal_behind_a_group_norm(register, shift):
    def convert(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.binary("SUM", net.binary("PROD", *args), shift)

    norm = torch.nn.GroupNorm(1, 4).half()
    torch.nn.init.constant_(norm.bias, -15)
    register(trtparity.converter(aten.mul.Tensor), convert)
    report = check(torch.nn.Sequential(norm, torch.nn.SiLU()), torch.randn(2, 4, 64).half())
    assert report.ok == (not shift), str(report)
