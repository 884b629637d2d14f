"""Compares a compiled module with eager in plain steps, so that a fault that `check` forgives still shows."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from trtparity.checking.running.compiled import Compiled
from trtparity.testing import assert_parity

TOLERANCES = {torch.float64: 2e-5, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3.2e-2}


def assert_close(got, wanted, tolerance=None, step=0):
    """Shape and dtype must match, and integers exactly.

    A float may be off by `tolerance` times its own magnitude, plus as much of the tensor's median magnitude,
    since sums cancel. For inputs on rounding ties, `step` allows one quantization step of that size.
    """
    if wanted.dtype.to_real() in TOLERANCES:
        rtol = TOLERANCES[wanted.dtype.to_real()] if tolerance is None else tolerance
        magnitudes = wanted[wanted.isfinite() & (wanted != 0)].abs()
        atol = step + (rtol * magnitudes.median().item() if magnitudes.numel() else 0)
    else:
        rtol, atol = 0, 1 if step else 0
    torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)


def checked_module(model, args, **options):
    """The report of `assert_parity`, and the very module that it compiled, which runs the CPU evaluator."""
    compiled = Compiled()
    return assert_parity(model, args, _compiled=compiled, **options), compiled.module


@torch.no_grad()
def assert_calls_match(module, model, args, tolerance=None, step=0):
    """The outputs are close, and so are the arguments after the call."""
    eager = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    our_args, eager_args = copy.deepcopy(args), copy.deepcopy(args)
    got, wanted = tree_leaves((module(*our_args), our_args)), tree_leaves((eager(*eager_args), eager_args))
    for ours, eagers in zip(got, wanted, strict=True):
        assert_close(ours, eagers, tolerance, step)


def assert_matches_eager(model, args, *, tolerance=None, step=0, **options):
    """By `check` and by `assert_close`, from one compile. Returns the report."""
    report, module = checked_module(model, args, **options)
    for inputs in (args, *options.get("more_inputs", ())):
        assert_calls_match(module, model, inputs, tolerance, step)
    return report
