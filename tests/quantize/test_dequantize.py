"""PT2E's dequantize ops: weights come out as eager's very values, and stay narrow."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.beside_eager import assert_matches_eager
from tests.quantize.sources import FLOATS, dq, dq_channels, limits, q, qd, qdq
from tests.support import assert_identical, build, layers, outcomes


def all_codes(dtype, channels=3):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).repeat(channels, 1)
    return codes.float().nan_to_num(0, 0, 0).to(dtype)


def read(weight):
    """A model whose output is the weight, with something to do at run time."""
    return lambda x: weight() + x


@given(
    st.sampled_from([torch.int8, torch.uint8]),
    st.sampled_from([*FLOATS, torch.float64]),
    st.sampled_from(FLOATS),
    st.sampled_from([None, torch.int64, torch.int32, "own"]),
    st.integers(-2, 1),
    st.booleans(),
)
def test_per_channel(dtype, scale_dtype, out, zero_point_dtype, axis, constant):
    codes = all_codes(dtype).movedim(0, axis).contiguous()
    scales = torch.rand(3, dtype=torch.float64).to(scale_dtype)
    zero_point_dtype = dtype if zero_point_dtype == "own" else zero_point_dtype
    zero_points = zero_point_dtype and torch.randint(*limits(dtype), (3,), dtype=zero_point_dtype)
    if constant:
        model, x = read(lambda: dq_channels(codes, scales, zero_points, axis, out)), torch.zeros(1, dtype=out)
        assert assert_matches_eager(model, (x,)).constants["INT8"] == codes.numel()
    else:
        model, x = lambda given: dq_channels(given, scales, zero_points, axis, out), codes
    assert_identical(model, (x,))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn])
@pytest.mark.parametrize("zero_point", [0, 128, 7])
def test_per_tensor_codes_as_constant_and_as_input(dtype, zero_point):
    codes = all_codes(dtype)

    def model(x, given):
        return [dq(each, 0.013, zero_point, out) + x.to(out) for each in (codes, given) for out in FLOATS]

    assert_identical(model, (torch.zeros(1), codes.clone()))


@pytest.mark.sweep
@pytest.mark.parametrize("out", FLOATS)
@pytest.mark.parametrize(
    ("odd", "outcome"),
    [
        (0.0, "native"),
        (1e-9, "native"),
        (-0.02, "emulated"),
        (torch.inf, "emulated"),
        (torch.nan, "emulated"),
        (1e-42, "emulated"),
    ],
)
def test_odd_weight_scales(odd, outcome, out):
    codes, scales = all_codes(torch.int8), torch.tensor([0.5, odd, 0.01])
    model, x = read(lambda: dq_channels(codes, scales, out=out)), torch.zeros(1, dtype=out)
    report = assert_matches_eager(model, (x,))
    assert outcomes(report, "dequantize") == {outcome}
    assert report.constants["INT8"] == codes.numel()
    assert_only_sound_scales_reach_typed_layers(assert_identical(model, (x,)))


@pytest.mark.parametrize("odd", [0.0, -0.05, torch.inf, torch.nan])
def test_odd_activation_scales(odd):
    scales, zero_points = torch.tensor([0.1, odd]), torch.zeros(2, dtype=torch.int64)

    def model(x):
        return dq_channels(qd.quantize_per_channel(x, scales, zero_points, 0, -128, 127, torch.int8), scales)

    assert_only_sound_scales_reach_typed_layers(assert_identical(model, (torch.randn(2, 50),)))


def assert_only_sound_scales_reach_typed_layers(partition):
    from trtparity._host.loading import tensorrt
    from trtparity.checking.explain.outcomes import layer_type

    everything = [partition.network.get_layer(i) for i in range(partition.network.num_layers)]
    producers = {layer.get_output(0).name: layer for layer in everything}
    for layer in everything:
        if layer_type(layer) in ("QUANTIZE", "DEQUANTIZE"):
            constant = producers[layer.get_input(1).name]
            constant.__class__ = tensorrt().IConstantLayer
            scale = torch.tensor(constant.weights)
            assert scale.dtype == torch.float32
            assert (scale.isfinite() & (scale >= torch.finfo(torch.float32).tiny)).all()


def test_int32_bias():
    bias, kernel = torch.tensor([100000, -3], dtype=torch.int32), torch.ones(2, 1, 1, 1, dtype=torch.int8)

    def model(x):
        return functional.conv2d(qdq(x, 0.1), dq(kernel, 0.1), dq(bias, 0.5))

    x = torch.zeros(1, 1, 1, 1)
    assert model(x).flatten().tolist() == [50000, -1.5]
    assert_identical(model, (x,))
    assert any("compile time" in node.reason for node in assert_matches_eager(model, (x,)).nodes)


def test_int32_codes_as_input():
    codes, scales = (
        torch.tensor([[2**31 - 1, -(2**24) - 1, 100000, -3]], dtype=torch.int32),
        torch.tensor([0.3]),
    )
    assert_identical(
        lambda x: (dq(x, 0.3), dq(x, 0.3, 5), dq_channels(x, scales, torch.tensor([7]))), (codes,)
    )


def test_bf16_convolution_with_fp8_weights_stays_bf16():
    codes = torch.randn(4, 4, 1, 1).to(torch.float8_e4m3fn)
    x = torch.randn(1, 4, 3, 3, dtype=torch.bfloat16)

    def model(x):
        return functional.conv2d(x, dq(codes, 0.02, out=torch.bfloat16))

    assert set(assert_matches_eager(model, (x,)).constants) == {"FP8", "FLOAT"}
    network = build(model, (x,))[1].network
    assert "HALF" not in {network.get_layer(i).get_output(0).dtype.name for i in range(network.num_layers)}


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn])
def test_weights_are_narrow_in_the_built_engine(dtype):
    codes, scales = (torch.rand(1024, 1024) * 120).to(dtype), torch.rand(1024) + 0.1
    zero_points = torch.randint(200, 255, (1024,)) if dtype == torch.uint8 else None

    def model(x):
        return functional.linear(
            x, dq_channels(codes, scales, zero_points) if zero_points is not None else dq(codes, 0.1)
        )

    assert assert_matches_eager(model, (torch.randn(2, 1024),)).engine_bytes < 1.3 * codes.numel()


def test_a_weight_quantized_in_the_graph_is_stored_as_codes():
    floats = torch.randn(8, 16)
    report = assert_matches_eager(lambda x: functional.linear(x, qdq(floats, 0.02)), (torch.randn(2, 16),))
    assert report.constants == {"INT8": floats.numel(), "FLOAT": 2}  # its scale, and a sign
    assert "QUANTIZE" not in layers(build(lambda x: x @ qdq(floats, 0.02), (torch.randn(2, 8),))[1])


def test_codes_looked_up_before_their_dequantize():
    table = q(torch.randn(20, 8), 0.02)
    assert_identical(lambda ids: dq(functional.embedding(ids, table), 0.02), (torch.tensor([[3, 0, 19]]),))
