"""Formulas keep their relative precision near zero and in their tails. float64 is the judge, not `check`."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.support import build

FUNCTIONS = {
    "expm1": torch.expm1,
    "log1p": torch.log1p,
    "softplus": functional.softplus,
    "steep softplus": lambda x: functional.softplus(x, beta=4),
    "steeper softplus": lambda x: functional.softplus(x * 64, beta=4),
    "falling softplus": lambda x: functional.softplus(x, beta=-2),
    "elu": functional.elu,
    "scaled elu": lambda x: torch.ops.aten.elu(x, 0.5, 2, 4),
    "selu": functional.selu,
    "celu": lambda x: functional.celu(x, 2),
    "logsigmoid": functional.logsigmoid,
    "mish": functional.mish,
    "silu": functional.silu,
    "glu": lambda x: functional.glu(torch.cat([x.clamp(-50, 50), x])),
}
SIZES = torch.cat([torch.logspace(-36.5, 36.5, 74), torch.linspace(0, 1, 257), torch.arange(2.0, 87)])
X = torch.cat([SIZES, -SIZES, torch.tensor([math.inf, -math.inf, math.nan])])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "steps"), [(torch.float32, 6), (torch.float16, 2), (torch.bfloat16, 2)], ids=str
)
def test_each_value_is_within_a_few_steps_of_float64(dtype, steps):
    def model(x):
        return [each(x) for each in FUNCTIONS.values()]

    x, limits = X.to(dtype), torch.finfo(dtype)
    module, _ = build(model, (x,), dynamic_shapes=({0: Dim("n", min=2, max=2048)},))
    for name, got, exact in zip(FUNCTIONS, module(x), model(x.double()), strict=True):
        tolerances = {"rtol": steps * limits.eps, "atol": steps * limits.eps * limits.tiny, "equal_nan": True}
        wanted = exact.to(dtype)
        torch.testing.assert_close(got, wanted, **tolerances, msg=lambda text, name=name: f"{name}: {text}")


def test_they_add_no_kernel_behind_a_matmul():
    layer = torch.nn.Linear(64, 64).half()
    steps = [
        torch.expm1,
        functional.softplus,
        lambda x: x.abs().log1p(),
        functional.elu,
        functional.logsigmoid,
        functional.silu,
    ]

    def model(x):
        for step in steps:
            x = step(layer(x))
        return x

    report = trtparity.check(model, (torch.randn(32, 64).half() / 4,))
    assert (report.ok, len(report.kernels)) == (True, len(steps)), str(report)


def test_a_gated_layer_with_silu_and_rsqrt_is_judged_as_those_ops():
    def model(x):
        return functional.silu(x) * (x * x).mean(-1, keepdim=True).rsqrt()

    report = trtparity.check(model, (torch.linspace(-20, 20, 400).half(),))
    assert report.ok, str(report)
    assert {"aten.silu.default", "aten.rsqrt.default"} <= {each.source_op for each in report.nodes}


def test_a_repair_may_call_silu():
    @trtparity.repair(torch.ops.aten.hardsigmoid.default)
    def by_silu(x):
        return (x / 6 + 0.5).clamp(0, 1) + functional.silu(x) * 0

    try:
        trtparity.testing.assert_parity(functional.hardsigmoid, (torch.randn(8).half(),))
    finally:
        trtparity.unregister(by_silu)
