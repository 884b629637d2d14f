"""The reruns that measure eager's spread. If they moved values further than they say, faults would pass."""

import pytest
import torch

import trtparity
from trtparity.checking.verdict.rounding import moved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_move_evenly_up_to_their_share(dtype):
    generator = torch.Generator().manual_seed(0)
    values = (torch.rand(300, 333, generator=generator, dtype=dtype) + 1).t()
    before = values.clone()
    shares = (moved(values, 0.25, generator) / values - 1) / 0.25
    assert torch.equal(values, before)
    assert (float(shares.min()), float(shares.max())) == pytest.approx((-1, 1), abs=1e-5)
    assert shares.mean(0).abs().max() < 0.15
    assert shares.mean().abs() < 0.01
    assert shares.std() == pytest.approx(3**-0.5, rel=0.02)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (7,), (8,), (9, 1)])
def test_moved_values_keep_their_form_and_stay_finite(shape):
    values = torch.full(shape, torch.finfo(torch.float16).max, dtype=torch.float16)
    result = moved(values, 0.5, torch.Generator().manual_seed(0))
    assert (result.shape, result.dtype) == (values.shape, values.dtype)
    assert result.isfinite().all()


def test_inputs_that_require_gradients_get_eagers_spread_too():
    layers = torch.nn.Sequential(
        torch.nn.LayerNorm(384), torch.nn.Linear(384, 384), torch.nn.Linear(384, 384)
    )
    model, x = lambda x, past: torch.cat([past, layers(x)]), torch.randn(64, 384)
    reports = [
        trtparity.check(model, (each, each + 1), min_block_size=1) for each in (x, x.clone().requires_grad_())
    ]
    assert [each.ok for each in reports] == [True, True]
    assert reports[0].runs == reports[1].runs
    assert reports[0].runs[0].spread
