"""Python numbers beside tensors: each is rounded where eager rounds it, and nowhere else."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.call.plain import assert_same, compiled
from tests.models.comparing import assert_one_engine
from tests.support import Function, build
from tests.targets.fake_cuda import exported_on_cuda
from trtparity.testing import assert_parity

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@each_half
def test_a_number_is_rounded_as_by_eager_on_the_cpu(dtype):
    def model(t, single):
        scaled = (t * 0.1, 0.3 * t, t / 1.7, 2.3 / t, t.div(0.3, rounding_mode=None), t * 2049, t // 0.3)
        shifted = (t + 0.1, t - 1000.1, 1000.3 - t, t < 1000.3, t % 0.3, t.clamp(max=1000.3))
        fused = (functional.leaky_relu(-t, 0.1), t.lerp(-t, 0.3), t.addcdiv(t, t.flip(0), value=0.3))
        return (t * 0.1).sin(), *scaled, *shifted, *fused, t * single, t / single, single * t, t + single

    t = torch.cat([torch.linspace(990, 1010, 32), torch.linspace(0.1, 9, 32)]).to(dtype)
    assert_one_engine(model, (t, torch.tensor(0.3)), exact=True)


def test_a_model_on_cuda_gets_the_rules_of_eagers_cuda_kernels():
    """Those add a number in fp32, and take a root in fp16 too."""

    class Model(nn.Module):
        def forward(self, t):
            return t - 1000.1, 0.3 + t, t**0.5

    t = torch.tensor([1000, 1000.5, -0.3, -math.inf]).half()
    module, _ = build(exported_on_cuda(Model(), t), (t,))
    wanted = [each.half() for each in Model()(t.float())]
    torch.testing.assert_close(list(module(t)), wanted, rtol=0, atol=0, equal_nan=True)


def test_a_number_that_is_not_exact_costs_no_kernel():
    linear, convolution = nn.Linear(32, 32).half(), nn.Conv2d(16, 16, 3).half()

    def model(factor, x, image):
        hidden = linear(x)
        scores = (hidden * (hidden * factor).sigmoid()) @ x.mT * factor
        return scores.softmax(-1) @ x, convolution((convolution(image) * factor).relu())

    args = torch.randn(2, 2, 64, 32).half(), torch.randn(1, 16, 8, 8).half()
    exact, inexact = (
        assert_parity(lambda x, image, factor=factor: model(factor, x, image), args)
        for factor in (0.125, 0.1)
    )
    assert len(inexact.kernels) <= len(exact.kernels)
    assert inexact.bytes_moved <= exact.bytes_moved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_special_exponents(dtype):
    def model(x):
        powers = [x**exponent for exponent in (0.5, -0.5, 0, 1, -1, 2, -2, 3, 1.5)]
        return *powers, 1 / powers[0], 1**x  # the reciprocal shows the sign of a zero

    assert_one_engine(
        model, (torch.tensor([-math.inf, -0.0, 0, math.inf, math.nan, -4, 4]).to(dtype),), exact=True
    )


def test_floats_from_bounded_sizes_are_pythons():
    def model(x):
        rows, columns = x.shape
        places = torch.arange(rows)
        masks = places < torch.sym_min(rows * 0.6, 40.0), places >= torch.sym_max(rows * 0.6, 7.5)
        scaled = x * (rows * math.pi), x * rows**-0.5, x.half() * (rows * math.e), x * (rows * 0.1 - 2.5)
        mixed = x + (rows * math.pi - columns * math.e), x / torch.sym_sqrt(rows * columns * 0.3)
        return *masks, *scaled, *mixed, torch.full_like(x, rows * math.pi), (x * 99).clamp(1, rows * math.pi)

    calls = [(torch.ones(rows, 2 + rows % 5),) for rows in (16, 1, *range(21, 101, 2), 50, 100)]
    sizes = {0: Dim("rows", max=100), 1: Dim("columns", max=8)}
    assert_one_engine(model, *calls, dynamic_shapes=(sizes,), exact=True)


def test_floats_from_sizes_without_a_limit():
    def shares(x):
        count = x.shape[0]
        return torch.arange(count) < torch.sym_min(count * 0.6, 40.0), x * (count / 3 + 0.1)

    def cancelling(x):
        return x * (x.shape[0] * math.pi - 355)

    calls, sizes = [(torch.ones(count),) for count in (120, 25, 45, 113)], ({0: Dim.DYNAMIC},)
    assert_one_engine(shares, *calls, dynamic_shapes=sizes, exact=True)
    module = compiled(Function(cancelling), calls[0], dynamic_shapes=sizes)
    for args in calls:
        assert_same(module(*args), cancelling(*args))
