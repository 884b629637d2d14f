"""GPTQ's and AWQ's tensors, which the model's own code unpacks from int32."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from benchmarks.checkpoint_writers import PackedLinear
from tests.kernels.layers import FLOAT, HALF, assert_reads
from tests.weights.models import Holding
from trtparity.testing import assert_parity

LAYOUTS = {"gptq": ("gptq", torch.arange), "awq": ("awq", torch.arange), "ordered": ("gptq", torch.randperm)}


def layer(name, inputs=256, dtype=HALF, **options):
    layout, order = LAYOUTS[name]
    return PackedLinear(nn.Linear(inputs, 48, dtype=dtype), layout, order(inputs), **{"group": 64, **options})


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_kernel_reads_int4(name):
    x, sizes = torch.randn(2, 3, 256, dtype=HALF), ({1: Dim("length", max=8)},)
    report = assert_reads(layer(name), x, "int4", dtype=FLOAT, dynamic_shapes=sizes)
    assert report.constants["INT4"] == 256 * 48
    assert report.constants["FLOAT"] < 256 * 48 / 16


@pytest.mark.parametrize("name", ["awq", "ordered"])
def test_one_token_reads_the_codes_once(name):
    report = assert_reads(layer(name), torch.randn(1, 256, dtype=HALF), "int4")
    assert report.bytes_moved < 256 * 48


@pytest.mark.parametrize("name", LAYOUTS)
def test_exact_rounding_keeps_every_bit(name):
    report = assert_parity(layer(name), (torch.eye(256, dtype=HALF),), exact_rounding=True)
    assert (report.runs[0].error, report.constants["INT4"]) == (0, 256 * 48)


def test_a_short_last_group_in_activation_order():
    assert_reads(layer("ordered", inputs=160), torch.randn(3, 160, dtype=HALF), "int4")


def test_eight_bits_in_activation_order_stay_narrow():
    report = assert_parity(layer("ordered", bits=8), (torch.randn(3, 256, dtype=HALF),))
    assert report.constants["INT8"] == 256 * 48
    assert report.constants["HALF"] < 256 * 48 / 16


def test_layers_on_one_input_each_keep_their_order():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([layer("ordered"), layer("ordered"), layer("gptq")])

        def forward(self, x):
            return [each(x) for each in self.layers]

    assert_reads(Both(), torch.randn(3, 256, dtype=HALF), "int4", layers=3)


def nibbles(words):
    return torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], -1).flatten(1)


def in_groups(words, scales, zeros):
    return ((nibbles(words).view(48, 4, 64) - zeros[..., None]) * scales[..., None]).flatten(1)


SPELLINGS = {
    "outputs_first": lambda x, q, s, z, g: nn.functional.linear(x, (nibbles(q) - z[:, g]) * s[:, g]),
    "zeros_scaled": lambda x, q, s, z, g: x @ (nibbles(q) * s[:, g] - (z * s)[:, g]).T.contiguous(),
    "einsum": lambda x, q, s, z, g: torch.einsum("ti,oi->to", x, (nibbles(q) - z[:, g]) * s[:, g]),
    "reshaped": lambda x, q, s, z, g: x @ in_groups(q, s, z).T,
    "weight_reordered": lambda x, q, s, z, g: x @ in_groups(q, s, z)[:, g.argsort(stable=True)].T,
}


@pytest.mark.parametrize("forward", SPELLINGS.values(), ids=list(SPELLINGS))
def test_other_ways_to_write_it(forward):
    model = Holding(
        forward,
        q=torch.randint(-(2**31), 2**31, (48, 32), dtype=torch.int32),
        s=((torch.rand(48, 4) + 0.5) / 100).half(),
        z=torch.randint(6, 10, (48, 4), dtype=torch.int32),
        g=torch.randperm(256) // 64,
    )
    assert_reads(model, torch.randn(3, 256, dtype=HALF), "int4")


def test_scales_that_repeat_by_chance_make_no_groups():
    model = Holding(
        SPELLINGS["outputs_first"],
        q=torch.randint(-(2**31), 2**31, (2048, 32), dtype=torch.int32),
        s=((torch.rand(2048, 4) + 1) / 128).bfloat16(),
        z=torch.randint(6, 10, (2048, 4), dtype=torch.int32),
        g=torch.randperm(256) // 64,
    )
    assert_reads(model, torch.randn(3, 256).bfloat16(), "int4")
