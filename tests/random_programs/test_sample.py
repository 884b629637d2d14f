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
