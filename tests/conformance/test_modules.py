"""A seeded part of `make conformance-modules`."""

import random

import pytest

from tests.conformance.module_cases import cases_of, judge, module_infos
from tests.conformance.modules import problems_of
from trtparity._host import releases

COMMON = ["nn.BatchNorm1d", "nn.RNNCell"]
DRAWS = 3
measured = pytest.mark.skipif(
    releases.is_before(2, 14) or not releases.is_before(2, 15),
    reason="the table is that of Torch-TensorRT 2.14",
)


@pytest.mark.sweep
@measured
@pytest.mark.parametrize("op", [*COMMON, *range(DRAWS)])
def test_no_sample_is_wrong_or_refused_for_an_unknown_reason(op):
    op = random.Random(0).sample(sorted(module_infos()), DRAWS)[op] if isinstance(op, int) else op
    cases = list(cases_of(op))
    assert cases
    for case, result in zip(cases, judge(cases), strict=True):
        assert not problems_of(result), (case.name, case.shown)


@measured
def test_the_comparison_finds_a_fault_of_stock():
    (case,) = (case for case in cases_of("nn.RNNCell") if (case.variant, case.draw) == ("autocast", 0))
    assert judge([case], stock=True)[0].outcome == "wrong"
