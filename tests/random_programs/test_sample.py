"""A sample of what `make random-programs` runs, and proof that a fault would show."""

import pytest
import torch

from tests.random_programs.drawing import draw
from tests.random_programs.judging import FALLS_BACK, RIGHT, WRONG, judge
from tests.random_programs.program import Program
from tests.random_programs.shrinking import shrink


@pytest.mark.parametrize("seeds", [range(20, 32), [32], [33]], ids=str)
def test_a_plain_compile_gives_eagers_values(seeds):
    programs = list(map(draw, seeds))
    results = judge(programs) or [judge([each])[0] for each in programs]
    for program, result in zip(programs, results, strict=True):
        assert result.outcome == RIGHT, f"{result}\n{program}"


FOUND = {
    "a written slice that has one element at the example": 20039,
    "a range that a test of strides would narrow": 21416,
    "a bound of -n before the axis's start": 21418,
    "a select between equal branches": 21481,
    "a long division behind a reduction": 21639,
    "a slice that is empty at the example, and on its guard's boundary": 22837,
    "the variance along an axis of a 0-d tensor": 25237,
}


@pytest.mark.parametrize("seed", FOUND.values(), ids=FOUND)
def test_what_it_has_found_stays_right(seed):
    (result,) = judge([draw(seed)])
    assert result.outcome == RIGHT, f"{result}\n{draw(seed)}"


def written(*lines):
    inputs = ("x", torch.float32, ("n", "m")), ("y", torch.int64, ("m",))
    return Program(0, 0, inputs, lines, ((3, 2),))


def test_a_fault_of_stock_is_found_and_shrunk_to_its_line():
    def is_wrong(program):
        return judge([program], stock=True)[0].outcome == WRONG

    program = written("v2 = x + y", "v3 = v2.roll(-5, 0)", "v4 = v3 + 1")
    assert shrink(program, is_wrong).lines == ("v3 = x.roll(-5, 0)",)


def test_a_fallback_is_counted_apart():
    (result,) = judge([written("v2 = (x + y).double().sin().float()")])
    assert result.outcome == FALLS_BACK
