"""What happens where no kernel reads a weight narrow, and FP8 attention."""

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import linear

import trtparity
from tests.kernels.layers import BF16, HALF, name_of, warnings_in, weight
from tests.quantize.sources import dq_channels, qdq
from tests.support import build, outcomes
from tests.weights import models
from trtparity.lowering.quantization.weights import expansion
from trtparity.testing import assert_parity

FP8 = torch.float8_e4m3fn


@pytest.fixture
def in_groups():
    first, second = weight("int8", 256, 256, groups=8), weight("int8", 256, 256, groups=8)
    return lambda x: linear(linear(x, first()).relu(), second()), (torch.randn(2, 256).half(),)


def test_by_default_a_weight_without_a_kernel_moves_what_a_float_one_moves(in_groups, caplog):
    build(*in_groups)
    (message,) = warnings_in(caplog)
    assert all(words in message for words in ("2 narrow", "stored as floats", 'prefer="size"'))
    report = assert_parity(*in_groups, against_float=True)
    assert (report.warnings, report.time_against_float) == ([message], 1)
    assert report.bytes_moved == pytest.approx(2 * 256 * 256 * 2, rel=0.05)


def test_by_default_an_engine_grows_only_so_far(in_groups, monkeypatch):
    monkeypatch.setattr(expansion, "MOST_ADDED_BYTES", 100_000)
    report = assert_parity(*in_groups)
    assert report.constants["INT8"] == 2 * 256 * 256
    assert all(words in report.warnings[0] for words in ("every call", 'prefer="speed"'))


@pytest.mark.parametrize(("rows", "reads"), [(16, "int4"), (64, "float16")])
def test_zero_points_get_their_fp32_kernel_only_while_it_is_faster(rows, reads):
    w = weight("int4", 1024, 1024, groups=8, zero_points=True)
    report = assert_parity(lambda x: linear(x, w()), (torch.randn(rows, 1024).half(),), against_float=True)
    assert reads in report.layers[0].reads
    assert report.time_against_float <= 1


@pytest.mark.usefixtures("narrow_weights")
def test_preferring_size_keeps_weights_narrow_and_warns_once(in_groups, caplog):
    build(*in_groups)
    (message,) = warnings_in(caplog)
    assert all(words in message for words in ("2 narrow", "every call", "2.5 times", 'prefer="speed"'))
    report = assert_parity(*in_groups)
    assert report.warnings == [message]
    assert message in " ".join(str(report).split())
    assert report.constants["INT8"] == 2 * 256 * 256
    assert [layer.reads for layer in report.layers] == [["float16", "float16"]] * 2
    assert report.bytes_moved == pytest.approx(2.5 * 2 * 256 * 256 * 2, rel=0.05)


def test_preferring_speed_moves_what_float_weights_move(in_groups, caplog):
    with trtparity.enabled(prefer="speed"):
        report = assert_parity(*in_groups)
    assert not warnings_in(caplog)
    assert not report.warnings
    assert "INT8" not in report.constants
    assert "stored as floats" in report.layers[0].advice
    assert report.bytes_moved == pytest.approx(2 * 256 * 256 * 2, rel=0.05)


def test_preferring_speed_keeps_what_a_kernel_reads_and_tables():
    fused, table = weight("int4", groups=4), weight("int8", 10, 128, groups=4)
    report = assert_parity(
        lambda ids: linear(functional.embedding(ids, table()), fused()),
        (torch.tensor([1, 9]),),
        prefer="speed",
    )
    assert (report.constants["INT4"], report.constants["INT8"]) == (48 * 128, 10 * 128)


def test_an_unknown_preference_changes_nothing():
    with pytest.raises(ValueError, match="'size' or 'speed'"):
        trtparity.enable(prefer="fast")
    assert trtparity.plugin.current_options() is None


def test_mx_layers_are_not_native_without_a_kernel():
    model = trtparity.prepare(models.quantized(models.linear(dtype=BF16), models.mx(models.FP8)))
    report = assert_parity(model, (models.varied(4, 64, dtype=BF16),), prefer="size")
    (layer,) = report.layers
    assert (layer.quantization, layer.reads[0]) == ("emulated", "bfloat16")
    # TensorRT-RTX 1.7 reads this weight narrow, though not the activation.
    assert (layer.reads[1], "every call" in layer.advice) in [("bfloat16", True), ("fp8", False)]


def test_mxfp4_is_recoded_for_the_int8_kernel():
    layer = torch.nn.Sequential(torch.nn.Linear(128, 32, dtype=BF16))
    model = trtparity.prepare(models.quantized(layer, models.mx(models.FP4)))
    report = assert_parity(model, (torch.randn(4, 128).bfloat16(),))
    assert report.layers[0].reads == ["bfloat16", "int8"]


@pytest.mark.convolution
@pytest.mark.parametrize("prefer", ["size", "auto"])
def test_int8_convolutions_run_narrow_or_the_user_is_told(prefer, int8_convolution, caplog):
    codes, scales = torch.randint(-127, 128, (32, 32, 3, 3), dtype=torch.int8), torch.rand(32) / 99 + 0.01
    x = torch.randn(1, 32, 8, 8)
    report = assert_parity(
        lambda x: functional.conv2d(qdq(x, 0.03), dq_channels(codes, scales)), (x,), prefer=prefer
    )
    assert report.layers[0].reads == ["int8" if int8_convolution else "float32"] * 2
    assert report.warnings == warnings_in(caplog)
    assert (
        "1.7, which has one, or the float model is faster" in "".join(report.warnings)
    ) != int8_convolution
    assert ("INT8" in report.constants) == (int8_convolution or prefer == "size")


@pytest.mark.convolution
@pytest.mark.parametrize("axis", [0, 1])
def test_a_transposed_convolution_keeps_its_q_and_dq(axis):
    codes = torch.randint(-127, 128, (8, 6, 3, 3), dtype=torch.int8)
    scales = torch.rand(codes.shape[axis]) / 99 + 0.01

    def model(x):
        return functional.conv_transpose2d(qdq(x, 0.03), dq_channels(codes, scales, axis=axis), stride=2)

    report = assert_parity(model, (torch.randn(1, 8, 5, 5),))
    assert outcomes(report, "quantize") == {"native"}
    assert report.layers[0].reads == ["float32"] * 2
    assert "transposed convolution" in report.layers[0].advice


@pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)
@pytest.mark.parametrize(("format", "codes"), [("int8", torch.int8), ("fp8", FP8)])
def test_weight_scales_in_16_bits_beside_an_fp32_activation_scale(format, codes, dtype):
    w = weight(format, dtype=dtype)
    report = assert_parity(lambda x: linear(qdq(x, 0.03, 0, codes), w()), (torch.randn(4, 128).to(dtype),))
    assert (report.layers[0].quantization, report.layers[0].reads) == ("native", [format] * 2)


def attention(length, dtype=HALF, **options):
    def through_fp8(x):
        scale = torch.full([1] * 4, 0.01)
        return trtparity.dequantize(trtparity.quantize(x, scale, format="fp8"), scale, dtype=dtype)

    def model(query, key, value):
        return functional.scaled_dot_product_attention(*map(through_fp8, (query, key, value)), **options)

    return model, tuple(torch.randn(1, 2, length, 64).to(dtype) for _ in range(3))


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"attn_mask": torch.randn(32, 32).half()}], ids=len
)
def test_fp8_attention_gets_its_kernel_only_on_request(options):
    default, fast = (assert_parity(*attention(32, **options), prefer=each) for each in ("auto", "speed"))
    assert (default.layers[0].quantization, default.layers[0].reads) == ("emulated", ["float16"] * 3)
    assert 'prefer="speed"' in default.layers[0].advice
    assert (fast.layers[0].quantization, fast.layers[0].reads) == ("native", ["fp8"] * 3)
    saved = 2 * sum(each.numel() for each in attention(32)[1])  # a byte less to write, and to read
    assert fast.bytes_moved <= default.bytes_moved - saved


@pytest.mark.parametrize(("length", "dtype"), [(7, HALF), (32, torch.float32)], ids=str)
def test_fp8_attention_without_a_kernel_still_builds(length, dtype):
    (layer,) = assert_parity(*attention(length, dtype), prefer="speed").layers
    assert layer.quantization == "emulated"
    assert "prefer" not in layer.advice


@pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)
def test_scales_per_channel_do_not_make_a_16_bit_layer_write_fp32(dtype):
    w, bias = weight("int8", 256, 256, dtype=dtype), torch.randn(256).to(dtype)
    x = torch.full((64, 256), 3.8).to(dtype) * w()[:64].sign()  # the largest sums that codes can give
    report = assert_parity(lambda x: linear(qdq(x, 0.03), w(), bias), (x,))
    assert [kernel.writes for kernel in report.kernels if kernel.kind == "gemm"] == [[name_of(dtype)]]
