"""Gives each engine the user's optimization profiles, by the symbols of its own inputs' sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from trtparity._host.assumptions.model import model_of
from trtparity._host.loading import host
from trtparity.graph.sizes import formula, is_dynamic, number_at

Profile = Sequence[Mapping[Any, int]]
"""Each size symbol's value at the smallest, the usual and the largest shapes."""

CURRENT: ContextVar[Sequence[Profile]] = ContextVar("profiles", default=())
ENDS = ("min_shape", "opt_shape", "max_shape")


@contextmanager
def using(profiles: Sequence[Profile]) -> Iterator[None]:
    token = CURRENT.set(profiles)
    try:
        yield
    finally:
        CURRENT.reset(token)


def with_profiles(source: GraphModule, specs: Sequence[Any]) -> Sequence[Any]:
    values = [node.meta.get("val") for node in source.graph.find_nodes(op="placeholder")]
    sizes = (size for each in values for size in getattr(each, "shape", ()) if is_dynamic(size))
    in_shapes = {symbol for size in sizes for symbol in formula(size).free_symbols}
    profiles = [_widened(each, in_shapes) for each in CURRENT.get()]
    return [
        _profiled(spec, getattr(value, "shape", [value]), profiles)
        if profiles and isinstance(spec.shape, dict)
        else spec
        for spec, value in zip(specs, values, strict=True)
    ]


def _widened(profile: Profile, in_shapes: set[Any]) -> Profile:
    """The runtime chooses a profile by the inputs' shapes, so each must take every value of other sizes."""
    smallest, usual, largest = map(dict, profile)
    for symbol in usual.keys() - in_shapes:
        smallest[symbol] = min(each[0][symbol] for each in CURRENT.get())
        largest[symbol] = max(each[2][symbol] for each in CURRENT.get())
    return smallest, usual, largest


def _profiled(spec: Any, shape: Sequence[Any], profiles: Sequence[Profile]) -> Any:
    def ranges(profile: Profile) -> dict[str, tuple[int, ...]]:
        axes = []
        for axis, size in enumerate(shape):
            expression = formula(size)
            if not is_dynamic(size) or not expression.free_symbols <= profile[0].keys():
                axes.append([spec.shape[end][axis] for end in ENDS])
            else:  # a size such as `100 - n` shrinks as its symbol grows
                refused = model_of(size.node.shape_env).at_least_two & expression.free_symbols
                points = ({**point, **{each: max(point[each], 2) for each in refused}} for point in profile)
                sizes = [number_at(size, point) for point in points]
                axes.append([min(sizes), sizes[1], max(sizes)])
        return dict(zip(ENDS, zip(*axes, strict=True), strict=True))

    shapes = {"profiles": list(map(ranges, profiles))} if len(profiles) > 1 else ranges(profiles[0])
    return host().Input(
        **shapes, dtype=spec.dtype.to(torch.dtype), name=spec.name, is_shape_tensor=spec.is_shape_tensor
    )
