"""Each condition under which a rebuilt matmul keeps its values, in a plain compile against eager."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import embedding, linear

import trtparity
from tests.kernels.layers import BF16, FLOAT, HALF, assert_reads, weight
from tests.quantize.sources import dq_channels, qdq
from tests.support import build
from trtparity.testing import assert_parity

TOLERANCES = {FLOAT: 1e-4, HALF: 4e-3, BF16: 3.2e-2}


def assert_close_to_its_terms(got, wanted, terms):
    """`terms` is the size of what each element sums, so a large element excuses no other."""
    finite = wanted.isfinite()
    torch.testing.assert_close(got[~finite], wanted[~finite], equal_nan=True)
    errors = (got.double() - wanted.double()).abs()
    assert (errors <= TOLERANCES[wanted.dtype] * terms.maximum(wanted.abs()))[finite].all()


def terms_of(x, w):
    return (x.double().square() @ w.double().square().T).sqrt()


def with_zero_columns(format, dtype, zero_point=3):
    """Its first 12 columns are zero, and so is all of one output."""
    groups, top = (4, 8) if format == "int4" else (1, 128)
    codes, scale = torch.randint(-top, top, (16, 128)), ((torch.rand(16, groups) + 1) / (8 * top)).to(dtype)
    codes[:, :12], codes[7], zero_points = zero_point, zero_point, torch.full((16, groups), zero_point)
    codes = codes.to(torch.int8)
    return lambda: trtparity.dequantize(codes, scale, zero_points, format=format, dtype=dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [BF16, HALF, FLOAT], ids=str)
@pytest.mark.parametrize(("format", "zero_point"), [("int4", 3), ("int4", -8), ("int8", 100)])
def test_huge_inputs_on_weights_of_zero(format, zero_point, dtype):
    w, (one, few, many) = with_zero_columns(format, dtype, zero_point), map(inputs_with_outliers, (1, 8, 24))
    one[0, 0], few[0, 1], few[1, 20] = torch.finfo(dtype).max, torch.finfo(dtype).max, math.inf
    args = [each.to(dtype) for each in (one, few, many, many)]
    sizes = ([None, None, None, {0: Dim("rows", max=32)}],)
    module, _ = build(lambda xs: [linear(x, w()) for x in xs], (args,), dynamic_shapes=sizes)
    for x, got in zip(args, module(args), strict=True):
        assert_close_to_its_terms(got, linear(x, w()), terms_of(x, w()))


def inputs_with_outliers(rows):
    x = torch.randn(rows, 128) + 2
    x[:, 5], x[1::2, :12] = 8000, -3000
    return x


def test_a_product_that_eager_rounds_before_it_adds_the_offset():
    codes, scale = torch.randint(-8, 8, (16, 128), dtype=torch.int8), (torch.rand(16, 1).bfloat16() + 1) / 64
    codes[:, :12], x = 7, inputs_with_outliers(24).bfloat16()

    def w():
        return trtparity.dequantize(codes, scale, format="int4", dtype=BF16) - 7 * scale

    got = build(lambda x: linear(x, w()), (x,))[0](x)
    assert_close_to_its_terms(got, linear(x, w()), terms_of(x, w()))


@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (24, FLOAT)], ids=["a token", "many rows"])
def test_zero_points_move_little_more_than_their_codes(rows, dtype):
    w, x = weight("int4", 2048, 1024, groups=32, dtype=BF16, zero_points=True), torch.randn(rows, 1024)
    report = assert_reads(lambda x: linear(x, w()), x.bfloat16(), "int4", dtype=dtype)
    floor = 2048 * 1024 * (1 / 2 + 4 / 32)  # with a scale and a zero point of 16 bits
    assert report.bytes_moved < 1.25 * floor + 32 * rows * (2048 + 1024)  # and fp32 between the kernels
    assert report.multiply_adds["float32"] >= rows * 2048 * 1024


def test_check_names_an_input_that_fp32_cannot_cancel():
    w, x = with_zero_columns("int4", BF16), torch.randn(24, 128).bfloat16()
    x[:, 5] = 1e10
    report = trtparity.check(lambda x: linear(x, w()), (x,), min_block_size=1)
    assert report.first_divergence.op == "aten.linear.default"
    assert "exact_rounding=True" in str(report)
    assert_parity(lambda x: linear(x, w()), (x,), exact_rounding=True)


def test_a_channel_whose_scales_fp16_cannot_hold():
    codes, scale = torch.randint(-8, 8, (16, 128), dtype=torch.int8), torch.full((16, 4), 0.01)
    codes[3], scale[3], x = 7, 1.5e-7, torch.full((12, 128), 100).half()

    def w():
        return trtparity.dequantize(codes, scale, format="int4", dtype=HALF)

    exact = linear(x.double(), codes * scale.double().repeat_interleave(32, 1))  # eager's weight is subnormal
    got, eager = build(lambda x: linear(x, w()), (x,))[0](x), linear(x, w())
    assert ((got - exact).abs() <= (eager - exact).abs() + 4e-3 * terms_of(x, w()))[:, 3].all()


def test_alpha_and_beta_bring_back_what_fp16_cannot_hold():
    signs = torch.randint(0, 2, (16, 1), dtype=torch.int8) * 2 - 1
    codes, scale = signs * torch.randint(4, 8, (16, 128), dtype=torch.int8), torch.full((16, 1), 2.0).half()

    other = -codes

    def model(x, addend):
        int8, int4 = (trtparity.dequantize(codes, scale, format=f, dtype=HALF) for f in ("int8", "int4"))
        return [
            torch.addmm(addend, x, int8.t(), alpha=1e-3, beta=1e-3),
            torch.addmm(
                addend, x * 1.5, trtparity.dequantize(other, scale * 2, dtype=HALF).t(), alpha=1e-3, beta=0
            ),
            torch.addmm(addend, x, int4.t(), alpha=1e-3, beta=0),
            torch.addmm(addend, x, with_zero_points().t(), alpha=1e-3, beta=0),
            torch.addmm(
                addend, qdq(x, 2.0), dq_channels(codes, scale.flatten()).half().t(), alpha=1e-3, beta=0
            ),
            torch.addmm(addend, qdq(x, 2.0), int8.t(), alpha=1e-3, beta=0),
            torch.addmm(addend, x / 4096, int8.t(), alpha=-1, beta=1e-8),
        ]

    def with_zero_points():
        return trtparity.dequantize(codes, scale, 6 * -signs.int(), format="int4", dtype=HALF)

    args = (torch.rand(4, 128) * 100 + 100).half(), torch.full((16,), 6e4).half()
    wanted = model(*args)
    assert all(each.isfinite().all() for each in wanted)
    torch.testing.assert_close(list(build(model, args)[0](*args)), wanted, rtol=4e-3, atol=0)


def test_an_activations_zero_point_cancels_exactly():
    """Beside one step of one input, the zero point's share of the sum is 10,000 times the result."""
    codes, scales = torch.randint(-127, 128, (8, 4096), dtype=torch.int8), torch.rand(8) / 100 + 0.01
    floats, x = torch.randn(8, 4096), torch.eye(4, 4096) * 0.061
    x[3] = 0

    def model(x):
        steps = qdq(x, 0.061, 0, torch.uint8)
        return [linear(steps, dq_channels(codes, scales)), linear(steps, floats)]

    torch.testing.assert_close(list(build(model, (x,))[0](x)), model(x), rtol=1e-6, atol=0)


def test_the_smallest_product_of_fp8_codes_beside_large_scales():
    codes, scales = torch.full((16, 512), 448.0), torch.rand(16, 1) + 8
    codes[:, 0], x = 2**-9, (torch.eye(4, 512) * 2**-9).half()
    codes, one = codes.to(torch.float8_e4m3fn), torch.ones(1, 1)

    def model(x):
        x = trtparity.dequantize(trtparity.quantize(x, one, format="fp8"), one, dtype=HALF)
        return linear(x, trtparity.dequantize(codes, scales, dtype=HALF))

    torch.testing.assert_close(build(model, (x,))[0](x), model(x), rtol=4e-3, atol=0)


def test_a_tied_table_of_odd_height_with_one_bias_for_all():
    table, bias, ids = torch.randn(7, 8), torch.tensor([0.5]), torch.tensor([[3, 6]])

    def model(ids):
        return linear(embedding(ids, table), table, bias)

    torch.testing.assert_close(build(model, (ids,))[0](ids), model(ids))
