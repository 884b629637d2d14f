"""The reruns that measure eager's spread. If they moved values further than they say, faults would pass."""

import pytest
import torch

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


def test_an_input_that_requires_a_gradient_moves_too():
    x = torch.randn(64, requires_grad=True)
    assert 0 < (moved(x, 1e-3, torch.Generator()) - x).abs().max() <= 1e-3 * x.abs().max()
