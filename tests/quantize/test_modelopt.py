"""NVIDIA ModelOpt's `quantize_op`."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trtparity
from tests.beside_eager import assert_matches_eager
from tests.quantize.sources import FLOATS, around_ties, assert_codes_match
from tests.support import assert_identical, build, layers

mtq = pytest.importorskip("modelopt.torch.quantization")
op = torch.ops.tensorrt.quantize_op

AMAX = st.lists(st.floats(0.01, 90) | st.sampled_from([0.0, 127.0, 1e-9]), min_size=1, max_size=3)


@given(AMAX, st.sampled_from([2, 4, 8, 12]), st.booleans(), st.booleans(), st.sampled_from(FLOATS), st.data())
def test_integers(amax, bits, unsigned, narrow, dtype, data):
    amax = torch.tensor(amax)[:, None]
    x = around_ties(amax[:, 0].clamp(min=0.01) / (2 ** (bits - 1 + unsigned) - 1)).to(dtype)
    x, at_run_time, exact = x.abs() if unsigned else x, data.draw(st.booleans()), data.draw(st.booleans())

    def model(t, *given):
        return op(t, *(given or [amax]), bits, 0, unsigned, narrow), op(
            x, amax, bits, 0, unsigned, narrow
        ) + t * 0

    args = (x.clone(), amax) if at_run_time else (x.clone(),)
    assert_codes_match(model, args, exact, step=amax.max().item() / (2 ** (bits - 1 + unsigned) - 1))


@given(AMAX, st.sampled_from(FLOATS), st.booleans(), st.booleans())
def test_fp8(amax, dtype, at_run_time, exact):
    amax = torch.tensor(amax)[:, None]
    x = torch.cat([around_ties(amax[:, 0].clamp(min=0.01) / 448 * step) for step in (2**-9, 1, 4)], 1).to(
        dtype
    )

    def model(t, *given):
        return op(t, *(given or [amax]), 8, 4, False, False), op(x, amax, 8, 4, False, False) + t * 0

    args = (x.clone(), amax) if at_run_time else (x.clone(),)
    assert_codes_match(model, args, exact, step=amax.max().item() * 32 / 448)  # FP8's widest step


def unsigned(x):
    return op(x, torch.tensor(2.0), 8, 0, True, False)


def test_unsigned_is_honoured():
    assert_matches_eager(unsigned, (torch.rand(64) * 2,))


@pytest.mark.weekly
def test_stock_ignores_unsigned():
    assert not trtparity.check(unsigned, (torch.rand(64) * 2,), stock=True, min_block_size=1).ok


def quantized(config, model, x):
    return mtq.quantize(model.eval(), copy.deepcopy(config), lambda calibrated: calibrated(x))


def configured(weights, inputs=None):
    entries = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*weight_quantizer", "cfg": weights},
    ]
    return {
        "quant_cfg": entries + [{"quantizer_name": "*input_quantizer", "cfg": inputs}] * bool(inputs),
        "algorithm": "max",
    }


def mlp(width=256):
    return torch.nn.Sequential(torch.nn.Linear(width, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128))


CONFIGS = {
    "int8": (mtq.INT8_DEFAULT_CFG, "INT8", "native"),
    "smoothquant": (mtq.INT8_SMOOTHQUANT_CFG, "INT8", "native"),
    "fp8": (mtq.FP8_DEFAULT_CFG, "FP8", "native"),
    "int8_weights": (mtq.INT8_WEIGHT_ONLY_CFG, "INT8", "weights only"),
    "int8_per_token": (
        configured({"num_bits": 8, "axis": 0}, {"num_bits": 8, "type": "dynamic", "block_sizes": {-1: None}}),
        "INT8",
        "native",
    ),
    "fp8_per_token": (mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, "FP8", "native"),
    "int4_blocks": (mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, "INT4", "weights only"),
    "int4_awq": (mtq.INT4_AWQ_CFG, "INT4", "weights only"),
    "fp8_2d_blocks": (mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, "FP8", "weights only"),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("config", "element", "quantization"), CONFIGS.values(), ids=list(CONFIGS))
@pytest.mark.parametrize("dtype", FLOATS)
def test_configs(config, element, quantization, dtype):
    x = torch.randn(2, 5, 256, dtype=dtype)
    # The first layer's rounding flips a few codes of the second's input, and each moves a row of outputs.
    tolerance = {"INT8": 0.05, "FP8": 0.15}[element] if quantization == "native" else None
    report = assert_matches_eager(quantized(config, mlp().to(dtype), x), (x,), tolerance=tolerance)
    assert report.engines == 1
    assert report.constants[element] == 256 * 128 + 128 * 128
    assert {layer.quantization for layer in report.layers} == {quantization}


@pytest.mark.parametrize("config", [mtq.INT8_DEFAULT_CFG, mtq.FP8_DEFAULT_CFG], ids=["int8", "fp8"])
def test_what_works_on_stock_keeps_its_layers(config):
    x = torch.randn(4, 256)
    model = quantized(config, mlp(), x)
    stock, ours = (trtparity.check(model, (x,), stock=stock, min_block_size=1) for stock in (True, False))
    assert stock.engines == ours.engines == 1
    assert ours.engine_bytes <= 1.01 * stock.engine_bytes
    with mtq.utils.export_torch_mode():
        found = layers(build(model, (x,))[1])
    assert (found["QUANTIZE"], found["DEQUANTIZE"], found["ELEMENTWISE"]) == (2, 4, 2)


@pytest.mark.convolution
@pytest.mark.parametrize("config", [mtq.INT8_DEFAULT_CFG, mtq.FP8_DEFAULT_CFG], ids=["int8", "fp8"])
def test_convolutions(config, int8_convolution):
    x = torch.randn(2, 16, 8, 8)
    layers_ = (
        torch.nn.Conv2d(16, 16, 3),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(2),
        torch.nn.ConvTranspose2d(16, 8, 2, 2),
    )
    report = assert_matches_eager(quantized(config, torch.nn.Sequential(*layers_), x), (x,))
    native = int8_convolution or config is mtq.FP8_DEFAULT_CFG
    # No transposed convolution has a narrow kernel.
    assert [layer.quantization for layer in report.layers] == ["native" if native else "emulated", "emulated"]


def test_a_block_that_does_not_divide_the_axis():
    x = torch.eye(20)
    model = quantized(
        configured({"num_bits": 4, "block_sizes": {-1: 16}}), torch.nn.Linear(20, 2, bias=False), x
    )
    assert model.weight_quantizer.amax.numel() == 2 * 2
    assert assert_matches_eager(model, (x,)).constants["INT4"] == 2 * 32
    with mtq.utils.export_torch_mode():
        assert_identical(model, (x,))
