"""Which elements share a scale. A scale has the data's rank, so the two shapes give the block size."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch


def _is_one(size: int) -> bool:
    return isinstance(size, int) and size == 1  # a dynamic size is never taken for 1


def varying_axes(scale_shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(scale_shape) if not _is_one(size)]


def blocked_axes(data_shape: Sequence[int], scale_shape: Sequence[int]) -> list[int]:
    """The axes with several scales, each for several elements."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return [
        a for a in varying_axes(scale_shape) if not statically_known_true(scale_shape[a] == data_shape[a])
    ]


def check_blocks(data_shape: Sequence[int], scale_shape: Sequence[int], what: str) -> None:
    if len(scale_shape) != len(data_shape):
        raise ValueError(
            f"the {what} has shape {tuple(scale_shape)} but the data has {tuple(data_shape)}; "
            "give it the data's rank, with size 1 on each axis along which it does not vary"
        )
    for axis in varying_axes(scale_shape):
        size, count = data_shape[axis], scale_shape[axis]
        if isinstance(size, int) and isinstance(count, int) and size != count and (not count or size % count):
            raise ValueError(
                f"the {what} has {count} entries on axis {axis}, which do not divide its {size} elements; "
                "pad the data to whole blocks"
            )


def spread(scale: torch.Tensor, data_shape: Sequence[int]) -> torch.Tensor:
    """`scale`, repeated within its blocks so that it broadcasts against the data."""
    for axis in blocked_axes(data_shape, scale.shape):
        scale = scale.repeat_interleave(data_shape[axis] // scale.shape[axis], dim=axis)
    return scale


def split(x: torch.Tensor, counts: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
    """`x` with each blocked axis in two, and the axes that then run within a block."""
    blocked, varying = blocked_axes(x.shape, counts), varying_axes(counts)
    shape: list[int] = []
    within = []
    for axis, (size, count) in enumerate(zip(x.shape, counts, strict=True)):
        shape += [count, size // count] if axis in blocked else [size]
        if axis in blocked or axis not in varying:
            within.append(len(shape) - 1)
    return x.reshape(shape) if blocked else x, within


def in_blocks(
    operation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], x: torch.Tensor, parameter: torch.Tensor
) -> torch.Tensor:
    """`operation(x, spread(parameter))`, without a parameter as large as the data."""
    blocks, within = split(x, parameter.shape)
    if blocks is x:
        return operation(x, parameter)
    shape = [1 if axis in within else size for axis, size in enumerate(blocks.shape)]
    return operation(blocks, parameter.reshape(shape)).reshape(x.shape)
