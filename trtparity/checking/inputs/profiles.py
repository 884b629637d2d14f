"""Reads the user's optimization profiles, which are shapes by input name, as values of the size symbols."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trtparity._host.engines.profiles import Profile
from trtparity._host.releases import is_before
from trtparity.checking.inputs.sizes import Point, Sizes
from trtparity.checking.inputs.subject import InputError

_FORM = '{"x": (smallest, usual, largest)}'


def read_profiles(given: Any, sizes: Sizes) -> list[Profile]:
    if given is None:
        return []
    if (
        not isinstance(given, list | tuple)
        or not given
        or not all(isinstance(each, Mapping) for each in given)
    ):
        raise InputError(f"profiles is {given!r:.60}; pass a list of dicts such as {_FORM}")
    if len(given) > 1 and is_before(2, 14):
        raise InputError(
            "an engine gets several profiles only from Torch-TensorRT 2.14 on; upgrade, or pass one profile"
        )
    return [_profile(each, sizes, f"profile {index}") for index, each in enumerate(given)]


def _profile(shapes: Mapping[str, Any], sizes: Sizes, where: str) -> Profile:
    points: list[Point] = [{}, {}, {}]
    for name, ends in shapes.items():
        if name not in sizes.declared:
            raise InputError(
                f"{where} names {name!r}, but the program's inputs are {', '.join(sizes.declared)}"
            )
        ends = _three_shapes(ends, len(sizes.declared[name]), f"{where} gives {name}")
        for point, shape in zip(points, ends, strict=True):
            if problem := sizes.assign(point, name, shape):
                raise InputError(f"{where} gives {name} the shape {shape}, but {problem}")
    return sizes.completed(points)


def _three_shapes(ends: Any, rank: int, where: str) -> list[tuple[int, ...]]:
    shapes = (
        [(each,) if isinstance(each, int) else each for each in ends] if isinstance(ends, Sequence) else []
    )
    is_shape = (
        isinstance(each, Sequence) and len(each) == rank and all(isinstance(x, int) for x in each)
        for each in shapes
    )
    if len(shapes) != 3 or not all(is_shape):
        raise InputError(
            f"{where} {ends!r:.60}; pass its smallest, usual and largest shape, of {rank} size(s) each"
        )
    if not all(low <= usual <= high for low, usual, high in zip(*shapes, strict=True)):
        raise InputError(
            f"{where} {ends!r:.60}; on each axis, the sizes must rise from the smallest to the largest"
        )
    return list(map(tuple, shapes))
