"""Which Torch-TensorRT this is, for the faults that only some releases have."""

from __future__ import annotations

from trtparity._host.loading import host, tensorrt


def is_before(major: int, minor: int) -> bool:
    return tuple(map(int, host().__version__.split(".")[:2])) < (major, minor)


def is_rtx() -> bool:
    return getattr(tensorrt(), "_package_name", "") == "tensorrt_rtx"
