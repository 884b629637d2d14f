"""A result that leaves its dtype's range is named, with a way out that works."""

import math

import pytest
import torch
from torch import nn

import trtparity
from tests.check.faults import check

AUTOCAST = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}


def overflowing(gain):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)).eval()
    model[0].weight.data *= 400
    model[2].weight.data *= gain
    model[4].weight.data /= 1000
    return model, torch.randn(16, 8)


@pytest.mark.parametrize("gain", [500, 100_000], ids=["some NaN", "all NaN"])
def test_where_eager_overflows_too_the_report_is_ok_and_warns(gain):
    model, x = overflowing(gain)
    model, x = model.half(), x.half()
    exact = nn.functional.linear(model[:2](x).double(), model[2].weight.double(), model[2].bias.double())
    report = check(model, x)
    assert (report.ok, report.first_overflow.module) == (True, "2"), str(report)
    largest = float(report.first_overflow.reason.split()[2].replace(",", ""))
    assert largest == pytest.approx(exact.abs().max().item(), rel=2e-3)
    for shown in (" ".join(str(report).split()), report.to_html()):
        assert all(each in shown for each in ("in 2 ", "overflows", "65,504", "model.bfloat16()"))
    assert trtparity.Report.from_json(report.to_json()).first_overflow == report.first_overflow


def test_build_warns_too():
    with pytest.warns(RuntimeWarning, match="overflows: it reaches 90,000"):
        assert trtparity.build(lambda x: x * x, (torch.tensor([1, 300.0]).half(),))


def test_what_is_infinite_by_right_is_no_overflow():
    def model(x):
        mask = torch.zeros_like(x).masked_fill(x < 0, torch.finfo(x.dtype).min)
        return 1 / x, x.abs().log(), x.masked_fill(x < 0, -math.inf) * 2, x + mask

    report = check(model, torch.tensor([0, -50.0, 3]).half())
    assert (report.ok, report.first_overflow, report.warnings) == (True, None, [])


def test_the_advice_under_autocast_leads_to_a_pass():
    model, x = overflowing(500)
    report = check(model, x, **AUTOCAST)
    assert (report.ok, report.failures, report.first_overflow.module) == (False, [], "2")
    advice = report.first_overflow.reason
    assert "autocast_calibration_dataloader" in advice
    assert "autocast_low_precision_type=torch.bfloat16" in advice
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=len(x))
    for followed in (
        {"autocast_calibration_dataloader": loader},
        {"autocast_low_precision_type": torch.bfloat16},
    ):
        report = check(model, x, **AUTOCAST | followed)
        assert (report.ok, report.first_overflow) == (True, None), str(report)


def test_an_underflow_under_autocast_passes_where_the_other_values_dwarf_it():
    def gated(a, b):
        return nn.functional.silu(a) * b

    a, b = torch.tensor([-20.0, 1.0]), torch.tensor([30.0, 1.0])
    report = check(gated, a, b, **AUTOCAST)
    assert report.ok, str(report)
    assert not check(gated, a - torch.tensor([0, 20.0]), b * 30, **AUTOCAST).ok


def test_an_underflow_under_autocast_that_shows_fails_with_advice_that_works():
    def normalized(x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-8).rsqrt()

    x = torch.randn(16, 32) * 1e-4
    (failure,) = check(normalized, x, **AUTOCAST).failures
    assert "autocast_low_precision_type=torch.bfloat16" in failure.message
    assert "autocast_excluded_nodes" in failure.message
    for followed in ({"autocast_low_precision_type": torch.bfloat16}, {"autocast_excluded_nodes": {".*"}}):
        report = check(normalized, x, **AUTOCAST | followed)
        assert report.ok, str(report)
