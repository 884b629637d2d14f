"""Which Torch-TensorRT this is, for the faults that only some releases have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec

from trtparity._host.loading import OLDEST, Release, release, tensorrt

Arguments = ParamSpec("Arguments")
Patch = Callable[Arguments, AbstractContextManager[None]]


def is_before(major: int, minor: int) -> bool:
    return release() < (major, minor)


def is_rtx() -> bool:
    return getattr(tensorrt(), "_package_name", "") == "tensorrt_rtx"


def only_on(
    *, since: Release = OLDEST, before: Release | None = None
) -> Callable[[Patch[Arguments]], Patch[Arguments]]:
    """Names the releases that need a patch. On the others, it does nothing."""

    def limit(patch: Patch[Arguments]) -> Patch[Arguments]:
        @functools.wraps(patch)
        def limited(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AbstractContextManager[None]:
            is_needed = since <= release() and (before is None or release() < before)
            return patch(*args, **kwargs) if is_needed else nullcontext()

        return limited

    return limit
