"""The smallest faults that fail, as docs/measurements.md lists them, and the same models without them."""

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.check.faults import (
    aten,
    check,
    float_stack,
    gain,
    gain_in_one_channel,
    in_layer,
    linear_then,
    offset,
    quantized_stack,
    where_rows,
)
from trtparity.converters.quantization.quantize import quantize

SMALLEST = {
    torch.float32: {"gain": 1e-4, "offset": 1e-4, "channel": 2e-4},
    torch.float16: {"gain": 3e-3, "offset": 3e-3, "channel": 8e-3},
    torch.bfloat16: {"gain": 2e-2, "offset": 2e-2, "channel": 6e-2},
}
each_dtype = pytest.mark.parametrize("dtype", SMALLEST, ids=str)


def smallest(kind, dtype):
    amount = SMALLEST[dtype][kind]
    return (
        gain_in_one_channel(amount, dtype)
        if kind == "channel"
        else {"gain": gain, "offset": offset}[kind](amount)
    )


@pytest.fixture
def plant(register):
    return lambda fault: register(trtparity.converter(aten.linear.default), linear_then(fault))


def assert_blames(report, node):
    assert not report
    assert report.first_divergence.name == node, report


@pytest.mark.sweep
@each_dtype
def test_a_deep_stack_passes_and_a_gain_per_layer_does_not(plant, dtype):
    model, x = float_stack(24, dtype)
    plant(lambda net, y, name: y)
    assert check(model, x)
    plant(smallest("gain", dtype))
    assert_blames(check(model, x), "linear")


@each_dtype
@pytest.mark.parametrize(("kind", "depth"), [("gain", 2), ("offset", 2), ("channel", 2), ("channel", 12)])
def test_a_fault_in_one_layer(plant, dtype, kind, depth):
    plant(in_layer(depth // 2, smallest(kind, dtype)))
    assert_blames(check(*float_stack(depth, dtype)), f"linear_{depth // 2}")


@pytest.mark.sweep
@pytest.mark.parametrize(("depth", "zero_point"), [(2, 0), (2, 40), (12, 0)])
def test_a_quantized_stack_passes_and_faults_far_below_a_step_do_not(plant, depth, zero_point):
    model, x = quantized_stack(depth, zero_point)
    assert check(model, x)
    for kind in SMALLEST[torch.float32]:
        plant(lambda net, y, name, kind=kind: smallest(kind, torch.float32)(net, y, name))
        assert "linear" in check(model, x).first_divergence.name


@pytest.mark.parametrize(
    ("depth", "dtype"), [(12, torch.float32), *((1, each) for each in SMALLEST)], ids=str
)
def test_codes_that_are_off_by_one_in_one_channel(register, depth, dtype):
    def one_up(ctx, target, args, kwargs, name):
        net, steps = trtparity.Net(ctx, f"{name} shift"), torch.eye(32)[:1] * args[1].item() * 0.99
        x = net.cast(args[0], torch.float32)
        x = net.binary("SUM", x, net.tensor(steps)) if next(calls) == depth - 1 else x
        return quantize(ctx, target, (x, *args[1:]), kwargs, name)

    calls = iter(range(depth))
    register(trtparity.converter(torch.ops.trtparity.quantize.default), one_up)
    difference = check(*quantized_stack(depth, dtype=dtype)).differences[0]
    assert (difference.steps, difference.index[1]) == (1, 0)


@each_dtype
def test_a_fault_at_sizes_that_are_no_multiple_of_8(plant, dtype):
    def is_ragged(net, rows):
        return net.binary("LESS", net.binary("PROD", net.binary("FLOOR_DIV", rows, 8), 8), rows)

    plant(where_rows(is_ragged, smallest("gain", dtype)))
    report = check(*float_stack(1, dtype), dynamic_shapes=({0: Dim("rows", min=8, max=64)},))
    assert_blames(report, "linear")
    assert report.differences[0].input_shapes == [[17, 32]]


def test_the_rule_names_a_steady_gain(plant):
    plant(gain(0.0234375))
    assert check(*float_stack(1, torch.bfloat16)).differences[0].rule.startswith("a steady gain of +2.")
