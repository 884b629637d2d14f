"""Our layers keep to the types that standard TensorRT documents, since no test here can build with it."""

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.documented_types import undocumented, undocumented_in
from tests.support import assert_identical, build
from trtparity._host.builder.layers import layers_of
from trtparity.quant import FORMATS
from trtparity.testing import assuming

LENGTHS = {"static": None, "bounded": ({1: Dim("length", max=7)},), "unbounded": ({1: Dim("length")},)}


@pytest.mark.parametrize("length", LENGTHS)
def test_int64_scans(length):
    def model(x):
        return x.cummax(1), x.cummin(1).values, x.cumprod(1)

    x = torch.tensor([[3, -(2**40), 5, 2**40 + 1, 1, -1], [-1, 2, -3, 2, 0, 7]])
    assert undocumented_in(assert_identical(model, (x,), dynamic_shapes=LENGTHS[length]).network) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.bool], ids=str)
def test_other_scans(dtype):
    def model(x):
        logs = [x.logcumsumexp(0)] if dtype.is_floating_point else []
        return x.cummax(0).values, x.cumprod(0), x.cumsum(0), *logs

    with assuming(cumulative=dtype.is_floating_point):
        assert undocumented_in(build(model, (torch.ones(5, dtype=dtype),))[1].network) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_quantize_and_dequantize(dtype):
    scale = torch.full((1, 1), 0.3)
    weights = {name: trtparity.quantize(torch.randn(8, 32), scale, format=name) for name in FORMATS}

    def model(x):
        for name, codes in weights.items():
            zero = torch.ones(1, 1, dtype=torch.int32) if name == "uint8" else None
            own = trtparity.quantize(x, scale, zero, format=name)
            yield trtparity.dequantize(own, scale, zero, format=name, dtype=dtype)
            yield x + trtparity.dequantize(codes, scale, format=name, dtype=dtype)

    _, partition = build(lambda x: tuple(model(x)), (torch.randn(8, 32).to(dtype),))
    assert undocumented_in(partition.network) == []


def test_the_walk_finds_a_filled_int64_slice():
    _, partition = build(lambda x: x.cummax(0).values, (torch.ones(5, dtype=torch.int64),))
    network = partition.network
    layer = network.add_slice(network.get_input(0), (-1,), (6,), (1,))
    layer.mode = type(layer.mode).FILL
    assert list(undocumented(layers_of(network)[-1:])) == ["SLICE FILL reads INT64"]
