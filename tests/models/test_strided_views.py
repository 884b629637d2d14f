"""`as_strided`, and the ops that become it, read the memory that eager has, whatever lowering does to it."""

import pytest
import torch
from torch.export import Dim

from tests.call.plain import ENTRY_POINTS, assert_same, compiled
from tests.support import Function, build

DYNAMIC = ({0: Dim.AUTO(max=24), 1: Dim.AUTO(max=24)},)
each_setting = pytest.mark.parametrize("dynamic_shapes", [None, DYNAMIC], ids=["static", "dynamic"])


def distinct(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(torch.Size(shape).numel(), generator=generator).reshape(shape).to(dtype)


def whole_memory(x):
    return x.as_strided([x.numel()], [1]) + 1


def corner(x, offset=None):
    return x.as_strided([2, 2], [3, 1], offset) + 1


def behind_other_layouts(x):
    """A repair or a decomposition gives each of these other strides than eager's."""
    ordered = x.t().sort(0).values
    return (
        whole_memory(ordered),
        ordered.unfold(0, 2, 1) + 1,
        ordered[1:].diagonal() + 1,
        corner(x.unfold(1, 2, 1)),
        whole_memory(torch.zeros_like(x.t()) + x.t()),
        whole_memory(x.t().select_scatter(x[:, 0] * 2, 0, 1)),
    )


def outside_of_a_view(x):
    y = x + 1
    return corner(y[:, 1:]), corner(x[:, ::2]), corner(y[1], 1), corner(y.chunk(2, 1)[1])


def windows_of_one_projection(x):
    """As in sliding-window attention: the strides are those of a reshaped slice."""
    keys = torch.cat([x, -x], 1)[:, x.shape[1] :].view(x.shape[0], 1, -1)
    row, _, column = keys.stride()
    return (keys.as_strided([x.shape[0] - 1, 2, x.shape[1]], [row, row, column]) + 1,)


def written(x):
    y = x.t().sort(0).values
    y.as_strided([2, 2], [3, 1]).fill_(-1)
    return (y + 1,)


def written_through_windows(x):
    """What no window covers keeps its value."""
    blocks, gaps, patches = x + 1, x + 2, x + 3
    blocks.unfold(0, 3, 3).mul_(2)
    gaps.unfold(1, 2, 4).mul_(2)
    patches.unfold(0, 3, 3).unfold(1, 2, 2)[0, 0].zero_()
    return blocks, gaps, patches


def across_blocks(x):
    before, row = x.t().select_scatter(x[:, 0] * 2, 0, 1), (x * 2).view(-1)[1:]
    with torch.autocast("cpu", enabled=False):
        read = whole_memory(before), row.as_strided([2], [1], 0) + 1
        inside, row = torch.zeros_like(x.t()) + x.t(), (x * 3).view(-1)[1:]
    return *read, whole_memory(inside), row.as_strided([2], [1], 0) + 1


MODELS = [
    behind_other_layouts,
    outside_of_a_view,
    windows_of_one_projection,
    across_blocks,
    written,
    written_through_windows,
]


@each_setting
@pytest.mark.parametrize("model", MODELS)
def test_in_one_engine(model, dynamic_shapes):
    module, _ = build(model, (distinct(8, 6),), dynamic_shapes=dynamic_shapes)
    for x in (distinct(8, 6), *([distinct(24, 20)] if dynamic_shapes else [])):
        assert_same(list(module(x)), list(model(x)))


def test_under_torch_compile():
    def model(x):
        return [each for part in MODELS for each in part(x)]

    x = distinct(8, 6)
    assert_same(compiled(Function(model), (x,), entry="torch.compile")(x), model(x))


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_an_input_keeps_what_no_written_window_covers(entry):
    def model(x):
        x.unfold(0, 3, 3).mul_(2)
        return x + 1

    ours, eagers = distinct(7) + 1, distinct(7) + 1
    assert_same((compiled(Function(model), (ours,), entry=entry)(ours), ours), (model(eagers), eagers))


def test_in_a_branch():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: corner(x.t().sort(0).values[1:]), corner, (x,))

    module, _ = build(model, (distinct(8, 6),))
    for x in (distinct(8, 6), -distinct(8, 6)):
        assert_same(module(x), model(x))


def test_in_pytorch_behind_an_engine():
    def model(x):
        return corner((x.t() + 1)[1:]), corner((x.t() + 1).double())

    x = distinct(8, 6)
    for settings in ({}, {"torch_executed_ops": {"torch.ops.aten.as_strided.default"}}):
        assert_same(compiled(Function(model), (x,), **settings)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_call_may_have_other_strides_than_the_example(dtype):
    def model(x):
        return x.unfold(1, 2, 2) + 1, x[1:].diagonal() + 1

    large = distinct(12, 12, dtype=dtype)
    calls = [large[2:8, ::2], large[:6, :6].clone().t(), large.flatten()[3:39].view(6, 6)]
    for example in calls:
        module = compiled(Function(model), (example,))
        for x in calls:
            assert_same(module(x), model(x))
