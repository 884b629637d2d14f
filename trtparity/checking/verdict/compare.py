"""What all comparisons share: the tolerances, where two tensors differ, and by how much."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from trtparity.checking.running.calls import Call
from trtparity.graph.bits import LARGE, have_same_bits
from trtparity.quant.slices import MOST_ELEMENTS, row_slices
from trtparity.report import Difference

TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3.2e-2}
"""The share of its own magnitude by which a float may differ. Other types must match exactly."""

_MASK = -1e4
"""Attention masks hold such values, which would swamp the error figure."""


def precision_of(value: Any) -> torch.dtype | None:
    """The type in `TOLERANCES` that a tensor is rounded to, if there is one."""
    dtype = value.dtype.to_real() if isinstance(value, Tensor) else None
    return dtype if dtype in TOLERANCES else None


def tolerated(wanted: Tensor, precision: torch.dtype) -> Tensor:
    """For each of the widened values: the tolerance, plus the spacing of the type's subnormal numbers."""
    limits = torch.finfo(torch.float32 if precision == torch.float64 else precision)
    size = wanted.abs().nan_to_num_(0, 0, 0)
    return size.mul_(TOLERANCES[precision]).add_(2 * limits.tiny * limits.eps)


def typical(wanted: Tensor) -> Tensor:
    """In a matmul, a value's terms are about as large as the smaller of its row and its column."""
    sizes = torch.atleast_2d(wanted.abs().nan_to_num_(0, 0, 0)).flatten(0, -2)
    return torch.minimum(sizes.mean(0, keepdim=True), sizes.mean(1, keepdim=True)).reshape(wanted.shape)


def tolerance_rule(precision: torch.dtype) -> str:
    return f"tolerance {TOLERANCES[precision]:g} for {str(precision).removeprefix('torch.')}"


def widened(values: Tensor) -> Tensor:
    """The same numbers in a type that has arithmetic."""
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.is_floating_point():
        return values if values.dtype == torch.float64 else values.float()
    return values.long()


def same(got: Tensor, wanted: Tensor) -> Tensor:
    if got.is_floating_point() != wanted.is_floating_point():  # a float must not round the integer
        return (got.double() == wanted.double()) & (got.long() == wanted.long())
    return (got == wanted) | (got.isnan() & wanted.isnan())


def identical(got: Tensor, wanted: Tensor) -> bool:
    """A quick test that most values pass. A NaN may fail it."""
    if got.dtype != wanted.dtype:
        return False
    if got.numel() >= LARGE and have_same_bits(got, wanted):
        return True
    if got.itemsize == 1 and got.is_floating_point():  # `torch.equal` takes no 8-bit floats
        got, wanted = widened(got), widened(wanted)
    return torch.equal(got, wanted)


def is_finite(values: Tensor) -> bool:
    """A quick test of all the floats. A sum would overflow in fp16."""
    if values.dtype == torch.float16 and values.numel():
        return all(map(math.isfinite, values.aminmax()))
    return bool(values.sum().isfinite())


def gap(got: Tensor, wanted: Tensor) -> Tensor:
    """How far apart widened values are: 0 for equal NaNs and infinities, and infinite for unequal ones."""
    apart = (got - wanted).abs_()
    return (
        apart if apart.sum().isfinite() else apart.nan_to_num(math.inf, math.inf).where(~same(got, wanted), 0)
    )


def locate(
    where: str, rule: str, got: Tensor, wanted: Tensor, wrong: Tensor, steps: Tensor | None = None
) -> Difference | None:
    """The `Difference` for the elements marked `wrong`, if there are any."""
    if not wrong.any():
        return None
    error = (got.double() - wanted.double()).abs() if steps is None else steps.double()
    worst = int(error.nan_to_num(math.inf).masked_fill(~wrong, -1).argmax())
    index = (
        [int(each) for each in torch.unravel_index(torch.tensor(worst), wrong.shape)] if wrong.dim() else []
    )
    got_there, wanted_there = (each.flatten()[worst].item() for each in (got, wanted))
    apart = None if steps is None else round(float(steps.flatten()[worst]), 2)
    return Difference(where, rule, int(wrong.sum()), wrong.numel(), index, got_there, wanted_there, apart)


def compare_shapes(where: str, got: Tensor, wanted: Tensor) -> Difference | None:
    if got.shape == wanted.shape:
        return None
    return Difference(where, "shapes must match", got=str(tuple(got.shape)), wanted=str(tuple(wanted.shape)))


def compare_form(where: str, got: Any, wanted: Any, truncated: bool) -> Difference | None:
    """Compares type, dtype and shape. With `truncated`, the user asked for float32 in place of float64."""
    kinds = ["Tensor" if isinstance(each, Tensor) else type(each).__name__ for each in (got, wanted)]
    if kinds[0] != kinds[1]:
        return Difference(where, "types must match", got=kinds[0], wanted=kinds[1])
    if not isinstance(wanted, Tensor):
        is_right = isinstance(wanted, float) or got == wanted  # a float is compared as a tensor
        return (
            None if is_right else Difference(where, "values must match", got=repr(got), wanted=repr(wanted))
        )
    is_truncated = truncated and (got.dtype, wanted.dtype) == (torch.float32, torch.float64)
    if got.dtype != wanted.dtype and not is_truncated:
        return Difference(where, "dtypes must match", got=str(got.dtype), wanted=str(wanted.dtype))
    return compare_shapes(where, got, wanted)


def beyond_tolerance(got: Tensor, wanted: Tensor) -> Tensor:
    """Marks the widened elements that differ by more than the tolerance of their own magnitude."""
    precision, got, wanted = precision_of(wanted), widened(got), widened(wanted)
    return gap(got, wanted) > tolerated(wanted, precision) if precision else ~same(got, wanted)


def repeats(call: Call, other: Call) -> bool:
    """Whether two calls have the same results, within the tolerance."""
    mine, others = call.results(), other.results()
    numbers = [[each for each in one.outputs if isinstance(each, int)] for one in (call, other)]
    if mine.keys() != others.keys() or numbers[0] != numbers[1]:
        return False
    pairs = ((mine[name], others[name]) for name in mine)
    return all(a.shape == b.shape and (identical(a, b) or not beyond_tolerance(a, b).any()) for a, b in pairs)


def compare_values(where: str, got: Tensor, wanted: Tensor, wrong: Tensor | None = None) -> Difference | None:
    """Judges by the tolerance alone, unless the caller knows which elements are `wrong`."""
    precision = precision_of(wanted)
    exact = f"{'values' if wanted.is_floating_point() else 'integers'} must match exactly"
    wrong = beyond_tolerance(got, wanted) if wrong is None else wrong
    return locate(
        where, tolerance_rule(precision) if precision else exact, widened(got), widened(wanted), wrong
    )


def distance(got: Any, wanted: Any) -> float:
    """The RMS error over the RMS value. NaN or infinite where one side alone holds such a value."""
    if not isinstance(got, Tensor) or not isinstance(wanted, Tensor) or got.shape != wanted.shape:
        return 0.0
    errors, sizes = zip(*(_norms(*each) for each in slices_of(got, wanted)), strict=True)
    count = wanted.numel() * (2 if wanted.is_complex() else 1)
    error = math.nan if any(map(math.isnan, errors)) else math.hypot(*errors)
    return error / (math.hypot(*sizes) or math.sqrt(max(count, 1)))


def slices_of(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Tensors of one shape, cut alike, so that a weight is not widened whole."""
    if tensors[0].numel() <= MOST_ELEMENTS:
        return iter([tensors])
    tensors = tuple(each.squeeze() for each in tensors)
    rows = row_slices(len(tensors[0]), tensors[0].numel(), fewest=1)
    return (tuple(x[each] for x in tensors) for each in rows)


def _norms(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """Of the error, and of the values."""
    got, wanted = widened(got), widened(wanted)
    if got.dtype == wanted.dtype == torch.float32 and wanted.numel() and wanted.min() > _MASK:
        error, size = float(torch.dist(got, wanted)), float(wanted.norm())
        if 0 < error < math.inf and 0 < size < math.inf:
            return error, size
    got, wanted = got.double(), wanted.double()
    counted = ~same(got, wanted) | (wanted.isfinite() & (wanted > _MASK))
    error, size = (
        float(each.where(counted, 0).norm()) for each in (got - wanted, wanted.nan_to_num(0, 0, 0))
    )
    return error, size


def worst(errors: Iterable[float]) -> float:
    """The largest, with NaN above all."""
    return max(errors, key=lambda error: (math.isnan(error), error), default=0.0)
