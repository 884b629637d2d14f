"""How a source library turns a float into a code."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch

from trtparity.quant.formats import Format

_CHOICES: dict[str, tuple[object, ...]] = {
    "compute": (torch.float16, torch.bfloat16, torch.float32, torch.float64),
    "scaling": ("divide", "reciprocal", "multiply"),
    "ties": ("even", "away"),
    "zero_point": ("after", "before", "fused"),
    "grid": ("format", "integer"),
}


@dataclass(frozen=True)
class Rounding:
    """The default is TensorRT's own rule. Graphs and saved programs hold `str(rule)`."""

    compute: torch.dtype = torch.float32
    scaling: Literal["divide", "reciprocal", "multiply"] = "divide"
    """`x / scale`, `x * (1 / scale)` or `x * scale`. A reciprocal is taken in the scale's dtype, or in
    float64 where that is the compute dtype."""
    ties: Literal["even", "away"] = "even"
    zero_point: Literal["after", "before", "fused"] = "after"
    """Whether the zero point is added after rounding, before it, or before it to an unrounded product."""
    grid: Literal["format", "integer"] = "format"
    """With "integer", a float format is rounded to a whole number first, as PT2E does for FP8."""

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            if getattr(self, field) not in choices:
                raise ValueError(f"Rounding.{field} is {getattr(self, field)!r}; use one of {choices}")

    def __str__(self) -> str:
        return ",".join(str(getattr(self, field)).removeprefix("torch.") for field in _CHOICES)

    @staticmethod
    @functools.cache
    def parse(text: str) -> Rounding:
        words: list[Any] = text.split(",")
        if len(words) != len(_CHOICES):
            raise ValueError(f"{text!r} is no rounding rule; pass str(Rounding(...)), as in '{Rounding()}'")
        return Rounding(getattr(torch, words[0], words[0]), *words[1:])

    def scaled(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """`x` in units of the scale, before any rounding."""
        x = x.to(self.compute)
        x = x.double() if self.zero_point == "fused" else x
        if self.scaling == "divide":
            return x / scale.to(self.compute)
        return x * self.multiplier(scale)

    def multiplier(self, scale: torch.Tensor) -> torch.Tensor:
        if self.scaling == "multiply":
            return scale.to(self.compute)
        return (1.0 / (scale.double() if self.compute == torch.float64 else scale)).to(self.compute)

    def codes(
        self, steps: torch.Tensor, zero_point: torch.Tensor | None, format: Format, qmin: float, qmax: float
    ) -> torch.Tensor:
        """The codes for the result of `scaled`, still in the compute dtype."""
        if zero_point is not None and self.zero_point != "after":
            steps = steps + zero_point.to(self.compute)
        steps = steps.to(self.compute)
        if format.is_integer or self.grid == "integer":
            steps = self._to_integer(steps)
        if zero_point is not None and self.zero_point == "after":
            steps = steps + zero_point.to(self.compute)
        steps = steps.clamp(qmin, qmax)
        return steps if format.is_integer else self._to_float_format(steps, format)

    def _to_integer(self, steps: torch.Tensor) -> torch.Tensor:
        if self.ties == "even":
            return steps.round()
        whole = steps.trunc()
        return torch.where((steps - whole).abs() == 0.5, whole + steps.sign(), steps.round())

    def _to_float_format(self, steps: torch.Tensor, format: Format) -> torch.Tensor:
        assert format.mantissa_bits is not None
        if self.ties == "even" and format.bits == 8:
            return steps.to(format.storage).to(self.compute)
        wide = steps.to(torch.promote_types(self.compute, torch.float32))
        exponent = torch.frexp(wide.abs().clamp(min=format.smallest_normal)).exponent
        spacing = torch.exp2((exponent - 1 - format.mantissa_bits).to(wide.dtype))
        return (self._to_integer(wide / spacing) * spacing).to(self.compute)
