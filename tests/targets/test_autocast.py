"""`enable_autocast=True` narrows floats, and nothing else."""

import pytest
import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig

from tests.call.plain import Stateful, compiled
from tests.plugin.models import BEYOND_FLOAT32, Positions, QuantizedLinear
from tests.support import assert_identical, build
from tests.weights.models import linear, quantized
from trtparity.testing import assert_parity

AUTOCAST = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}


def test_an_integer_scan_stays_exact():
    assert_identical(Positions(), (BEYOND_FLOAT32.long(),), **AUTOCAST)


def test_writes_reach_their_tensors():
    def step(self, x):
        self.a.add_(x)
        y = self.inner(self.a * 1)
        y[1:].mul_(2)
        return y

    module = compiled(model := Stateful(step), (x := torch.ones(3),), **AUTOCAST)
    for _ in range(2):
        torch.testing.assert_close(module(x).float(), model(x))


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = torch.nn.Embedding(5000, 8), torch.nn.Linear(8, 8)

    def forward(self, ids):
        y = self.linear(self.table(ids) + torch.arange(ids.shape[0], dtype=torch.float32)[:, None])
        return torch.where(ids[:, None] > 2049, y, 0.0).cummax(0).values


@pytest.mark.sweep
@pytest.mark.parametrize(
    "make",
    [
        lambda: (QuantizedLinear(zero_point=3), torch.randn(4, 32)),
        lambda: (quantized(linear(), Int8WeightOnlyConfig()), torch.randn(4, 64)),
        lambda: (quantized(linear(), Int8DynamicActivationInt8WeightConfig()), torch.randn(4, 64) * 300),
        lambda: (Masked(), torch.tensor([2049, 2051, 4999])),
    ],
    ids=["PT2E", "INT8 weights", "sums beyond fp16", "indices and masks"],
)
def test_codes_scales_indices_and_masks_keep_their_types(make):
    model, x = make()
    shapes = ({0: torch.export.Dim("rows", max=6)},)
    assert assert_parity(model, (x,), dynamic_shapes=shapes, **AUTOCAST).runs[0].error < 2e-3


def test_a_float_layer_still_runs_in_half_precision():
    x = torch.randn(4, 64)
    assert build(linear(), (x,), **AUTOCAST)[0](x).dtype == torch.float16
