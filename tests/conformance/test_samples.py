"""A seeded part of `make conformance`, and the sweep itself."""

import os
import random

import pytest
import torch

from tests.conformance import page, refusals, sweep
from tests.conformance.cases import cases_of, op_infos
from tests.conformance.judging import FAULTS, difference, judge
from trtparity._host import releases

COMMON = [
    "add",
    "div.floor_rounding",
    "__getitem__",
    "index_put",
    "scatter_add",
    "max.reduction_with_dim",
    "sort",
    "nn.functional.bilinear",
    "_batch_norm_with_update",
]
DRAWS = 17
measured = pytest.mark.skipif(
    releases.is_before(2, 14) or not releases.is_before(2, 15),
    reason="the table is that of Torch-TensorRT 2.14",
)


@pytest.mark.sweep
@measured
@pytest.mark.parametrize("op", [*COMMON, *range(DRAWS)])
def test_no_case_is_wrong_or_refused_for_an_unknown_reason(op):
    op = random.Random(0).sample(sorted(op_infos()), DRAWS)[op] if isinstance(op, int) else op
    cases = list(cases_of(op))
    for case, result in zip(cases, judge(cases), strict=True):
        assert result.outcome not in FAULTS, (case.name, case.shown, result)
        assert all(refusals.row_of(*each) for each in result.refusals), (case.name, result)


@measured
def test_the_comparison_finds_the_faults_of_stock():
    cases = {case.variant: case for case in cases_of("mul")}
    results = judge([cases["float32"], cases["int64 with 2.5"], cases["uint8"]], stock=True)
    assert [each.outcome for each in results] == ["one engine", "wrong", "crashes"]


@pytest.mark.parametrize("got", [torch.tensor([2**53]), torch.tensor(2**53 + 1), torch.tensor([2.0**53])])
def test_an_integer_must_be_equal_in_value_shape_and_dtype(got):
    assert difference([got], [torch.tensor([2**53 + 1])])


def test_a_sweep_survives_an_abort_and_resumes(tmp_path, monkeypatch):
    def aborting(cases, stock):
        if any(case.variant == "int8" for case in cases):
            os._exit(1)
        return [sweep.Result("one engine")] * len(cases)

    monkeypatch.setattr(sweep, "judge", aborting)
    path = tmp_path / "results.jsonl"
    sweep.sweep(path, ["neg"], stock=False)
    first = sweep.stored(path)
    assert [name for name, row in first.items() if row["outcome"] == "aborts"] == ["neg[int8]0"]
    sweep.sweep(path, ["neg"], stock=False, again=lambda row: row["outcome"] == "aborts")
    assert len(path.read_text().splitlines()) == len(first) + 1


def test_the_page_lists_the_repairs_of_today():
    assert page.PAGE.read_text().endswith(page.repairs()), "run make conformance"
