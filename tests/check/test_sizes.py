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
    assert ("2**31 - 1" in report.failures[0].message, "capped" in report.notes[0]) == (True, True)


def test_a_size_that_the_compile_freezes_fails_and_stays_dynamic_in_the_callers_program(register):
    register(
        trtparity.frontend(torch.ops.aten.relu.default), lambda x: x.clamp(min=0) * (int(x.shape[0]) > 0)
    )
    program = export(torch.nn.ReLU(), (x := torch.randn(4),), ({0: LENGTH},))
    before = str(program)
    assert "froze a dynamic size" in check(program, x).failures[-1].message
    assert str(program) == before
