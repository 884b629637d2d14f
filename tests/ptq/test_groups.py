import io
import logging

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.export import Dim

import trtparity
from tests.ptq.graphs import Net, assert_same_state, decibels, norm, snapshot
from trtparity import ptq

PT2E, STEP = torch.ops.quantized_decomposed, 2.0**-5


def pt2e(x, step=STEP):
    parameters = step, 128, 0, 255, torch.uint8
    return PT2E.dequantize_per_tensor(
        PT2E.quantize_per_tensor(x, *parameters), *parameters, out_dtype=x.dtype
    )


def canonical(x, step=STEP, format="int8"):
    scale = torch.full([1] * x.dim(), step)
    return trtparity.dequantize(trtparity.quantize(x, scale, format=format), scale, dtype=x.dtype)


def dynamic(x):
    parameters = *PT2E.choose_qparams.tensor(x, -128, 127, 1e-8, torch.int8), -128, 127, torch.int8
    return PT2E.dequantize_per_tensor.tensor(PT2E.quantize_per_tensor.tensor(x, *parameters), *parameters)


def of_dtype(program, dtype):
    return [tensor for tensor in program.state_dict.values() if tensor.dtype == dtype]


@pytest.fixture
def complete(caplog):
    def run(forward, x, layer=None, decomposed=False, **parts):
        source = torch.export.export(Net(forward, layer=layer or nn.Linear(8, 8), **parts).eval(), (x,))
        source = source.run_decompositions() if decomposed else source
        text, state = str(source), snapshot(source)
        with caplog.at_level(logging.INFO, "trtparity.ptq"):
            result = ptq.complete_groups(source)
        assert result is not source
        assert str(source) == text
        assert_same_state(snapshot(source), state)
        return source, result

    return run


LAYERS = {
    "linear": (lambda: nn.Linear(8, 6), (4, 8), 0),
    "linear_on_tokens": (lambda: nn.Linear(8, 6), (2, 4, 8), 0),
    "conv": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 0),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 3, 3), 1),
    "grouped_transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), (2, 4, 5), 1),
}


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("pair", [pt2e, canonical])
@pytest.mark.parametrize(("make", "shape", "axis"), LAYERS.values(), ids=list(LAYERS))
def test_weight_and_bias_land_on_their_grids(complete, caplog, make, shape, axis, pair, decomposed):
    layer, x = make(), torch.randn(shape)
    _, result = complete(lambda m, x: pair(m.layer(pair(x)).relu().clamp(max=3)), x, layer, decomposed)
    assert "completed layer" in caplog.text

    steps = layer.weight.data.movedim(axis, 0).flatten(1).abs().amax(1) / 127
    zeros, grid = torch.zeros_like(steps).int(), STEP * steps.repeat(6 // len(steps))
    layer.weight.data = torch.fake_quantize_per_channel_affine(
        layer.weight.data, steps, zeros, axis, -127, 127
    )
    assert [codes.tolist() for codes in of_dtype(result, torch.int32)] == [
        (layer.bias / grid).round().tolist()
    ]
    layer.bias.data = (layer.bias.data / grid).round() * grid
    assert torch.equal(result.module()(x), pair(layer(pair(x)).relu().clamp(max=3)))
    assert all(tensor.numel() <= 6 for tensor in of_dtype(result, torch.float32))

    again = ptq.complete_groups(result)
    assert str(again.graph) == str(result.graph)
    assert_same_state(snapshot(again), snapshot(result))


COMPLETED = {
    "quantize_right_after": lambda m, x: pt2e(m.layer(pt2e(x))),
    "in_place_relu": lambda m, x: pt2e(m.layer(pt2e(x)).relu_()),
    "batch_norm_and_pool": lambda m, x: pt2e(torch.max_pool1d(m.norm(m.layer(pt2e(x))), 2)),
    "residual": lambda m, x: pt2e(m.layer(pt2e(x)) + x),
    "transposed_input": lambda m, x: pt2e(m.layer(pt2e(x).transpose(0, 1))),
    "dynamic_scales": lambda m, x: dynamic(m.layer(dynamic(x))),
}


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("forward", COMPLETED.values(), ids=list(COMPLETED))
def test_single_paths_count(complete, forward, decomposed):
    x = torch.randn(3, 4, 8)
    source, result = complete(forward, x, decomposed=decomposed, norm=norm(4, nn.BatchNorm1d))
    assert [codes.numel() for codes in of_dtype(result, torch.int8)] == [64]
    assert decibels(result.module()(x), source.module()(x)) > 30


LEFT = {
    "branches": lambda m, x: pt2e(y := m.layer(pt2e(x)).relu()) + y.sin(),
    "graph output": lambda m, x: (y := m.layer(pt2e(x)), pt2e(y)),
    "dtype changes": lambda m, x: pt2e(m.layer(pt2e(x)).half().float()),
    "not come from a dequantize": lambda m, x: pt2e(m.layer(x)),
    "another layer": lambda m, x: pt2e(m.layer(m.layer(pt2e(x)))),
    "not a plain constant": lambda m, x: pt2e(nn.functional.linear(pt2e(x), x)),
    "already quantized": lambda m, x: pt2e(nn.functional.linear(pt2e(x), pt2e(m.layer.weight))),
}


@pytest.mark.parametrize(("reason", "forward"), LEFT.items(), ids=list(LEFT))
def test_other_groups_are_left_with_the_reason(complete, caplog, reason, forward):
    x = torch.randn(4, 8)
    source, result = complete(forward, x)
    assert reason in caplog.text
    assert "completed" not in caplog.text
    torch.testing.assert_close(result.module()(x), source.module()(x), rtol=0, atol=0)


ROUNDED_WEIGHTS = {
    "fake_quantize": lambda w: torch.fake_quantize_per_tensor_affine(w, STEP, 0, -128, 127),
    "round_to_blocks": lambda w: torch.ops.trtparity.round_to_blocks(w, None, "fp8", 8, "tensorrt"),
    "cast": lambda w: w.to(torch.float8_e5m2).float(),
}


@pytest.mark.parametrize("rounded", ROUNDED_WEIGHTS.values(), ids=list(ROUNDED_WEIGHTS))
def test_a_weight_is_not_quantized_twice(complete, caplog, rounded):
    complete(lambda m, x: pt2e(nn.functional.linear(pt2e(x), rounded(m.layer.weight))), torch.randn(4, 8))
    assert "its weight is already quantized" in caplog.text


def test_a_weight_that_the_model_updates_is_left(complete):
    def forward(m, x):
        m.weight[0].add_(1)
        return pt2e(nn.functional.linear(pt2e(x), m.weight))

    _, result = complete(forward, torch.randn(4, 8), weight=nn.Buffer(torch.randn(8, 8)))
    assert not of_dtype(result, torch.int8)


def test_a_shared_weight_stays_right_for_each_user(complete):
    def forward(m, x):
        return m.layer(x), pt2e(m.layer(pt2e(x))), pt2e(m.layer(pt2e(x, 2 * STEP)))

    x = torch.randn(4, 8)
    source, result = complete(forward, x)
    assert torch.equal(result.module()(x)[0], source.module()(x)[0])
    assert len(of_dtype(result, torch.int8)) == 1
    fine, coarse = of_dtype(result, torch.int32)
    assert (fine - 2 * coarse).abs().max() <= 1


def test_a_bias_too_large_for_int32_stays_float(complete, caplog):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    layer.bias.data[3] = 1e7
    source, result = complete(lambda m, x: pt2e(m.layer(pt2e(x)), 1e5), x, layer)
    assert "does not fit the int32 grid" in caplog.text
    assert of_dtype(result, torch.int8)
    assert torch.equal(result.module()(x), source.module()(x))


def test_a_channel_of_zeros_keeps_its_bias(complete):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    layer.weight.data[2], layer.bias.data[2] = 0, 0.25
    _, result = complete(lambda m, x: canonical(m.layer(canonical(x))), x, layer)
    assert result.module()(x)[:, 2].tolist() == [0.25] * 4


def test_an_fp8_group_in_fp16_gets_an_fp8_weight(complete):
    x = torch.randn(4, 8).half()
    source, result = complete(
        lambda m, x: canonical(m.layer(canonical(x, format="fp8"))), x, nn.Linear(8, 8).half()
    )
    assert of_dtype(result, torch.float8_e4m3fn)
    assert decibels(result.module()(x), source.module()(x)) > 20


def test_dynamic_shapes_survive_with_saving_on_both_sides():
    def reloaded(program):
        torch.export.save(program, file := io.BytesIO())
        return torch.export.load(file)

    model = Net(
        lambda m, x: pt2e(m.layer(pt2e(x)).view(x.shape[0], -1)), layer=nn.Conv1d(4, 4, 3, bias=False)
    )
    source = torch.export.export(model, (torch.randn(2, 4, 6),), dynamic_shapes=({0: Dim("batch")},))
    result, x = reloaded(ptq.complete_groups(reloaded(source))), torch.randn(5, 4, 6)
    assert of_dtype(result, torch.int8)
    assert decibels(result.module()(x), model(x)) > 30


def test_a_module_is_refused():
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        ptq.complete_groups(nn.Linear(2, 2))
