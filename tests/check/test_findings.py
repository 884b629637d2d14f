"""`check` finds each kind of fault, and blames the right node."""

import linecache

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.check.faults import check
from tests.quantize.sources import qdq, weight
from trtparity.converters.quantization.dequantize import dequantize
from trtparity.converters.quantization.quantize import quantize
from trtparity.testing import assert_parity

aten = torch.ops.aten


def as_exp(ctx, target, args, kwargs, name):
    return trtparity.Net(ctx, name).unary("EXP", args[0])


def tanh_times(factor_for):
    def convert(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.binary(
            "PROD", net.add("activation", args[0], net.trt.ActivationType.TANH), factor_for(name)
        )

    return convert


def test_a_wrong_converter_in_the_middle_of_bert_is_the_first_divergence(register):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 99}
    config = transformers.BertConfig(num_hidden_layers=5, hidden_act="relu", initializer_range=0.2, **sizes)
    model, ids = transformers.BertModel(config).eval(), torch.randint(99, (2, 7))
    kwargs = {"input_ids": ids, "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long()}
    assert trtparity.check(model, (), kwargs=kwargs).ok

    def leaks_from_the_third_layer_on(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        slope = 0.0 if ".0." in name or ".1." in name else 0.01
        return net.add("activation", args[0], net.trt.ActivationType.LEAKY_RELU, alpha=slope)

    register(trtparity.converter(aten.relu.default), leaks_from_the_third_layer_on)
    report = trtparity.check(model, (), kwargs=kwargs)
    assert not report.ok
    assert report.first_divergence.op == "aten.relu.default"
    assert report.first_divergence.module.startswith("encoder.layer.2.")


def test_a_difference_is_located(register):
    register(trtparity.converter(aten.tanh.default), tanh_times(lambda _: 2.0))
    x = torch.tensor([[0.0, 0.0], [3.0, 1.0]])
    report = check(lambda x: (x * 1).tanh() + 1, x)
    found = report.differences[0]
    assert (found.count, found.total, found.index) == (2, 4, [1, 0])
    assert (found.got, found.wanted) == pytest.approx((2 * x[1, 0].tanh().item(), x[1, 0].tanh().item()))
    with pytest.raises(AssertionError, match=r'aten.tanh.default \(node "tanh"\) differs'):
        assert_parity(lambda x: x.tanh(), (x,))


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.001), (torch.float16, 1.02), (torch.bfloat16, 1.15)]
)
def test_a_small_error_is_found_beside_a_mask(register, dtype, factor):
    register(trtparity.converter(aten.tanh.default), tanh_times(lambda _: factor))
    x = torch.randn(64, dtype=dtype)
    report = check(lambda x: x.tanh().masked_fill(x < 0.5, torch.finfo(dtype).min), x)
    assert report.first_divergence.op == "aten.tanh.default"


def test_the_stock_cumsum_fails():
    x = torch.tensor([16777216, 1, 1, 1, 1, 1], dtype=torch.int32)
    report = check(lambda x: x.cumsum(0).float().sin(), x, stock=True)
    assert (report.first_divergence.op, report.first_divergence.outcome) == ("aten.cumsum.default", "stock")
    assert (report.differences[0].got, report.differences[0].wanted) == (16777216, 16777221)


def two_quantized_layers():
    first, second = weight(32, 32), weight(8, 32)
    return lambda x: functional.linear(qdq(functional.linear(qdq(x, 0.03), first()).tanh(), 0.01), second())


def test_quantized_error_is_counted_in_steps(register):
    def two_steps_up(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, f"{name} shift")
        return quantize(
            ctx, target, (net.binary("SUM", args[0], 2 * args[1].item()), *args[1:]), kwargs, name
        )

    register(trtparity.converter(torch.ops.trtparity.quantize.default), two_steps_up)
    report = check(two_quantized_layers(), torch.randn(4, 32))
    assert report.first_divergence.source_op == "quantized_decomposed.quantize_per_tensor.default"
    assert report.differences[0].steps == 2


def test_one_step_away_from_a_tie_is_a_difference(register):
    def biased(ctx, target, args, kwargs, name):
        x = trtparity.Net(ctx, f"{name} bias").binary("PROD", args[0], 1.001)
        return quantize(ctx, target, (x, *args[1:]), kwargs, name)

    register(trtparity.converter(torch.ops.trtparity.quantize.default), biased)
    assert check(two_quantized_layers(), torch.randn(16, 32)).differences[0].steps == 1


def test_a_weight_that_is_one_bit_off_is_a_difference(register):
    def off(ctx, target, args, kwargs, name):
        return dequantize(
            ctx, target, (args[0], args[1].nextafter(torch.tensor(9.0)), *args[2:]), kwargs, name
        )

    register(trtparity.converter(torch.ops.trtparity.dequantize.default), off)
    kernel = weight(8, 32)
    assert (
        "dequantize"
        in check(lambda x: functional.linear(x, kernel()), torch.randn(4, 32)).first_divergence.op
    )


def test_an_error_smaller_than_a_step_is_found_inside_its_stretch(register):
    register(trtparity.converter(aten.tanh.default), tanh_times(lambda _: 1.001))
    assert check(two_quantized_layers(), torch.randn(4, 32)).first_divergence.op == "aten.tanh.default"


def test_a_frontend_that_changes_values_is_a_difference(register):
    def ignores_the_range(x, scale, zero_point, low, high):
        scale = torch.full([1] * x.dim(), scale)
        return trtparity.dequantize(trtparity.quantize(x, scale), scale)

    register(
        trtparity.frontend(aten.fake_quantize_per_tensor_affine_cachemask),
        lambda x, *a: (ignores_the_range(x, *a), x > 0),
    )
    report = check(
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7), torch.tensor([0.2, 1.0])
    )
    assert report.differences[0].steps == 3


def test_flipped_ties_pass_and_their_error_is_reported():
    x = (torch.arange(-100, 100) + 0.5) * 0.03
    kernel = weight(8, 200)
    (run,) = assert_parity(lambda x: functional.linear(qdq(x[None], 0.03), kernel()), (x,)).runs
    assert 1e-3 < run.error <= 3 * run.spread


@pytest.mark.parametrize("wrong_at", [2, 5, 40])
def test_the_smallest_given_and_largest_size_are_checked(register, wrong_at):
    def wrong_at_one_size(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        is_wrong = net.binary("EQUAL", net.size(args[0], 0), wrong_at)
        return net.select(is_wrong, args[0], net.unary("NEG", args[0]))

    register(trtparity.converter(aten.neg.default), wrong_at_one_size)
    report = check(lambda x: -x, torch.randn(5), dynamic_shapes=({0: Dim("n", min=2, max=40)},))
    assert report.differences[0].input_shapes == [[wrong_at]]


def test_derived_and_unbounded_sizes():
    n = Dim("n", max=9)
    shapes = ({0: n, 1: Dim.DYNAMIC}, {0: 2 * n + 1})
    report = assert_parity(
        lambda x, y: x.sum(1) + y[1::2], (torch.randn(3, 4), torch.randn(7)), dynamic_shapes=shapes
    )
    shapes = [run.input_shapes for run in report.runs]
    assert shapes[:3] == [[[3, 4], [7]], [[1, 2], [3]], [[9, 8], [19]]]
    assert shapes[3:] == [[[9, 2], [19]], [[1, 8], [3]], [[3, 5], [7]], [[0, 4], [1]], [[3, 1], [7]]]


def raises(ctx, target, args, kwargs, name):
    raise KeyError("no such layer")


def unbuildable(ctx, target, args, kwargs, name):
    net = trtparity.Net(ctx, name)
    return net.binary("SUM", args[0], net.cast(net.constant(torch.ones(4, dtype=torch.int8)), torch.float32))


@pytest.mark.parametrize(
    ("convert", "options", "stage", "message"),
    [
        (
            raises,
            {},
            "convert",
            f"py:{raises.__code__.co_firstlineno + 1} raised RuntimeError: no such layer",
        ),
        (unbuildable, {}, "build", "only allowed before DQ"),
        (raises, {"check": lambda node, settings: {}["missing"]}, "convert", "raised KeyError"),
        (raises, {"check": lambda node, settings: True}, "convert", "return None to accept"),
    ],
)
def test_a_failure_is_a_finding_with_its_node(register, convert, options, stage, message):
    register(trtparity.converter(aten.tanh.default, **options), convert)
    report = check(lambda x: x.exp().tanh().sin(), torch.randn(4))
    (failure,) = report.failures
    assert not report.ok
    assert (failure.stage, failure.node) == (stage, "tanh")
    assert "test_findings.py:" in failure.line
    assert message in failure.message
    assert [node.name for node in report.nodes if node.outcome == "failed"] == ["tanh"]


def test_a_layer_that_tensorrt_rejects_late_is_not_blamed_on_its_reader(register):
    def on_a_vector(ctx, target, args, kwargs, name):
        return ctx.net.add_topk(args[0], trtparity.Net(ctx, name).trt.TopKOperation.MAX, 4, 1).get_output(0)

    register(trtparity.converter(aten.tanh.default), on_a_vector)
    assert check(lambda x: x.tanh() + 1, torch.randn(4)).failures[0].node == "tanh"


def test_a_refusal_that_names_no_layer_is_traced_to_its_node():
    layer = torch.nn.ConvTranspose2d(2, 2, 2).bfloat16()
    report = check(lambda x: layer(x.sin().exp()).cos().sum(1), torch.ones(1, 2, 2, 2).bfloat16(), stock=True)
    assert (report.failures[0].stage, report.failures[0].node) == ("build", "convolution")


def test_a_layer_that_the_evaluator_does_not_know_is_never_a_pass(monkeypatch):
    from trtparity.reference import registry

    monkeypatch.delitem(registry.FUNCTIONS, "CUMULATIVE")
    report = check(lambda x: x.cumsum(0), torch.arange(4))
    assert not report.ok
    assert report.failures[0].node == "cumsum"
    assert "CUMULATIVE" in report.failures[0].message


def test_a_model_that_does_not_export_is_a_finding():
    report = check(lambda x: x + 1 if x.sum() > 0 else x, torch.ones(3))
    (failure,) = report.failures
    path, line = failure.line.rsplit(":", 1)
    assert (failure.stage, "x.sum() > 0" in linecache.getline(path, int(line))) == ("export", True)
    assert "at test_findings.py:" in str(report)


def test_an_example_of_size_1_on_a_dynamic_axis_is_named():
    (failure,) = check(torch.nn.ReLU(), torch.ones(1, 3), dynamic_shapes=({0: Dim.DYNAMIC},)).failures
    assert "an example of size 2 or more" in failure.message
    assert "shape[0]" in failure.message


@pytest.mark.parametrize(
    ("model", "op"),
    [(torch.nn.SiLU(), aten.sigmoid.default), (torch.rsqrt, aten.sqrt.default)],
    ids=["silu", "rsqrt"],
)
def test_the_wrong_part_of_an_op_is_blamed(register, model, op):
    register(trtparity.converter(op), as_exp)
    assert check(model, torch.rand(8).half() + 1).first_divergence.op == str(op)


@pytest.mark.parametrize("op", [aten.silu.default, aten.rsqrt.default], ids=str)
def test_an_op_that_is_decomposed_late_reaches_the_users_own_function(register, op):
    x = torch.rand(8) + 1
    register(trtparity.repair(op, when=lambda node: node.meta["val"].dim() == 1), lambda x: x.exp())
    assert check(lambda x: op(x), x).first_divergence.op == "aten.exp.default"
    assert_parity(lambda x: op(x), (x[None],))
    register(trtparity.converter(op), as_exp)
    assert check(lambda x: op(x), x[None]).first_divergence.op == str(op)


def test_a_wrong_decomposition_is_named():
    report = check(lambda x: (x * 200).log_softmax(1) + 1, torch.tensor([[0.0, 1]]), stock=True)
    assert "log_softmax" in report.first_divergence.op
    assert "test_findings.py:" in report.failures[0].line


def test_no_engine_is_not_ok():
    report = trtparity.check(lambda x: x.cumsum(0), (torch.arange(4),))
    assert not report.ok
    assert "min_block_size=5" in report.nodes[0].reason
    with pytest.raises(AssertionError, match="no engine"):
        assert_parity(lambda x: x.cumsum(0), (torch.arange(4),), min_block_size=5, allow_fallback=True)


def test_a_compile_that_must_be_whole_blames_only_what_does_not_convert():
    report = trtparity.check(
        lambda x: x.sin().exp().abs().lgamma().cos().tanh(), (torch.rand(4),), require_full_compilation=True
    )
    assert [node.name for node in report.nodes] == ["lgamma"]
    assert "min_block_size" not in str(report)


def test_a_users_converter_is_held_to_its_own_values_beside_larger_ones(register):
    register(trtparity.converter(aten.tanh.default), tanh_times(lambda _: 0.0))
    report = check(lambda x: torch.cat([x.tanh(), x * 1e6]), torch.randn(8))
    assert report.first_divergence.op == "aten.tanh.default"


def test_a_narrow_constant_does_not_widen_the_tolerance(register):
    register(trtparity.converter(aten.tanh.default), tanh_times(lambda _: 1.02))
    kernel = torch.randn(8, 8).bfloat16()
    assert not check(lambda x: (x @ kernel.float()).tanh(), torch.randn(2, 8)).ok


def test_a_wrong_frontend_on_a_weight_is_not_blamed_on_its_reader(register):
    register(trtparity.frontend(aten.tanh.default), lambda x: x * 2)
    kernel = torch.randn(8, 8)
    assert check(lambda x: x @ kernel.tanh().T, torch.randn(2, 8)).first_divergence.op == "aten.tanh.default"


def test_a_result_in_too_narrow_a_type_is_not_blamed_on_its_reader(register):
    def narrowing(ctx, target, args, kwargs, name):
        return trtparity.Net(ctx, name).cast(args[0], torch.int32)

    register(trtparity.converter(aten.abs.default), narrowing)
    report = check(lambda x: x.abs() * (x + 1).abs(), torch.tensor([100_000, 5]))
    assert (report.first_divergence.op, report.differences[0].got) == ("aten.abs.default", "torch.int32")


def test_a_converter_that_returns_nothing_is_named(register):
    register(trtparity.converter(aten.tanh.default), lambda *_: None)
    assert check(lambda x: x.tanh() + 1, torch.randn(4)).failures[0].node == "tanh"


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout()), "call .eval()"),
        (lambda x: x + 1 + torch.compiler.is_exporting(), "already differs from the model"),
    ],
    ids=["random", "export"],
)
def test_what_no_converter_can_fix_gets_its_own_advice(model, advice):
    report = check(model, torch.randn(4))
    assert (report.ok, report.first_divergence) == (False, None)
    assert advice in " ".join(str(report).split())


@pytest.mark.weekly
def test_rounding_that_adds_up_in_bf16_passes_but_a_wrong_node_does_not(register):
    layers = [torch.nn.Linear(64, 64) for _ in range(40)]

    def model(x):
        for layer in layers:
            x = functional.layer_norm(x + 4 * functional.silu(layer(x)), (64,))
        return x.tanh()

    layers, x = [layer.bfloat16() for layer in layers], torch.randn(8, 64).bfloat16()
    assert assert_parity(model, (x,)).runs[0].spread is not None
    register(trtparity.converter(aten.tanh.default), tanh_times(lambda _: 1.15))
    assert check(model, x).first_divergence.op == "aten.tanh.default"


def test_rounding_that_a_model_amplifies_passes():
    def model(x):
        for _ in range(12):
            x = torch.nn.functional.gelu(x).mul(3).sin()
        return x.mul(300).sin()

    (run,) = assert_parity(model, (torch.randn(4096),)).runs
    assert 0 < run.error <= 3 * run.spread


@pytest.mark.parametrize(
    ("model", "way_out"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "Use torch.where or torch.cond"),
        (lambda x: torch.from_numpy(x.numpy()) + 1, "cannot follow NumPy"),
    ],
    ids=["a branch", "numpy"],
)
def test_a_failed_export_says_what_to_change(model, way_out):
    shown = " ".join(str(trtparity.check(model, (torch.ones(3),))).split())
    assert way_out in shown
    assert "test_findings.py" in shown
