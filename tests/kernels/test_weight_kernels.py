"""Each form of a weight-only layer reaches the kernel that reads its weight narrow."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import embedding, linear

import trtparity
from tests.kernels.layers import BF16, FLOAT, HALF, assert_reads, weight
from tests.support import assert_identical
from trtparity._host.builder import capabilities
from trtparity.testing import assert_parity

WEIGHTS = {
    "int8": ("int8", {}),
    "int8_zero_points": ("int8", {"zero_points": True}),
    "int4_per_channel": ("int4", {}),
    "int4_groups": ("int4", {"groups": 4}),
    "int4_fp32_scales": ("int4", {"groups": 4, "scale_dtype": FLOAT}),
    "int4_zero_points": ("int4", {"groups": 4, "zero_points": True}),
}
two_formats = pytest.mark.parametrize("format", ["int8", "int4"])


@pytest.mark.sweep
@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), HALF), ((2, 4), BF16), ((8,), FLOAT)], ids=str)
@pytest.mark.parametrize(("format", "options"), WEIGHTS.values(), ids=list(WEIGHTS))
def test_formats(format, options, shape, dtype):
    w, bias = weight(format, dtype=dtype, **options), torch.randn(48).to(dtype)
    assert_reads(lambda x: linear(x, w(), bias), torch.randn(*shape, 128).to(dtype), format)


@pytest.mark.convolution
@pytest.mark.parametrize("rows", [1, 8])
def test_fp8_weights_on_one_input(rows, int8_convolution):
    """TensorRT-RTX has this kernel from 1.7 on, as it has INT8 convolutions."""
    first, second, x = weight("fp8", 768, 768), weight("fp8", 768, 768), torch.randn(1, rows, 768).half()

    def model(x):
        return linear(x, first()) * linear(x, second())

    if int8_convolution:
        assert_reads(model, x, "fp8", layers=2)
    else:
        assert "To install 1.7: pip install" in assert_parity(model, (x,)).warnings[0]


@pytest.mark.parametrize("name", ["int8", "int4_groups", "int4_zero_points"])
def test_layers_on_one_input_with_a_dynamic_batch_and_length(name):
    format, options = WEIGHTS[name]
    gate, up, beside = weight(format, **options), weight(format, **options), weight(format, 16, **options)
    sizes = ({0: Dim("batch", max=3), 1: Dim("length", max=9)},)

    def model(x):
        return linear(x, gate()).tanh() * linear(x, up()), linear(x.reshape(-1, 128), beside())

    x, dtype = torch.randn(2, 4, 128).half(), FLOAT if "zero_points" in options else HALF
    report = assert_reads(model, x, format, dtype=dtype, layers=3, dynamic_shapes=sizes)
    assert not any("at compile time" in node.reason for node in report.nodes)


SPELLINGS = {
    "vector": (lambda x, w: linear(x, w), (128,)),
    "matmul": (lambda x, w: x @ w.T, (2, 3, 128)),
    "addmm": (lambda x, w: torch.addmm(x[:, :48], x, w.t(), beta=0.5, alpha=2), (1, 128)),
    "weight_first": (lambda x, w: w @ x, (2, 128, 3)),
    "matrix_times_vector": (lambda x, w: w @ x, (128,)),
    "repeated_for_bmm": (lambda x, w: torch.bmm(x, w.T.expand(2, 128, 48)), (2, 3, 128)),
    "einsum": (lambda x, w: torch.einsum("bi,oi->bo", x, w), (4, 128)),
    "einsum_weight_first": (lambda x, w: torch.einsum("oi,bsi->bso", w, x), (2, 3, 128)),
    "cut": (lambda x, w: linear(x, w[8:40, :96]), (4, 96)),
    "odd_outputs": (lambda x, w: linear(x, w[:33]), (4, 128)),
    "chunk": (lambda x, w: linear(x, w.chunk(3)[1]), (4, 128)),
    "joined": (lambda x, w: linear(x, torch.cat([w, w * 2])), (4, 128)),
    "scaled_again": (lambda x, w: linear(x, w / 3), (4, 128)),
}


@pytest.mark.sweep
@two_formats
@pytest.mark.parametrize(("layer", "shape"), SPELLINGS.values(), ids=list(SPELLINGS))
def test_spellings(layer, shape, format):
    w = weight(format, groups=4 if format == "int4" else 1)
    assert_reads(lambda x: layer(x, w()), torch.randn(shape).half(), format)


def test_einsum_on_blocks_that_no_kernel_reads():
    w = weight("int8", groups=4)
    assert (
        assert_parity(lambda x: torch.einsum("bi,oi->bo", x, w()), (torch.randn(4, 128).half(),)).engines == 1
    )


@two_formats
def test_an_odd_number_of_inputs(format):
    w = weight(format, 33, 127)
    assert_reads(lambda x: linear(x, w()), torch.randn(4, 127).half(), format)


def test_a_weight_for_each_matrix_of_a_batch():
    w = weight("int4", groups=4)
    assert_reads(lambda x: x @ w().reshape(3, 16, 128).mT, torch.randn(3, 4, 128).half(), "int4")


@two_formats
def test_a_weight_that_two_layers_use_is_stored_once(format):
    """On one DQ, the builder expands INT8 and crashes on INT4."""
    w, x = weight(format, 1024, 1024, groups=8 if format == "int4" else 1), torch.randn(4, 1024).half()

    def twice(x):
        values = w()
        return linear(linear(x, values).tanh(), values)

    once = assert_reads(lambda x: linear(x, w()), x, format)
    assert assert_reads(twice, x, format, layers=2).engine_bytes < 1.4 * once.engine_bytes


def test_a_float_layer_on_the_same_input():
    w, floats = weight("int8"), torch.randn(48, 128).half()
    report = assert_parity(lambda x: linear(x, w()) + linear(x, floats), (torch.randn(4, 128).half(),))
    assert [layer.reads[1] for layer in report.layers] == ["int8", "float16"]


def test_a_table_that_is_also_the_output_layer():
    w = weight("int4", groups=4)

    def model(ids):
        table = w()
        return linear(embedding(ids, table), table)

    assert assert_parity(model, (torch.tensor([[3, 47]]),)).layers[0].reads == ["float16", "int4"]


def test_scales_below_the_range_of_fp16_are_multiplied_in_fp32():
    codes, scale = torch.randint(-8, 8, (16, 128), dtype=torch.int8), (torch.rand(16, 4) + 1) * 2e-5
    scale[:, 0] /= 20

    def model(x):
        return linear(x, trtparity.dequantize(codes, scale, format="int4", dtype=HALF))

    assert_reads(model, 100 * torch.randn(4, 128).half(), "int4", dtype=FLOAT)


@pytest.mark.parametrize("name", WEIGHTS)
def test_exact_rounding_keeps_the_last_bit(name):
    format, options = WEIGHTS[name]
    w, identity = weight(format, **options), torch.eye(128).half()
    assert_identical(lambda x: linear(x, w()), (identity,), exact_rounding=True)
    report = assert_parity(lambda x: linear(x, w()), (identity,), exact_rounding=True)
    keeps_its_kernel = options.keys() <= {"groups"}
    assert (format in report.layers[0].reads) == keeps_its_kernel
    assert any("exact_rounding" in each for each in report.warnings) != keeps_its_kernel


def test_a_users_converter_still_gets_its_linear_layer():
    w, converted = weight("int8"), []

    @trtparity.converter(torch.ops.aten.linear.default)
    def convert(ctx, target, args, kwargs, name):
        converted.append(name)
        net = trtparity.Net(ctx, name)
        operation = net.trt.MatrixOperation
        return net.add("matrix_multiply", args[0], operation.NONE, args[1], operation.TRANSPOSE)

    try:
        assert_parity(lambda x: linear(x, w()), (torch.randn(1, 128).half(),))
    finally:
        trtparity.unregister(convert)
    assert len(converted) == 1


@pytest.mark.convolution
def test_the_probes_tell_the_kernels_from_the_types():
    assert capabilities.has("dynamic_mxfp8")
    assert not capabilities.has("mxfp8_kernel")
    assert capabilities.has("nvfp4_kernel")


def test_a_bias_is_not_stored_at_the_size_of_the_activation():
    w, bias, x = weight("int8"), torch.randn(48).half(), torch.randn(2, 64, 128).half()
    bare, biased = (assert_reads(lambda x, b=b: linear(x, w(), b).tanh(), x, "int8") for b in (None, bias))
    assert biased.bytes_moved <= bare.bytes_moved + bias.nbytes


def test_int4_that_is_widened_says_so():
    w, x = weight("int4", zero_points=True), torch.randn(4, 128).half()
    report = assert_parity(lambda x: linear(x, w()), (x,), gpu="7.5")
    assert any("INT4 codes are stored as INT8" in node.reason for node in report.nodes)
