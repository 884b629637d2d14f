"""Wrong models that a lenient verdict would pass, and right ones that a strict verdict would fail."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import trtparity
from tests.check.faults import aten, check, gain, linear_then
from tests.quantize.sources import dq_channels, qdq
from tests.support import build
from trtparity._host import releases
from trtparity.converters import losses
from trtparity.testing import assert_parity


def unary_times(operation, factor):
    def convert(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.binary("PROD", net.unary(operation, args[0]), factor)

    return convert


def reasons(report):
    return " ".join(each.reason for each in report.exemptions)


def test_integer_division_beside_a_mask(register):
    def truncating(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.unary("FLOOR", net.binary("DIV", net.cast(args[0], torch.float32), 3.0))

    register(trtparity.converter(aten.div.Tensor), truncating)
    report = check(lambda i: (i / 3).bfloat16().masked_fill(i > 14, -1e4), torch.arange(1, 17))
    assert "div" in report.first_divergence.name


def test_a_small_column_beside_large_ones_in_one_node(register):
    signs = torch.tensor([[1, 1, 1, 1, -1.0]]).half()
    flip = linear_then(lambda net, y, name: net.binary("PROD", y, net.tensor(signs)))
    register(trtparity.converter(aten.linear.default), flip)
    head = nn.Linear(16, 5, bias=False)
    head.weight.data *= torch.tensor([[900.0]] * 4 + [[0.1]])
    assert check(head.half(), torch.randn(8, 16).half()).differences[0].index[1] == 4


def test_an_underflow_exempts_only_its_own_values(register):
    def model(x, y):
        return x.sin(), y.cumprod(1)

    x, y = torch.randn(8), torch.rand(4, 300)
    assert {each.node for each in assert_parity(model, (x, y)).exemptions} == {"cumprod"}
    assert not check(lambda x, y: (x * (1 + torch.compiler.is_exporting()), y.cumprod(1)), x, y)
    register(trtparity.converter(aten.sin.default), unary_times("SIN", 2.0))
    assert check(model, x, y).first_divergence.name == "sin"


def test_a_coarse_input_does_not_widen_a_later_tolerance(register):
    register(trtparity.converter(aten.linear.default), linear_then(gain(3e-4)))
    layer = nn.Linear(8, 8)
    assert check(lambda x: layer(x.float()), torch.randn(4, 8).bfloat16()).first_divergence.name == "linear"


def test_an_error_below_the_tolerance_fails_once_the_model_amplifies_it(register):
    register(trtparity.converter(aten.sin.default), unary_times("SIN", 1 + 2e-5))
    report = check(lambda x, y: x.sin() - y, x := torch.randn(64), x.sin() * 0.999)
    assert (report.ok, report.first_divergence, report.differences[0].where) == (False, None, "output 0")


def test_a_tie_in_a_step_function_is_no_excuse(register):
    def half_up(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.unary("FLOOR", net.binary("SUM", args[0], 0.5))

    register(trtparity.converter(aten.round.default), half_up)
    assert check(torch.round, torch.tensor([0.2, 2.5, 3.5])).differences[0].index == [1]


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 40000), (torch.half, 700), (torch.bfloat16, 90)])
def test_a_step_too_far_is_found_where_it_is_within_the_tolerance(register, dtype, size):
    x = (size + torch.arange(3) + 0.5).to(dtype)
    assert check(lambda x: x.floor().long(), x)
    register(trtparity.converter(aten.floor.default), unary_times("CEIL", 1.0))
    assert check(lambda x: x.floor().long(), x).first_divergence.name == "floor"


def test_a_quotient_that_stock_floors_a_step_too_high_is_found():
    x = torch.tensor([4000.0, 5000.0, 6000.0])
    assert check(lambda x: x // 0.1, x)
    assert check(lambda x: x // 0.1, x, stock=True).first_divergence.op.startswith("aten.floor_divide")


@pytest.mark.parametrize(
    ("x", "settings"),
    [
        (
            torch.tensor([291.0, 299]),
            {"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16},
        ),
        (torch.tensor([1.7e9 + 1, 1.7e9 + 31], dtype=torch.float64), {"truncate_double": True}),
    ],
    ids=["autocast", "truncate_double"],
)
def test_integers_that_a_narrower_type_changes_are_named(x, settings):
    report = check(lambda x: (x * 1.5).floor().long(), x, **settings)
    assert report.ok
    assert [each.count for each in report.exemptions] == [2]


def test_a_step_that_only_the_sizes_decide_is_no_tie(register):
    def positions(x):
        return torch.arange(x.shape[0], dtype=torch.float32).square().sqrt()

    x, shapes = torch.arange(6.0), ({0: Dim("rows", min=2, max=9)},)
    for step in (torch.floor, torch.Tensor.long, lambda each: each >= 3):
        assert check(lambda x, step=step: x + step(positions(x)), x, dynamic_shapes=shapes).ok
    register(trtparity.converter(aten.sqrt.default), unary_times("SQRT", 1 - 2**-23))
    for step in (torch.floor, torch.Tensor.long, lambda each: each >= 3):
        (difference,) = check(
            lambda x, step=step: x + step(positions(x)), x, dynamic_shapes=shapes
        ).differences
        assert "only the sizes decide" in difference.rule
    assert "other side of a tie" in reasons(report := check(lambda x: x.square().sqrt().floor(), x))
    assert report.ok

    def interpolated(x):
        below = positions(x).floor()
        return x[below.long()] + (positions(x) - below)

    assert check(interpolated, x, dynamic_shapes=shapes, sizes="given").ok


def test_dynamic_axes_vary_apart(register):
    def by_the_rows(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        total = net.add("reduce", args[0], net.trt.ReduceOperation.SUM, 0b10, False)
        return net.binary("DIV", total, net.cast(net.size(args[0], 0), torch.float32))

    register(trtparity.converter(aten.mean.dim), by_the_rows)
    shapes = ({0: Dim("rows", min=2, max=16), 1: Dim("columns", min=2, max=16)},)
    assert (
        check(lambda x: x.mean(1), torch.randn(8, 8), dynamic_shapes=shapes).first_divergence.name == "mean"
    )


def test_a_check_that_compared_nothing_is_not_ok():
    report = check(lambda x: x.sin() + 1, torch.full((4,), math.nan))
    assert (report.ok, report.compared) == (False, "nothing")
    assert "nothing was compared" in report.failures[0].message
    assert not check(lambda x: x.sin() > 0, torch.full((4,), math.nan))
    assert not check(lambda x: x.log(), -torch.ones(4))
    report = check(lambda x, y: (x.sin(), y.sin()), torch.ones(4), torch.full((4,), math.nan))
    assert report
    assert "output 1 is empty or all NaN" in report.notes[0]


def test_nan_shows_in_the_error(register):
    register(trtparity.converter(aten.relu.default), unary_times("SQRT", 1.0))
    report = check(lambda x: (x + 1, x.relu()), torch.tensor([-1.0, 1.0]))
    assert math.isnan(report.runs[0].error)
    assert "nan end to end" in str(report)


@pytest.mark.skipif(
    releases.is_before(2, 14) or not releases.is_before(2, 15), reason="it is a fault of 2.14"
)
def test_a_fully_masked_row_shows_as_nan():
    mask, x = torch.tensor([[True, True], [False, False]]), torch.randn(1, 1, 2, 8)
    report = check(lambda x, m: functional.scaled_dot_product_attention(x, x, x, m), x, mask, stock=True)
    assert (report.ok, math.isnan(report.runs[0].error)) == (False, True)


@pytest.mark.parametrize(
    "select",
    [
        lambda logits: logits.argmax(-1),
        lambda logits: logits.topk(50),
        lambda logits: logits.topk(9, sorted=False),
        lambda logits: logits.sort(-1).indices.int(),
        lambda logits: torch.arange(256.0)[logits.argmax(-1)] + 1,
        lambda logits: logits > 0.1,
    ],
    ids=["argmax", "topk", "unsorted", "sort", "looked_up", "threshold"],
)
def test_near_ties_pass_and_are_named(select):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 256)).bfloat16()
    report = assert_parity(lambda x: select(model(x)), (torch.randn(256, 32).bfloat16(),))
    assert report.runs[0].error > 0
    assert "tie" in reasons(report)
    assert report.runs[0].error < 0.1 or (report.compared, "matches" in str(report)) == ("nodes", False)


@pytest.mark.parametrize("indices", [[[1, 0]], [[1, 1]], [[1, 7]]], ids=["third", "repeated", "outside"])
def test_indices_must_select_the_right_values(register, indices):
    def fixed(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        values = net.binary("MAX", net.add("slice", args[0], (0, 1), (1, 2), (1, 1)), 0.0)
        return values, net.tensor(torch.tensor(indices))

    register(trtparity.converter(aten.topk.default), fixed)
    assert check(lambda x: x.topk(2), torch.tensor([[4.99, 5, 5]])).first_divergence.op == "aten.topk.default"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_right_ops_that_round_unlike_eager_pass(dtype):
    norm = nn.BatchNorm1d(64).to(dtype).eval()
    norm.running_mean.normal_(0, 9), norm.running_var.uniform_(0.1, 3), norm.bias.data.normal_()

    def model(x):
        heads = x.reshape(1, 2, -1, 8)
        return (
            *(functional.gelu(x * 4), functional.elu(x), x.abs().log1p(), x.expm1(), (x * 9).log_softmax(-1)),
            *(
                x + 0.1,
                (x * 0.3).float().mean(),
                x.abs() ** 0.3,
                x.var(0),
                x.sum(1),
                norm(x),
                norm(x[:1].expand(64, -1)),
            ),
            functional.scaled_dot_product_attention(heads * 2, heads, heads),
            functional.interpolate(x[None, None], scale_factor=1.7, mode="bilinear"),
        )

    report = check(model, torch.randn(64, 64).to(dtype))
    assert report.ok, str(report)


@pytest.mark.convolution
def test_an_affine_layer_whose_result_is_all_zeros():
    codes, scales = torch.randint(-127, 128, (4, 3, 3, 3), dtype=torch.int8), torch.rand(4) / 100

    def model(x):
        zeros = qdq(x, 0.037, 97, torch.uint8)
        flat = functional.linear(zeros.flatten(1)[:, :27], dq_channels(codes, scales).flatten(1))
        return functional.conv2d(zeros, dq_channels(codes, scales)), flat

    assert_parity(model, (torch.zeros(1, 3, 5, 5),))
    assert_parity(
        lambda x: functional.conv2d(qdq(x, 0.037, 97, torch.uint8), scales.reshape(4, 1, 1, 1)),
        (torch.zeros(1, 1, 5, 5),),
    )


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.randn(1, 2, 8, 4))

    def forward(self, at, new):
        return self.cache.index_copy_(2, at, new).sum(2)


def test_an_aliased_cache_is_updated_in_place():
    model, args = Cache(), (torch.tensor([3]), torch.randn(1, 2, 1, 4))
    module, partition = build(model, args)
    assert partition.aliased_io
    assert_parity(model, args)
    assert_parity(lambda cache, at, new: cache.index_copy_(2, at, new).sum(2), (model.cache.clone(), *args))
    for at in (1, 5):  # the second call must see the first one's write
        (got,) = tree_leaves(module(torch.tensor([at]), args[1]))
        torch.testing.assert_close(got, model(torch.tensor([at]), args[1]))


def test_the_fp8_softmax_is_allowed_for_and_nothing_else(monkeypatch):
    pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.quantization.tensor_quant import quantize_op

    def model(q, k, v, other):
        q, k, v = (quantize_op(x, torch.tensor(4.0), 8, 4, False, False) for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).tanh(), other.sin()

    args = [torch.randn(1, 2, 32, 16).half() for _ in range(4)]
    declared, declare = [], losses._fp8_softmax_error

    def noting(*given):
        declared.append((given[-1], *declare(*given)))
        return declared[-1][1:]

    monkeypatch.setattr(losses, "_fp8_softmax_error", noting)
    report = check(model, *args, stock=True)
    assert report, str(report)
    assert report.runs[0].error > 5e-3
    assert [each.node for each in report.exemptions if "softmax" in each.reason] == [
        "scaled_dot_product_attention"
    ]

    from trtparity.reference import registry

    attention = registry.FUNCTIONS["ATTENTION_INPUT"]
    with pytest.MonkeyPatch.context() as patch:  # a gain far below FP8's step
        patch.setitem(registry.FUNCTIONS, "ATTENTION_INPUT", lambda *inputs: attention(*inputs) * 1.01)
        assert check(model, *args, stock=True).first_divergence.name == "scaled_dot_product_attention"

    eager, known, bound = declared[0]
    just_past = (eager + known + 1.25 * bound).half()
    monkeypatch.setitem(
        registry.FUNCTIONS,
        "ATTENTION_INPUT",
        lambda *inputs: just_past.where(bound == bound.max(), attention(*inputs)),
    )
    assert check(model, *args, stock=True).differences[0].count == 1


def test_an_undefined_gather_does_not_pass(register):
    def plain(ctx, target, args, kwargs, name):
        return trtparity.Net(ctx, name).add("gather", args[0], args[1], 0)

    register(trtparity.converter(aten.take.default), plain)
    args = torch.randn(5), torch.tensor([-1, 0])
    assert check(lambda x, i: x.take(i), *args)
    (failure,) = check(lambda x, i: x.take(i), *args, dynamic_shapes=({0: Dim("n", max=9)}, None)).failures
    assert (failure.node, "undefined" in failure.message) == ("take", True)


def test_a_sum_of_masks_is_a_mask():
    assert_parity(lambda a, b: a + b, (torch.tensor([True, True, False]), torch.tensor([True, False, False])))


def test_a_zero_point_beside_an_outlier_needs_no_exemption():
    codes, scale = torch.randint(-60, 128, (64, 256), dtype=torch.int8), torch.rand(64, 1) / 100 + 0.01
    x, bias, step = torch.randn(96, 256) / 50, torch.randn(64) / 10, torch.tensor([[0.0931]])
    zero_point = torch.tensor([[2]])

    def model(x):
        x = trtparity.dequantize(trtparity.quantize(x, step, zero_point, format="uint8"), step, zero_point)
        return torch.nn.functional.linear(x, trtparity.dequantize(codes, scale), bias)

    x[0, 0] = 23.0
    assert "zero point" not in reasons(assert_parity(model, (x,)))


def test_a_dropped_cast_is_found(register):
    def model(x):
        return (x - x.bfloat16().float()) * 1000

    x = torch.randn(64)
    assert check(model, x)
    register(trtparity.converter(aten._to_copy.default), lambda ctx, target, args, kwargs, name: args[0])
    report = check(model, x)
    assert (report.first_divergence.name, "must be exact" in report.differences[0].rule) == ("_to_copy", True)


def test_a_copy_that_is_one_bit_off_is_found(register):
    def joined(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.binary("PROD", net.add("concatenation", args[0], axis=0), 1 + 2**-23)

    register(trtparity.converter(aten.cat.default), joined)
    assert check(lambda x: torch.cat([x, -x]), torch.randn(8)).first_divergence.name == "cat"


def test_a_verdict_does_not_depend_on_the_checks_before_it(register):
    def put(x, at, new, accumulate=False):
        return x.index_put((at,), new, accumulate)

    def then_scaled(x, indices, new, accumulate=False):
        is_hit = (torch.arange(len(x))[:, None] == indices[0]).to(x.dtype)
        return (x * (accumulate or 1 - is_hit.sum(1, keepdim=True)) + is_hit @ new) * (1 + 2**-7)

    args = torch.randn(8, 4).bfloat16(), torch.tensor([1, 5]), torch.randn(2, 4).bfloat16()
    register(trtparity.repair(aten.index_put.default), then_scaled)
    assert check(lambda *args: put(*args, accumulate=True), *args)  # a sum, and within its rounding
    assert "must be exact" in check(put, *args).differences[0].rule


def test_a_result_that_is_more_precise_than_eagers_is_no_fault_of_its_reader(register):
    def in_float32(operation):
        def convert(ctx, target, args, kwargs, name):
            net = trtparity.Net(ctx, name)
            return net.binary(operation, *(net.cast(each, torch.float32) for each in args))

        return convert

    register(trtparity.converter(aten.mul.Tensor), in_float32("PROD"))
    register(trtparity.converter(aten.sub.Tensor), in_float32("SUB"))
    report = check(lambda x, y: x * x - y, *torch.randn(2, 256).half().clone())
    assert report, str(report)


@pytest.mark.parametrize("function", [torch.expm1, torch.log1p], ids=["expm1", "log1p"])
def test_a_formula_that_loses_small_values_is_found(function):
    report = check(lambda x: function(x) / x, torch.tensor([1e-8, 3e-8, 1e-6, 1]), stock=True)
    assert report.first_divergence.name == function.__name__


def test_an_engine_that_is_nearer_to_float64_than_eager_passes():
    """Eager rounds these weights to fp16's subnormal numbers, and an INT8 kernel never forms them."""
    codes, scale = torch.randint(-127, 128, (16, 256), dtype=torch.int8), torch.full((16, 1), 1e-9)
    x, step = (torch.rand(64, 256) * 25).half(), torch.tensor([[0.25]])

    def model(x):
        x = trtparity.dequantize(trtparity.quantize(x, step), step, dtype=torch.float16)
        return functional.linear(x, trtparity.dequantize(codes, scale, dtype=torch.float16))

    exact = (x.double() * 4).round() / 4 @ (codes * scale.double()).T
    assert (build(model, (x,))[0](x) - exact).norm() < (model(x) - exact).norm() / 2
    assert_parity(model, (x,))


def test_a_large_image_whose_coordinates_round_passes():
    def model(x):
        return functional.interpolate(x.relu(), scale_factor=1.7, mode="bilinear")

    assert_parity(model, (torch.randn(1, 1, 4, 3000),))


def test_the_log_of_a_probability_near_1_passes():
    """Eager and the engine both take `log(1 + tiny)`, and round that sum differently."""
    logits = torch.randn(8, 3000).index_add(1, torch.tensor([7]), torch.linspace(20, 26, 8)[:, None])
    assert_parity(lambda x: [row.log_softmax(0) for row in x], (logits,))
