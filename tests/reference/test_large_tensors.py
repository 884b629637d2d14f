"""Layers that go through a large tensor in slices, and runs that are not repeated."""

import pytest
import torch
import torch.nn.functional as F

from tests.allocations import largest_tensors
from tests.reference.networks import assert_same, masked_attention, trt
from trtparity import reference

ROWS, COLUMNS = 2100, 1024
"""Three slices, of which the last is short."""


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_large_factor_is_never_whole_in_fp32(net, side):
    weight, x = torch.randint(-3, 4, (1, ROWS, COLUMNS)).half(), torch.randint(-3, 4, (2, 3, COLUMNS)).half()
    a, b = (weight, x) if side == "left" else (x, weight)
    product = net.matrix_multiply(
        net.input(a), trt.MatrixOperation.NONE, net.input(b), trt.MatrixOperation.TRANSPOSE
    )
    with largest_tensors() as largest:
        got = net.run(product)
    assert_same(got, (a.float() @ b.float().mT).half())
    assert largest[torch.float32] <= 2 * 2**20


@pytest.mark.parametrize("scales", [(ROWS,), (ROWS, COLUMNS // 32), (ROWS // 100, COLUMNS)], ids=str)
def test_a_large_int4_weight_is_unpacked_and_dequantized_in_slices(net, scales):
    codes, scale = torch.randint(-8, 8, (ROWS, COLUMNS)), (torch.rand(scales) + 0.5).half()
    packed = (codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4).to(torch.uint8)
    weight = net.constant((ROWS, COLUMNS), net.weights(packed, trt.int4, codes.numel()))
    values = net.dequantize(weight, net.const(scale), trt.float16, axis=0)
    with largest_tensors() as largest:
        got = net.run(values)
    spread = F.interpolate(scale.float().reshape(1, 1, scales[0], -1), codes.shape, mode="nearest-exact")
    assert_same(got, (codes * spread[0, 0]).half())
    assert largest[torch.float32] <= 2**20


def test_a_large_tensor_is_quantized_in_slices(net):
    x, scale = torch.randn(ROWS, COLUMNS), torch.rand(ROWS) / 50 + 0.01
    got = net.run(net.quantize(net.input(x), net.const(scale), trt.int8, axis=0))
    assert_same(got, (x / scale[:, None]).round().clamp(-128, 127).to(torch.int8))


@pytest.mark.parametrize("masking", ["bool", "float", "UPPER_LEFT", "LOWER_RIGHT"])
def test_attention_never_holds_all_scores(net, masking):
    query, key, value = torch.randn(1, 4, 700, 8), torch.randn(1, 2, 800, 8), torch.randn(1, 2, 800, 8)
    mask = {
        "bool": torch.rand(1, 1, 700, 800) > 0.5,
        "float": torch.randn(1, 1, 700, 800),
        "UPPER_LEFT": torch.ones(700, 800).tril().bool(),
        "LOWER_RIGHT": torch.ones(700, 800).tril(100).bool(),
    }[masking]
    attention = masked_attention(net, (query, key, value), masking, mask)
    with largest_tensors() as largest:
        got = net.run(attention.get_output(0))
    wanted = F.scaled_dot_product_attention(query, key, value, mask, scale=1.0, enable_gqa=True)
    torch.testing.assert_close(got, wanted)
    assert largest[torch.float32] <= 2**20


def test_a_run_is_reused_only_for_the_same_bits_and_if_no_tap_changed_it(net):
    y = net.binary("DIV", net.const([1.0]), net.input(torch.zeros(1)))
    evaluator = net.evaluator(y)

    def run(x, tap=None):
        with largest_tensors() as largest:
            result = evaluator.run({"x0": x}, tap)[y.name]
        return result, "div" in largest.ops

    with reference.reusing_runs():
        x = torch.zeros(1)
        run(x, lambda name, value: value)[0].zero_()
        assert run(x) == (torch.inf, False)
        assert run(x.neg_()) == (-torch.inf, True)
        assert run(x.fill_(2), lambda name, value: value * 3) == (4.5, True)
        assert run(x) == (0.5, True)
    assert run(x) == (0.5, True)
