import pytest
import torch
from torch import nn

from tests.ptq.graphs import (
    Net,
    activation_scales,
    calls,
    decibels,
    mlp,
    norm,
    residual_cnn,
    scale_of,
    stored,
)
from trtparity import ptq


def quantized(model, shape, **options):
    x = torch.randn(shape)
    program = ptq.quantize(model.eval(), [x], **options)
    assert decibels(program.module()(x), model(x)) > 25
    return program


def input_scales(program, *ops):
    return [scale_of(program, node.args[0]) for node in calls(program, *ops)]


@pytest.mark.parametrize("decomposed", [False, True])
def test_residual_cnn(decomposed):
    model, x = residual_cnn(), torch.randn(4, 3, 8, 8)
    source = torch.export.export(model, (x,)).run_decompositions() if decomposed else model
    program = ptq.quantize(source, [x])
    assert decibels(program.module()(x), model(x)) > 30
    assert "batch_norm" not in str(program.graph)
    assert max(t.numel() for t in program.state_dict.values() if t.is_floating_point()) == 16
    assert all(node.args[2] is None for node in calls(program, "quantize", "dequantize"))

    _, conv1, _ = input_scales(program, "conv2d", "convolution")
    assert input_scales(program, "max_pool2d", "max_pool2d_with_indices") == [conv1]
    (add,), (head,) = calls(program, "add"), calls(program, "linear", "addmm")
    assert [scale_of(program, summand) for summand in add.args] == [None, conv1]
    assert input_scales(program, "adaptive_avg_pool2d", "mean") == [scale_of(program, head.args[decomposed])]


def test_a_projection_shortcut_is_the_summand_that_gets_quantized():
    parts = {name: nn.Conv2d(4, 4, 1) for name in ("short", "first", "second")}
    program = quantized(Net(lambda m, x: m.short(x) + m.second(m.first(x)), **parts), (2, 4, 6, 6))
    assert [scale_of(program, node) is None for node in calls(program, "add")[0].args] == [False, True]


def test_a_transformer_residual_stays_in_float():
    program = quantized(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16))
    assert all(scale is not None for scale in input_scales(program, "linear"))
    assert all(scale_of(program, node) is None for add in calls(program, "add") for node in add.args)


def test_concatenation_has_one_scale_wide_enough_for_all():
    model = Net(lambda m, x: m.last(torch.cat([m.a(x), 9 * m.b(x)], 1)), a=nn.Linear(8, 4), b=nn.Linear(8, 4))
    model.last, x = nn.Linear(8, 2), torch.randn(64, 8)
    _, *shared = activation_scales(ptq.quantize(model, [x], method="max"))
    assert shared == [pytest.approx((9 * model.b(x)).abs().max().item() / 127)] * 3


def test_a_pooled_tensor_that_is_also_returned_stays_exact():
    model = Net(lambda m, x: (y := torch.max_pool2d(x, 2), m.conv(y)), conv=nn.Conv2d(3, 4, 1))
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(ptq.quantize(model, [x]).module()(x)[0], torch.max_pool2d(x, 2))


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, padding="same"), (2, 4, 9), nn.BatchNorm1d, 0),
    "grouped_conv2d": (lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False), (2, 4, 6, 6), nn.BatchNorm2d, 0),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2), (2, 4, 4, 4, 4), nn.BatchNorm3d, 0),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2), (2, 4, 5, 5), nn.BatchNorm2d, 1),
    "grouped_transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), (2, 4, 5), nn.BatchNorm1d, 1),
    "linear": (lambda: nn.Linear(4, 6, bias=False), (16, 4), nn.BatchNorm1d, 0),
}


@pytest.mark.parametrize(("make", "shape", "kind", "axis"), LAYERS.values(), ids=list(LAYERS))
def test_batch_norm_folds_and_weights_are_per_output_channel(make, shape, kind, axis):
    layer = make()
    program = quantized(nn.Sequential(layer, norm(6, kind)), shape)
    assert "batch_norm" not in str(program.graph)
    codes, scale = (stored(program, node) for node in calls(program, "dequantize")[0].args[:2])
    assert list(scale.shape) == [size if a == axis else 1 for a, size in enumerate(layer.weight.shape)]
    assert (codes.movedim(axis, 0).flatten(1).abs().amax(1) == 127).all()


UNSAFE_FOLDS = {
    "output_has_another_user": lambda m, x: m.norm(y := m.conv(x)) + y,
    "weight_has_another_user": lambda m, x: m.norm(m.conv(x)) * m.conv(-x),
    "normalises_another_axis": lambda m, x: m.norm(m.linear(x)),
}


@pytest.mark.parametrize("forward", UNSAFE_FOLDS.values(), ids=list(UNSAFE_FOLDS))
def test_folding_changes_neither_calibration_nor_result(forward):
    parts = {"conv": nn.Conv2d(4, 4, 1), "linear": nn.Linear(4, 4), "norm": norm(4), "last": nn.Linear(4, 2)}
    model, x = Net(lambda m, x: m.last(forward(m, x).sin()), **parts), torch.randn(2, 4, 4, 4)
    assert decibels(ptq.quantize(model, [x]).module()(x), model(x)) > 25
    seen = ptq.calibrate(model, [x]).channels["last:input"].mean
    torch.testing.assert_close(seen.float(), forward(model, x).sin().mean((0, 1, 2)))


WEIGHTS = {
    "right_factor": lambda m, x: x @ m.layer.weight,
    "left_factor": lambda m, x: m.layer.weight @ x,
    "addmm": lambda m, x: torch.addmm(m.layer.bias, x[0], m.layer.weight),
    "computed": lambda m, x: nn.functional.linear(x, m.layer.weight / m.layer.weight.norm()),
    "quantile": lambda m, x: x @ m.layer.weight.clamp(max=m.layer.weight.quantile(0.9)),
    "used_twice": lambda m, x: m.layer(m.layer(x).relu()),
}


@pytest.mark.parametrize("forward", WEIGHTS.values(), ids=list(WEIGHTS))
def test_only_codes_remain_of_a_weight(forward):
    program = quantized(Net(forward, layer=nn.Linear(8, 8)), (3, 8, 8))
    assert [t.dtype for t in program.state_dict.values() if t.numel() == 64] == [torch.int8]


@pytest.mark.parametrize(
    ("exclude", "kept"), [("0.0", [0]), (["0"], [0, 1]), (["*.2"], [1, 3]), (("0.0", "1.2"), [0, 3])]
)
def test_excluded_layers_keep_float_weights_and_inputs(exclude, kept):
    second = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    program = quantized(nn.Sequential(mlp(), second), (32, 8), exclude=exclude)
    for index, layer in enumerate(calls(program, "linear")):
        assert [scale_of(program, node) is None for node in layer.args[:2]] == [index in kept] * 2


def test_excludes_a_layer_whose_parent_uses_its_weight():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    program = quantized(model, (2, 5, 16), exclude="self_attn.out_proj")
    assert [scale is None for scale in input_scales(program, "linear")] == [False, True, False, False]


def test_a_misspelt_name_is_an_error():
    with pytest.raises(ValueError, match=r"'haed'.*nearest are: 'head'"):
        quantized(residual_cnn(), (2, 3, 8, 8), exclude=["haed"])


def test_warns_when_nothing_is_quantized():
    with pytest.warns(UserWarning, match="nothing was quantized"):
        ptq.quantize(mlp(), [torch.randn(2, 8)], exclude="*")


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
@pytest.mark.parametrize("pooled", [True, False], ids=["max_pool", "skip"])
def test_a_mask_does_not_set_a_scale(pooled, fill):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv1d(4, 4, 1), nn.Linear(4, 4, bias=False)

        def forward(self, x):
            if not pooled:
                return (self.conv(x) + x.masked_fill(x < 0, fill)).sigmoid()
            masked = self.conv(x).masked_fill(torch.arange(8) > 5, fill)
            return self.head(nn.functional.max_pool1d(masked, 8).flatten(1))

    model, x = Masked(), torch.randn(16, 4, 8)
    assert (ptq.quantize(model, [x]).module()(x) - model(x)).norm() < 0.03 * model(x).norm()


def test_a_first_layer_that_works_in_place():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)), torch.randn(16, 8)
    got = ptq.quantize(model, [x]).module()(x.clone())
    torch.testing.assert_close(got, model(x), atol=0.05, rtol=0)


@pytest.mark.parametrize("method", ["auto", "max"])
def test_averages_of_zero_mean_values_take_their_own_scale(method):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8, bias=False))
    x = torch.randn(8, 16, 32, 32)
    program = ptq.quantize(model, [x], method=method)
    pooled, averages = activation_scales(program)
    assert pooled > 16 * averages
    assert decibels(program.module()(x), model(x)) > 35


def test_saved_histograms_serve_when_the_main_branch_of_a_projection_is_excluded():
    parts = {name: nn.Conv2d(4, 4, 1) for name in ("short", "first", "second")}
    model, x = Net(lambda m, x: m.short(x) + m.second(m.first(x)), **parts), torch.randn(2, 4, 6, 6)
    program = ptq.quantize(model, ptq.calibrate(model, [x]), exclude="second")
    assert [scale_of(program, node) for node in calls(program, "add")[0].args] == [None, None]


@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        ({}, [torch.float32]),
        ({"embeddings": True}, [torch.int8]),
        ({"embeddings": True, "format": "fp8"}, [torch.int8]),
        ({"embeddings": True, "exclude": "0"}, [torch.float32]),
    ],
    ids=["default", "int8", "fp8", "excluded"],
)
def test_embedding_tables_are_quantized_on_request(options, dtypes):
    model, ids = nn.Sequential(nn.Embedding(50, 16, padding_idx=0), nn.Linear(16, 4)), torch.arange(50)
    model[0].weight.data[7] *= 0.01
    program = ptq.quantize(model, [ids], **options)
    assert [each.dtype for each in program.state_dict.values() if each.shape == (50, 16)] == dtypes
    assert decibels(program.module()(ids), model(ids)) > 24
