"""Gives each engine the user's optimization profiles, by the symbols of its own inputs' sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from trtparity._host.assumptions.model import model_of
from trtparity._host.loading import attribute_of, host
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
    profiles = CURRENT.get()
    values = (node.meta.get("val") for node in source.graph.find_nodes(op="placeholder"))
    return [
        _profiled(spec, getattr(value, "shape", [value]), profiles)
        if profiles and isinstance(spec.shape, dict)
        else spec
        for spec, value in zip(specs, values, strict=True)
    ]


def require_a_profile(specs: Sequence[Any], inputs: Mapping[str, torch.Tensor]) -> None:
    """Raises outside every optimization profile, as an engine does. `check` judges an empty input itself."""
    if not all(x.numel() for x in inputs.values()):
        return
    refusals: dict[int, str] = {}
    count = max((len(_profiles_of(spec) or ()) for spec in specs), default=0)
    for spec, (name, x) in zip(specs, inputs.items(), strict=True):
        verb, sizes = ("is", x.flatten().tolist()) if spec.is_shape_tensor else ("has the shape", [*x.shape])
        for at, ends in enumerate(_profiles_of(spec) or [spec.shape] * max(count, 1)):
            if isinstance(ends, dict):
                low, high = list(ends["min_shape"]), list(ends["max_shape"])
                if not all(a <= size <= b for a, size, b in zip(low, sizes, high, strict=False)):
                    refusals[at] = f"{name} {verb} {sizes}, but its engine takes {low} to {high}"
    if len(refusals) == max(count, 1):
        raise RuntimeError(
            f"{'; '.join(refusals.values())}; export the model with a Dim whose range includes these sizes"
        )


def _profiles_of(spec: Any) -> Any:
    return attribute_of(spec, "profiles", since=(2, 14))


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
