"""Which Torch-TensorRT this is, for the faults that only some releases have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec

import torch

from trtparity._host.loading import OLDEST, Release, attribute_of, host, release, tensorrt

Arguments = ParamSpec("Arguments")
Patch = Callable[Arguments, AbstractContextManager[None]]


def is_before(major: int, minor: int) -> bool:
    return release() < (major, minor)


def is_rtx() -> bool:
    return bool(attribute_of(host().ENABLED_FEATURES, "tensorrt_rtx", since=(2, 9)))


def has_tensorrt(*, standard: Release, rtx: Release | None = None) -> bool:
    """That version or a later one. Only for faults that no probe can find: wrong values, or a crash."""
    least = rtx if is_rtx() else standard
    return least is not None and tuple(map(int, tensorrt().__version__.split(".")[:2])) >= least


def versions() -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "torch_tensorrt": host().__version__,
        "tensorrt_rtx" if is_rtx() else "tensorrt": tensorrt().__version__,
    }


def only_on(
    *, since: Release = OLDEST, before: Release | None = None
) -> Callable[[Patch[Arguments]], Patch[Arguments]]:
    """Names the releases that need a patch. On the others, the patch does nothing."""

    def limit(patch: Patch[Arguments]) -> Patch[Arguments]:
        @functools.wraps(patch)
        def limited(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AbstractContextManager[None]:
            is_needed = since <= release() and (before is None or release() < before)
            return patch(*args, **kwargs) if is_needed else nullcontext()

        return limited

    return limit
