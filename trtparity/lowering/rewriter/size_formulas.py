"""Rewrites the formula of a dynamic size for an engine, which has no float64 to compute it in."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv

from trtparity.registry import Refusal

_DEPENDS_ON_ROUNDING = (
    "a dynamic size depends on how float64 rounds; compute it from integers, as in n * 7 // 10"
)


def in_integers(size: Any) -> Any:
    """The same formula, with integer floor divisions in place of rounded floats."""
    kind = type(size).__name__
    if kind in ("FloorToInt", "CeilToInt", "TruncToInt"):
        above, below = sympy.fraction(sympy.together(_as_a_fraction(size.args[0])))
        if kind == "TruncToInt" and not (above / below).is_nonnegative:
            raise Refusal(_DEPENDS_ON_ROUNDING)
        return FloorDiv(above + below - 1 if kind == "CeilToInt" else above, below)
    if kind == "FloorDiv" and size.args[1].is_positive and size.args[0].is_negative:
        above, below = map(in_integers, size.args)
        return -FloorDiv(below - 1 - above, below)
    if kind == "PowByNatural":
        return sympy.Pow(*map(in_integers, size.args))
    return size.func(*map(in_integers, size.args)) if size.args else size


def _as_a_fraction(number: Any) -> Any:
    kind = type(number).__name__
    if number.is_Float and (exact := Fraction(float(number))).denominator <= 2**16:  # so nothing is rounded
        return sympy.Rational(exact)
    if kind == "ToFloat":
        return in_integers(number.args[0])
    if kind in ("IntTrueDiv", "FloatTrueDiv") and (number.args[1].is_positive or number.args[1].is_Number):
        return _as_a_fraction(number.args[0]) / _as_a_fraction(number.args[1])
    if number.is_integer:
        return in_integers(number)
    if kind in ("Mul", "Add") and not any("TrueDiv" in str(each) for each in number.args):
        return number.func(*map(_as_a_fraction, number.args))
    raise Refusal(_DEPENDS_ON_ROUNDING)


def as_a_quotient(number: Any) -> Any:
    """A float's formula with whole coefficients, as `3 * n / 5` for `n * 0.6`. None if it has none."""
    kind = type(number).__name__
    if number.is_Float:
        short = Fraction(float(number)).limit_denominator(10**4)
        return sympy.Rational(short) if math.isclose(short, number, rel_tol=1e-14) else None
    if kind == "ToFloat" or number.is_integer:
        return number.args[0] if kind == "ToFloat" else number
    parts = list(map(as_a_quotient, number.args))
    if None in parts or kind not in ("Mul", "Add", "IntTrueDiv", "FloatTrueDiv"):
        return None
    return sympy.together(number.func(*parts) if kind in ("Mul", "Add") else parts[0] / parts[1])


def may_cancel(number: Any) -> bool:
    """Whether fp32 may get more than its last bits wrong."""
    kind = type(number).__name__
    if number.is_Number or number.is_integer or kind in ("ToFloat", "IntTrueDiv"):
        return False
    if kind == "Add" and not all(each.is_nonnegative for each in number.args):
        return True
    steps = ("Add", "Mul", "Min", "Max", "FloatTrueDiv", "FloatPow", "Pow", "OpaqueUnaryFn_sqrt")
    return kind not in steps or any(map(may_cancel, number.args))
