"""Turns what a data loader yields into the arguments of a call."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        ordered = self.args, [self.kwargs[key] for key in sorted(self.kwargs)]
        return [leaf for leaf in tree_leaves(ordered) if isinstance(leaf, torch.Tensor)]

    def map(self, function: Any) -> Call:
        return Call(*tree_map_only(torch.Tensor, function, (self.args, self.kwargs)))

    def copy(self) -> Call:
        return self.map(lambda tensor: tensor.detach().clone())


def calls(batches: Iterable[Any], *, progress: bool = True) -> Iterator[Call]:
    """Copies each batch: a model may write to its input, and a slice would keep a whole data set alive."""
    if isinstance(batches, torch.Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(
            f"batches is a {type(batches).__name__}, not an iterable of batches; pass [batch] for a single "
            "batch, tensor.split(size) for many, or Histograms.load(path) for saved histograms"
        )
    for index, batch in enumerate(with_progress(batches) if progress else batches):
        if isinstance(batch, torch.Tensor):
            yield Call((batch,), {}).copy()
        elif isinstance(batch, tuple | list):
            yield Call(tuple(batch), {}).copy()
        elif isinstance(batch, Mapping):
            yield Call((), dict(batch)).copy()
        else:
            raise TypeError(
                f"batch {index} is a {type(batch).__name__}; "
                "yield a tensor, a tuple of arguments or a dict of keyword arguments"
            )


def resized(call: Call, size: int) -> Iterator[Call]:
    """`call` as batches of exactly `size` rows. A short one is filled up by repeating rows."""
    rows = len(next(tensor for tensor in call.tensors() if tensor.dim()))
    for start in range(0, rows, size):
        chosen = torch.arange(start, start + size) % rows
        yield call.map(lambda t, chosen=chosen: t[chosen] if t.dim() and len(t) == rows else t)


def with_progress(batches: Iterable[Any], label: str = "Calibrating", unit: str = "batch") -> Iterable[Any]:
    if sys.stderr is None or not sys.stderr.isatty():
        return batches
    from tqdm import tqdm

    bar: Iterable[Any] = tqdm(batches, desc=label, unit=unit)
    return bar
