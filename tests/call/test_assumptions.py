"""What export took for granted holds in each call, or the call raises."""

import io

import pytest
import torch
from torch import ones
from torch.export import Dim

import trtparity
from tests.call.plain import Stateful, assert_same, compiled
from tests.support import export
from trtparity._host.loading import host
from trtparity.testing import without_gpu

D, AUTO = Dim("d", max=20), {0: Dim.AUTO}


def by_lengths(self, x, y):
    return x * 2 + y["y"].sum() if x.shape[0] > y["y"].shape[0] else x * 3


def means(self, x, y):
    return x.sum() * x.shape[0] + y.sum() * y.shape[0]


def pair(x, y):
    return ones(x), ones(y)


SIZES = {
    "a branch on an int": (
        lambda self, x, n: x * n if n > 3 else x - n,
        (None, Dim.DYNAMIC),
        [(ones(2), 5), (ones(2), 4), (ones(2), 3)],
        "n is 3",
    ),
    "a slice's bound": (
        lambda self, x, n: x[:n] * 2,
        (None, Dim.DYNAMIC),
        [(ones(8), 3), (ones(8), 7), (ones(8), 12)],
        "n is 12",
    ),
    "a branch on two sizes": (
        by_lengths,
        (AUTO, {"y": AUTO}),
        [(ones(x), {"y": ones(y)}) for x, y in ((5, 3), (3, 1), (4, 5))],
        r"x has the shape \[4\] and y\['y'\] has the shape \[5\]",
    ),
    "a branch on an odd size": (
        lambda self, x: x * 2 if x.shape[0] % 2 else x * 3,
        (AUTO,),
        [(ones(4),), (ones(6),), (ones(1),)],
        r"x has the shape \[1\]",
    ),
    "a branch that size 2 would take": (
        lambda self, x, y: x * y.sum() if x.shape[0] >= y.shape[0] else x,
        (AUTO, AUTO),
        [pair(5, 3), pair(1, 1), pair(1, 2)],
        r"x has the shape \[1\] and y has the shape \[2\]",
    ),
    "the last two rows": (
        lambda self, x: x[:, -2:].sum(1),
        ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),
        [(ones(2, 6, 3),), (ones(1, 4, 3),), (ones(2, 1, 3),)],
        r"x.shape\[1\] >= 2",
    ),
    "the second row, as a slice": (
        lambda self, x: x[1:2].sum(0),
        ({0: D},),
        [(ones(4, 3),), (ones(2, 3),), (ones(1, 3),)],
        r"x.shape\[0\] >= 2",
    ),
    "the second row": (
        lambda self, x: x[1] * 2,
        ({0: D},),
        [(ones(4, 3),), (ones(2, 3),), (ones(1, 3),)],
        r"x.shape\[0\] >= 2",
    ),
    "two rows in a branch": (
        lambda self, x: torch.cond(x.sum() > 0, lambda x: x[:2].sum(), lambda x: x.sum(), (x,)),
        (AUTO,),
        [(ones(4),), (ones(3),), (ones(1),)],
        r"x.shape\[0\] >= 2",
    ),
    "a multiple": (
        lambda self, x: x * (2 + x.shape[0] % 2),
        ({0: 2 * D},),
        [(ones(4),), (ones(8),), (ones(5),)],
        r"x has the shape \[5\]",
    ),
    "one Dim": (means, ({0: D}, {0: D}), [pair(4, 4), pair(1, 1), pair(1, 2)], r"y has the shape \[2\]"),
    "a derived Dim": (means, ({0: D + 1}, {0: D}), [pair(4, 3), pair(7, 6), pair(4, 7)], "x has the shape"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SIZES)
def test_sizes_that_export_did_not_trace_are_refused(name):
    step, shapes, (example, other, refused), cause = SIZES[name]
    torch.export.save(
        torch.export.export(Stateful(step), example, dynamic_shapes=shapes), file := io.BytesIO()
    )
    with trtparity.enabled(), without_gpu():
        module = host().dynamo.compile(torch.export.load(file), arg_inputs=example, min_block_size=1)
    assert_same(module(*other), step(None, *other))
    with pytest.raises(ValueError, match=cause):
        module(*refused)


def test_a_slice_that_fits_a_single_row_takes_one():
    def step(self, x):
        return x[-1:] + x[0] + x[:1] + x[1:].sum(0) + x[:-1].sum(0)

    module = compiled(model := Stateful(step), (ones(4, 3),), dynamic_shapes=(AUTO,))
    assert_same(module(ones(1, 3)), model(ones(1, 3)))


@pytest.mark.parametrize(("parts", "example", "other", "refused"), [(2, 8, 4, 5), (3, 13, 7, 8)])
def test_a_split_into_other_parts_than_export_saw_is_refused(parts, example, other, refused):
    model = Stateful(lambda self, x: [each * 2 for each in x.tensor_split(parts)])
    module = compiled(model, (ones(example),), dynamic_shapes=(AUTO,))
    assert_same(module(torch.arange(float(other))), model(torch.arange(float(other))))
    with pytest.raises(ValueError, match=rf"x.shape\[0\] % {parts}"):
        module(ones(refused))


FORGED = """
def matmul(self, x):
    return x * 3 if x.shape[0] % 4 == 0 else x * 2
"""


def test_a_guard_is_kept_whatever_its_file_and_function_are_called():
    exec(compile(FORGED, "torch_models/torch/_ops.py", "exec"), names := {})
    model = Stateful(names["matmul"])
    program = torch.export.export(model, (ones(10),), dynamic_shapes=(AUTO,))
    with trtparity.enabled(), without_gpu():
        module = host().dynamo.compile(program, arg_inputs=[ones(10)], min_block_size=1)
    assert_same(module(ones(9)), model(ones(9)))
    with pytest.raises(ValueError, match=r"x.shape\[0\] % 4"):
        module(ones(8))


def test_a_guard_that_an_op_asked_first_is_kept_if_the_model_asks_it_too():
    def step(self, x):
        steps = x.diff(dim=1)
        return steps * 2 if steps.shape[1] == 1 else steps * 3

    module = compiled(Stateful(step), (ones(2, 8, 3),), dynamic_shapes=({1: Dim.AUTO},))
    with pytest.raises(ValueError, match=r"x has the shape \[2, 2, 3\]"):
        module(ones(2, 2, 3))


def test_a_comparison_that_an_ops_guard_implied_is_kept_without_that_guard():
    def step(self, x):
        blocks = ONE_ROW_INSIDE["one padded block"](self, x)
        return blocks * 2 if x.shape[1] > 2 else blocks

    module = compiled(model := Stateful(step), (ones(2, 8, 3),), dynamic_shapes=({1: Dim.AUTO},))
    assert_same(module(ones(2, 3, 3)), model(ones(2, 3, 3)))
    with pytest.raises(ValueError, match=r"x has the shape \[2, 2, 3\]"):
        module(ones(2, 2, 3))


def test_a_stored_guard_is_mapped_to_its_argument_or_is_an_error():
    def step(self, *xs, **options):
        return xs[0] * (2 if (xs[1].shape[0] + options["y"]["z"].shape[0]) % 4 == 0 else 3)

    args, kwargs = (ones(2), ones(3)), {"y": {"z": ones(5)}}
    shapes = torch.export.ShapesCollection()
    shapes[args[1]] = shapes[kwargs["y"]["z"]] = AUTO
    program = torch.export.export(Stateful(step), args, kwargs, dynamic_shapes=shapes)
    program.example_inputs = None  # with them, PyTorch itself fails on this guard
    torch.export.save(program, file := io.BytesIO())
    program, settings = torch.export.load(file), {"arg_inputs": args, "kwarg_inputs": kwargs}
    with trtparity.enabled(), without_gpu():
        with pytest.raises(ValueError, match="% 4"):
            host().dynamo.compile(program, min_block_size=1, **settings)(*args, y={"z": ones(6)})
        program._guards_code = ["L['elsewhere'].size()[0] != 7"]
        with pytest.raises(ValueError, match=r"elsewhere.* cannot be told from the shapes"):
            host().dynamo.compile(program, min_block_size=1, **settings)


ONE_ROW_INSIDE = {
    "a broadcast": lambda self, x: x.diff(dim=1),
    "a matmul": lambda self, x: x[:, 1:].transpose(0, 1) @ self.inner[0].weight,
    "a reshape": lambda self, x: torch.conv1d(x.transpose(1, 2), ones(3, 3, 2)).flatten(1),
    "one padded block": lambda self, x: (
        torch.constant_pad_nd(x, (0, 0, 0, (4 - x.shape[1] % 4) % 4)).mT.reshape(2, 3, -1, 4).sum(3)
    ),
}


@pytest.mark.parametrize("name", ONE_ROW_INSIDE)
def test_a_size_that_only_changes_strides_is_taken(name):
    model, x = Stateful(ONE_ROW_INSIDE[name]), torch.arange(12.0).reshape(2, 2, 3)
    program = torch.export.export(model, (ones(2, 8, 3),), dynamic_shapes=({1: Dim.AUTO},))
    with trtparity.enabled(), without_gpu():
        assert_same(host().dynamo.compile(program, arg_inputs=[x], min_block_size=1)(x), model(x))


def centre_crop(self, x):
    side = min(x.shape)
    top, left = ((each - side) // 2 for each in x.shape)
    return x[top : top + side, left : left + side] * 2


def overwritten_start(self, x):
    wide = torch.nn.functional.interpolate(x[None], size=max(x.shape)).clone()
    wide[:, :, : x.shape[0]] = -1
    return wide


def overwritten_blocks(self, x):
    y = x + 1
    y[:, : x.shape[1] // 4 * 4] = 0
    return y


COVERING_SLICES = {
    "a write up to the other size": (overwritten_start, (12, 10)),
    "a write to whole blocks": (overwritten_blocks, (9, 16)),
    "a centre crop": (centre_crop, (9, 12)),
    "whole blocks": (lambda self, x: x[:, : x.shape[1] // 4 * 4].reshape(x.shape[0], -1, 4).sum(2), (9, 16)),
    "the shorter length": (lambda self, x: x[0, : min(x.shape)] + x[: min(x.shape), 0], (12, 10)),
}


@pytest.mark.parametrize("name", COVERING_SLICES)
def test_a_slice_may_cover_its_axis_or_not(name):
    step, example = COVERING_SLICES[name]
    model, axis = Stateful(step), Dim.DYNAMIC(min=8, max=40)
    module = compiled(model, (ones(example),), dynamic_shapes=({0: axis, 1: axis},))
    for shape in ((8, 8), (21, 9), (9, 21), (40, 40)):
        x = torch.arange(float(shape[0] * shape[1])).reshape(shape)
        assert_same(module(x), model(x))


def test_buffers_on_one_memory_are_refused_if_one_is_written():
    def step(self, x):
        self.a.add_(x)
        return self.b * 2

    model, memory, x = Stateful(step), torch.zeros(5), ones(3)
    model.a, model.b = memory[:3], memory[2:]
    program = torch.export.export(model, (x,))
    for each in (model, program):
        assert "shares memory with b" in trtparity.check(each, (x,), min_block_size=1).failures[0].message
    with trtparity.enabled(), without_gpu(), pytest.raises(ValueError, match="shares memory with b"):
        host().dynamo.compile(program, arg_inputs=[x], min_block_size=1)


def split_at_a_flat_batch(dim):
    program = export(lambda x: x.flatten().sin().cos(), (ones(3, 4),), ({0: dim},))
    with trtparity.enabled(), without_gpu() as partitions:
        settings = {"min_block_size": 1, "torch_executed_ops": {"torch.ops.aten.sin.default"}}
        return host().dynamo.compile(program, arg_inputs=[ones(3, 4)], **settings), partitions


@pytest.mark.parametrize("dim", [Dim("batch", min=1, max=8), D, Dim.DYNAMIC], ids=["1", "0", "dynamic"])
def test_a_later_engine_takes_a_batch_of_one(dim):
    module, (_, later) = split_at_a_flat_batch(dim)
    assert tuple(later.inputs[0].shape["min_shape"]) == (4,)
    torch.testing.assert_close(module(ones(1, 4)), ones(4).sin().cos())


@pytest.mark.parametrize("rows", [2, 9])
def test_a_size_outside_the_profile_raises_as_on_a_gpu(rows):
    module, _ = split_at_a_flat_batch(Dim("batch", min=3, max=8))
    with pytest.raises(
        RuntimeError, match=rf"x has the shape \[{rows}, 4\], but its engine takes \[3, 4\] to"
    ):
        module(ones(rows, 4))
