"""Judges the indices of `argmax`, `topk`, `sort` and their kin by the values that they select."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trtparity.checking.verdict.compare import locate, same, widened
from trtparity.graph.nodes import argument, packet
from trtparity.report import Difference

aten = torch.ops.aten

_GIVE_INDICES = (aten.argmax, aten.argmin)
_GIVE_BOTH = (aten.max.dim, aten.min.dim, aten.topk.default, aten.sort.default, aten.sort.stable)


class Selection(NamedTuple):
    node: Any
    """The op that selects."""
    is_indices: bool

    @staticmethod
    def of(result: Any) -> Selection | None:
        """The selection whose values or indices are `result`."""
        if packet(result) in _GIVE_INDICES:
            return Selection(result, is_indices=True)
        if result.target is operator.getitem and result.args[0].target in _GIVE_BOTH:
            return Selection(result.args[0], is_indices=result.args[1] == 1)
        return None

    @property
    def is_unordered(self) -> bool:
        return self.node.target is aten.topk.default and not argument(self.node, "sorted")

    @property
    def is_stable(self) -> bool:
        """The model asked for one order among equal values."""
        return self.node.target is aten.sort.stable and bool(argument(self.node, "stable"))

    def _along_axis(self, x: Tensor, result: Tensor) -> tuple[Tensor, Tensor, int]:
        axis = argument(self.node, "dim")
        x, axis = (x.flatten(), 0) if axis is None or not x.dim() else (x, axis % x.dim())
        shape = [*x.shape[:axis], -1, *x.shape[axis + 1 :]]
        return x, result.reshape(shape), axis

    def selected(self, x: Tensor, indices: Tensor) -> Tensor:
        """Indices that are out of range or repeated select NaN."""
        x, places, axis = self._along_axis(x, indices.long())
        ordered, order = places.sort(axis)
        repeats = ordered.diff(dim=axis, prepend=ordered.narrow(axis, 0, 1) - 1) == 0
        invalid = repeats.scatter(axis, order, repeats) | (places < 0) | (places >= x.shape[axis])
        values = x.gather(axis, places.where(~invalid, 0))
        if invalid.any():
            values = widened(values).double().masked_fill(invalid, torch.nan)
        return self.in_order(values.reshape(indices.shape))

    def in_order(self, values: Tensor) -> Tensor:
        return values.sort(argument(self.node, "dim")).values if self.is_unordered else values

    def compare(self, where: str, x: Tensor, got: Tensor, wanted: Tensor) -> Difference | None:
        """On equal inputs, only exact ties leave a choice."""
        if not self.is_indices:
            got, wanted = (widened(self.in_order(each)) for each in (got, wanted))
            return locate(where, "selected values must match exactly", got, wanted, ~same(got, wanted))
        wrong = ~same(*(widened(self.selected(x, each)) for each in (got, wanted)))
        return locate(where, "indices must select the same values", widened(got), wanted, wrong)
