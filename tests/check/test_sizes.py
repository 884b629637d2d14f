"""Which sizes a dynamic model is checked at."""

import math

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.check.faults import check
from tests.support import export
from trtparity.checking.inputs.sizes import MOST_BYTES

LENGTH = Dim("length", min=2, max=12)


def gathered(x, i):
    return x.cumsum(1).gather(1, i)


def check_gathered(**options):
    return check(
        gathered, torch.randn(2, 6), torch.tensor([[5], [4]]), dynamic_shapes=({1: LENGTH}, None), **options
    )


def test_a_size_that_resizing_makes_invalid_is_skipped_with_a_note():
    report = check_gathered()
    assert report
    assert [run.input_shapes[0] for run in report.runs] == [[2, 6], [2, 12], [2, 7]]
    (note,) = report.notes
    assert "(2, 2), (2, 1) were skipped" in note
    assert "more_inputs" in str(report)


def test_inputs_of_the_users_own_stand_in_for_it():
    report = check_gathered(more_inputs=[(torch.randn(2, 2), torch.tensor([[1], [0]]))])
    assert (report.ok, report.notes, report.runs[1].input_shapes[0]) == (True, [], [2, 2])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.randn(2, 13), torch.tensor([[1], [0]])), "outside the program's dynamic shapes"),
        ((torch.randn(2, 3), torch.tensor([[1.0], [0]])), "input i is torch.float32"),
        ((torch.randn(2, 3),), "a tuple like args"),
    ],
)
def test_more_inputs_that_do_not_fit(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_gathered(more_inputs=[inputs])


def test_a_huge_range_is_capped_by_the_largest_tensor_inside():
    report = check(
        lambda x: (x[:, None] + x).amax(0), torch.randn(4), dynamic_shapes=({0: Dim("n", max=2**30)},)
    )
    assert report, report
    assert max(run.input_shapes[0][0] for run in report.runs) == math.isqrt(MOST_BYTES // 4)
    assert "capped" in report.notes[0]


def test_a_range_that_tensorrt_cannot_hold_is_named():
    report = check(lambda x: x + 1, torch.randn(4), dynamic_shapes=({0: Dim("n", max=2**31)},))
    assert "2**31 - 1" in report.failures[0].message


def test_a_size_that_the_compile_freezes_fails_and_stays_dynamic_in_the_callers_program(register):
    register(
        trtparity.frontend(torch.ops.aten.relu.default), lambda x: x.clamp(min=0) * (int(x.shape[0]) > 0)
    )
    program = export(torch.nn.ReLU(), (x := torch.randn(4),), ({0: LENGTH},))
    before = str(program)
    assert "froze a dynamic size" in check(program, x).failures[-1].message
    assert str(program) == before


def shapes_tried(report):
    assert report.ok, str(report)
    return [run.input_shapes for run in report.runs]


def test_only_the_given_sizes_are_checked_on_request():
    assert shapes_tried(check_gathered(sizes="given")) == [[[2, 6], [2, 1]]]
    with pytest.raises(ValueError, match='pass "all"'):
        check_gathered(sizes="some")


def test_axes_that_the_program_needs_equal_move_together():
    def model(ids, mask):  # as transformers reads a mask, which leaves the two batch sizes apart
        return ids * mask[torch.arange(ids.shape[0])] if torch.compiler.is_exporting() else ids * mask[:1]

    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2
    report = check(model, torch.randn(4, 4), torch.ones(4, 4), dynamic_shapes=shapes)
    assert all(ids == mask for ids, mask in shapes_tried(report))
    assert ([[8, 2], [8, 2]] in shapes_tried(report), report.notes) == (True, [])


def test_a_cache_moves_as_one_and_is_tried_empty():
    past, args = {0: Dim("past", min=0, max=16)}, (torch.randn(5), torch.randn(5), torch.randn(6))
    shapes = (past, past, {0: Dim("new", min=1, max=8)})
    report = check(lambda k, v, new: torch.cat([k, new]) * torch.cat([v, new]), *args, dynamic_shapes=shapes)
    assert all(each in shapes_tried(report) for each in ([[16], [16], [1]], [[0], [0], [6]]))
    assert not any("skipped" in each for each in report.notes)


def test_a_fault_at_size_0_is_found(register):
    def wrong_when_empty(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.select(net.binary("EQUAL", net.size(args[0], 0), 2), args[0], net.unary("NEG", args[0]))

    register(trtparity.converter(torch.ops.aten.neg.default), wrong_when_empty)
    shapes = ({0: Dim("past", min=0, max=5)}, None)
    report = check(lambda k, new: -torch.cat([k, new]), torch.randn(3), torch.randn(2), dynamic_shapes=shapes)
    assert report.differences[0].input_shapes == [[0], [2]]


def test_offsets_and_boundaries_stay_sorted():
    bag = torch.nn.EmbeddingBag(9, 4)

    def model(ids, offsets):
        return bag(ids, offsets), torch.bucketize(ids, offsets)

    shapes = (None, {0: Dim("bags", min=2, max=8)})
    report = check(model, torch.randint(9, (7,)), torch.tensor([0, 2, 5]), dynamic_shapes=shapes)
    assert [[7], [8]] in shapes_tried(report)


def test_an_axis_that_cannot_move_leaves_the_other_checked():
    shapes = ({0: Dim("rows", min=2, max=8), 1: Dim.DYNAMIC},)
    report = check(lambda x: x + 1 if x.shape[1] // 2 == 3 else x, torch.randn(3, 6), dynamic_shapes=shapes)
    assert [[8, 6]] in shapes_tried(report)


def test_a_sorter_still_sorts():
    def model(edges, sorter, x):
        return torch.searchsorted(edges, x, sorter=sorter)

    edges, shapes = torch.tensor([2.0, -1, 0.5, 0]), ({0: LENGTH}, {0: LENGTH}, None)
    report = check(model, edges, edges.argsort(), torch.randn(9), dynamic_shapes=shapes)
    assert [each[0] for each in shapes_tried(report)] == [[4], [2], [12], [5]]


def test_a_size_at_which_the_program_is_not_the_model_fails():
    def model(x):
        return x * (1 if torch.compiler.is_exporting() or x.shape[0] < 12 else 2)

    report = check(model, torch.randn(5), dynamic_shapes=({0: LENGTH},))
    assert (report.ok, report.differences[0].input_shapes) == (False, [[12]])


def test_a_size_that_the_program_refuses_must_not_give_other_values():
    def model(x):
        return [each * 2 for each in x.tensor_split(2)]

    x, shapes = torch.arange(8.0), ({0: Dim.DYNAMIC},)
    assert "the exported program refuses them" in check(model, x, dynamic_shapes=shapes).notes[0]
    (failure,) = check(model, x, dynamic_shapes=shapes, stock=True).failures
    assert "and returned a wrong result" in failure.message


@pytest.mark.parametrize("dim", [Dim("batch", min=1, max=8), Dim.DYNAMIC(max=8)], ids=["named", "dynamic"])
def test_a_branch_at_size_one_is_refused_and_reported(dim):
    report = check(lambda x: x * 2 if x.shape[0] == 1 else x * 3, torch.ones(4), dynamic_shapes=({0: dim},))
    assert report.ok
    assert "differs from its export where x.shape[0] is 1" in report.warnings[0]
    assert "(1,) were skipped" in report.notes[0]


@pytest.mark.parametrize("dim", [Dim.DYNAMIC, Dim.DYNAMIC(max=8)], ids=["unbounded", "bounded"])
def test_a_wrong_value_at_size_one_fails_where_export_starts_at_two(register, dim):
    def wrong_at_one(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        is_many = net.binary("GREATER", net.size(args[0], 0), 1)
        return net.binary("PROD", net.unary("NEG", args[0]), net.cast(is_many, torch.float32))

    register(trtparity.converter(torch.ops.aten.neg.default), wrong_at_one)
    report = check(lambda x: -x, torch.ones(4), dynamic_shapes=({0: dim},))
    assert report.differences[0].input_shapes == [[1]]


def test_a_dynamic_integer_gets_another_value(register):
    def model(x, k):
        return x * k

    def baking_in_three(ctx, target, args, kwargs, name):
        return trtparity.Net(ctx, name).binary("PROD", args[0], 3)

    options = {"dynamic_shapes": (None, Dim.DYNAMIC)}
    assert len(check(model, torch.ones(4), 3, **options).runs) == 2
    register(trtparity.converter(torch.ops.aten.mul.Tensor), baking_in_three)
    report = check(model, torch.ones(4), 3, **options)
    assert (report.ok, report.notes) == (False, ["in the call that failed, the integer arguments were [4]"])


def test_an_embedding_bag_gets_no_empty_offsets():
    """Eager would end the process."""
    model = torch.nn.EmbeddingBag(10, 4, mode="max", padding_idx=0)
    shapes = {0: Dim("ids", max=32)}, {0: Dim("bags", max=8)}
    args = torch.arange(1, 8), torch.tensor([0, 2, 3])
    assert trtparity.check(model, args, dynamic_shapes=shapes, min_block_size=1).ok


def test_an_integer_that_may_be_zero_does_not_put_empty_inputs_in_the_profile():
    def model(x, cache, at):
        count = x.shape[2]
        cache[:, :, at : at + count] = x
        keys = cache[:, :, : at + count]
        mask = torch.ones(count, at + count, dtype=torch.bool).tril(at)
        return torch.nn.functional.scaled_dot_product_attention(x, keys, keys, mask)

    args = torch.randn(1, 2, 3, 8), torch.zeros(1, 2, 16, 8), 2
    shapes = {2: Dim("tokens", max=8)}, None, Dim.DYNAMIC
    report = trtparity.check(model, args, dynamic_shapes=shapes, min_block_size=1)
    assert report.ok, str(report)
    assert any("a GPU refuses an empty axis" in each for each in report.notes)
