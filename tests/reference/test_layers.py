"""Precision, and the layers and options that ONNX's node tests do not reach, against eager PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.reference.networks import assert_same, masked_attention, trt

HALVES = [torch.float16, torch.bfloat16]
LARGE = torch.tensor([2**53 + 1, -(2**53) - 3, 2**60 + 7])


def scan(net, x):
    return net.cumulative(
        net.input(x), net.const(torch.tensor(0, dtype=torch.int32)), trt.CumulativeOperation.SUM, False, False
    )


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_cumulative_rounds_after_each_step(net, dtype):
    x = torch.ones(5, 2, dtype=dtype)
    x[0] = 2 / torch.finfo(dtype).eps  # from here on, adding 1 changes nothing
    got = net.run(scan(net, x))
    assert_same(got, torch.stack(list(itertools.accumulate(x))))
    assert not torch.equal(got, x.cumsum(0))


def test_cumulative_wraps_in_int32(net):
    x = torch.full((3,), 2**30, dtype=torch.int32)
    assert_same(net.run(scan(net, x)), x.cumsum(0, dtype=torch.int32))


def reduced(op):
    return lambda net, x: net.reduce(net.input(x), getattr(trt.ReduceOperation, op), 1, False)


def by_two(op):
    return lambda net, x: net.binary(op, net.input(x), net.const([2]))


INT64_LAYERS = {
    "cumulative": (scan, LARGE.cumsum(0)),
    "reduce_sum": (reduced("SUM"), LARGE.sum()),
    "reduce_max": (reduced("MAX"), LARGE.max()),
    "reduce_avg": (reduced("AVG"), LARGE.sum() // 3),
    "div": (by_two("DIV"), LARGE.div(2, rounding_mode="trunc")),
    "floor_div": (by_two("FLOOR_DIV"), LARGE // 2),
    "prod": (by_two("PROD"), LARGE * 2),
    "abs": (lambda net, x: net.unary(net.input(x), trt.UnaryOperation.ABS), LARGE.abs()),
    "relu": (lambda net, x: net.activation(net.input(x), trt.ActivationType.RELU), LARGE.relu()),
    "top_k": (lambda net, x: net.topk(net.input(x), trt.TopKOperation.MAX, 2, 1)[0], LARGE.topk(2).values),
    "fill": (
        lambda net, x: net.fill((3,), trt.FillOperation.LINSPACE, trt.int64, alpha=2**53 + 1, beta=2),
        torch.arange(3) * 2 + 2**53 + 1,
    ),
    "padding_slice": (
        lambda net, x: net.slice(
            net.input(x), (0,), (4,), (1,), mode=trt.SampleMode.FILL, inputs={4: net.const(x[0])}
        ),
        LARGE[[0, 1, 2, 0]],
    ),
}


@pytest.mark.parametrize(("build", "wanted"), INT64_LAYERS.values(), ids=list(INT64_LAYERS))
def test_int64_is_exact(net, build, wanted):
    assert_same(net.run(build(net, LARGE)), wanted)


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_accumulate_in_fp32(net, dtype):
    a, b = torch.rand(3, 4096).to(dtype), torch.rand(4096, 2).to(dtype)
    x, plain = net.input(a), trt.MatrixOperation.NONE
    product, total, softmax = net.run(
        net.matrix_multiply(x, plain, net.const(b), plain),
        net.reduce(x, trt.ReduceOperation.SUM, 2, False),
        net.softmax(x, axes=2),
    )
    assert_same(product, (a.float() @ b.float()).to(dtype))
    assert_same(total, a.float().sum(1).to(dtype))
    assert_same(softmax, a.float().softmax(1).to(dtype))


def test_each_layer_rounds_to_its_own_type(net):
    x, one = net.input(torch.tensor([2048.0]).half()), net.const(torch.ones(1).half())
    assert net.run(net.binary("SUM", net.binary("SUM", x, one), one)).item() == 2048


def test_the_callers_autocast_does_not_reach_the_layers(net):
    x, plain = torch.randn(4, 4), trt.MatrixOperation.NONE
    with torch.autocast("cpu"):
        got = net.run(net.matrix_multiply(net.input(x), plain, net.const(x), plain))
    assert_same(got, x @ x)


@pytest.mark.parametrize(
    ("left", "right", "shapes", "equation"),
    [
        ("VECTOR", "NONE", [(2, 3), (2, 3, 4)], "bk,bkn->bn"),
        ("TRANSPOSE", "VECTOR", [(2, 3, 4), (2, 3)], "bkm,bk->bm"),
        ("VECTOR", "VECTOR", [(2, 3), (2, 3)], "bk,bk->b"),
        ("NONE", "TRANSPOSE", [(2, 4, 3), (1, 5, 3)], "bmk,bnk->bmn"),
    ],
)
def test_matrix_operations(net, left, right, shapes, equation):
    a, b = (torch.randint(9, shape).float() for shape in shapes)
    left, right = (getattr(trt.MatrixOperation, name) for name in (left, right))
    got = net.run(net.matrix_multiply(net.input(a), left, net.input(b), right))
    assert_same(got, torch.einsum(equation, a, b))


def test_grouped_deconvolution_with_output_padding(net):
    x, kernel, bias = torch.randn(2, 4, 5, 5), torch.randn(4, 3, 3, 3), torch.randn(6)
    settings = {
        "num_groups": 2,
        "stride_nd": (2, 2),
        "dilation_nd": (1, 2),
        "pre_padding": (1, 1),
        "post_padding": (0, 1),
    }
    got = net.run(
        net.deconvolution_nd(net.input(x), 6, (3, 3), net.weights(kernel), net.weights(bias), **settings)
    )
    torch.testing.assert_close(got, F.conv_transpose2d(x, kernel, bias, 2, 1, (1, 0), 2, (1, 2)))


@pytest.mark.parametrize("excludes", [False, True])
def test_average_pooling_that_rounds_up(net, excludes):
    x = torch.randn(1, 2, 6, 6)
    settings = {"stride_nd": (2, 2), "padding_nd": (1, 1), "padding_mode": trt.PaddingMode.EXPLICIT_ROUND_UP}
    pooled = net.pooling_nd(
        net.input(x), trt.PoolingType.AVERAGE, (3, 3), average_count_excludes_padding=excludes, **settings
    )
    wanted = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=not excludes)
    torch.testing.assert_close(net.run(pooled), wanted)


def test_normalization_with_a_scale_for_each_group(net):
    x, scale, bias = torch.randn(2, 6, 5), torch.randn(1, 2, 1), torch.randn(1, 2, 1)
    got = net.run(net.normalization(net.input(x), net.const(scale), net.const(bias), 4, num_groups=2))
    torch.testing.assert_close(got, F.group_norm(x, 2, scale.repeat_interleave(3), bias.repeat_interleave(3)))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_resize_follows_scales_that_do_not_give_a_whole_size(net, mode):
    x = torch.randn(1, 1, 7, 7)
    transformation = "ASYMMETRIC" if mode == "nearest" else "HALF_PIXEL"
    resized = net.resize(
        net.input(x),
        scales=[1, 1, 0.6, 1.5],
        resize_mode=getattr(trt.InterpolationMode, mode.removeprefix("bi").upper()),
        coordinate_transformation=getattr(trt.ResizeCoordinateTransformation, transformation),
    )
    torch.testing.assert_close(net.run(resized), F.interpolate(x, scale_factor=(0.6, 1.5), mode=mode))


def test_gather_with_an_elementwise_axis(net):
    x, indices = torch.randn(2, 5), torch.tensor([[4, 0, 1], [2, 2, 3]])
    got = net.run(net.gather(net.input(x), net.input(indices), 1, num_elementwise_dims=1))
    assert_same(got, x.gather(1, indices))


@pytest.mark.parametrize("masking", ["none", "bool", "float", "UPPER_LEFT", "LOWER_RIGHT", "lengths"])
def test_attention(net, masking):
    query, key, value = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    lengths = torch.tensor([2, 4], dtype=torch.int32)
    mask = {
        "none": None,
        "bool": torch.arange(15).reshape(1, 1, 3, 5) % 3 > 0,
        "float": torch.randn(2, 1, 3, 5),
        "UPPER_LEFT": torch.ones(3, 5).tril().bool(),
        "LOWER_RIGHT": torch.ones(3, 5).tril(2).bool(),
        "lengths": torch.arange(5) < lengths.reshape(2, 1, 1, 1),
    }[masking]
    attention = masked_attention(net, (query, key, value), masking, mask)
    if masking == "lengths":
        attention.key_value_lengths = net.input(lengths)
    wanted = F.scaled_dot_product_attention(query, key, value, mask, scale=1.0, enable_gqa=True)
    torch.testing.assert_close(net.run(attention.get_output(0)), wanted)


def test_attention_with_quantized_weights(net):
    x = torch.randn(1, 2, 3, 8) / 2
    operands = [net.input(x)] * 3
    attention = net.network.add_attention_v2(
        *operands, trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind.NONE
    )
    attention.normalization_quantize_scale = net.const(1 / 256)
    attention.normalization_quantize_to_type = trt.fp8
    weights = ((x @ x.mT).softmax(-1) * 256).to(torch.float8_e4m3fn).float() / 256
    torch.testing.assert_close(net.run(attention.get_output(0)), weights @ x)


def test_kv_cache_update(net):
    cache, update = torch.randn(2, 1, 4, 2), torch.randn(2, 1, 2, 2)
    starts = net.input(torch.tensor([0, 2], dtype=torch.int32))
    got = net.run(net.kv_cache_update(net.input(cache), net.input(update), starts, trt.KVCacheMode.LINEAR))
    rows = torch.tensor([[0, 1], [2, 3]]).reshape(2, 1, 2, 1).expand_as(update)
    assert_same(got, cache.scatter(2, rows, update))


def test_ragged_softmax(net):
    x, bounds = torch.randn(1, 2, 4), torch.tensor([[[2], [4]]], dtype=torch.int32)
    wanted = torch.stack([F.pad(x[0, 0, :2].softmax(0), (0, 2)), x[0, 1].softmax(0)])
    torch.testing.assert_close(net.run(net.ragged_softmax(net.input(x), net.input(bounds))), wanted[None])


def test_random_fill_leaves_the_global_generator_alone(net):
    state = torch.get_rng_state()
    got = net.run(net.fill((1000,), trt.FillOperation.RANDOM_UNIFORM, trt.float32, alpha=2.0, beta=3.0))
    assert 2 <= got.min() < 2.1 < 2.9 < got.max() <= 3
    assert torch.equal(torch.get_rng_state(), state)
