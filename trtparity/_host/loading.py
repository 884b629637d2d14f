"""Imports Torch-TensorRT on first use, also on a machine without a GPU."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trtparity._host.patching import replaced

Release = tuple[int, int]
OLDEST, NEWEST = (2, 8), (2, 15)
KNOWN = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)

DEFAULT_CAPABILITY = (12, 0)
"""The GPU that engines are built for when there is none, and none is named."""

_INSTALL = (
    "Install it with `pip install torch-tensorrt tensorrt`, or with `pip install torch-tensorrt-rtx` "
    "for TensorRT-RTX, which also builds engines without a GPU."
)


class HostError(ImportError):
    """Torch-TensorRT is missing, or is a version that trtparity cannot attach to."""


@contextmanager
def answering_cuda_queries() -> Iterator[None]:
    """Torch-TensorRT asks about the GPU even where it does not need one."""
    answers = {
        "get_device_capability": DEFAULT_CAPABILITY,
        "current_device": 0,
        "mem_get_info": (2**40, 2**40),
    }
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            for name, answer in answers.items():
                stack.enter_context(replaced(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        yield


@functools.cache
def host() -> Any:
    """The `torch_tensorrt` package."""
    if "torch_tensorrt" not in sys.modules and importlib.util.find_spec("torch_tensorrt") is None:
        raise HostError(f"trtparity needs Torch-TensorRT, which is not installed. {_INSTALL}")
    # PyTorch's compiler must see the machine as it is, so it loads before any query is answered.
    importlib.import_module("torch._dynamo")
    try:
        with answering_cuda_queries():
            import torch_tensorrt
    except Exception as error:
        raise HostError(f"Torch-TensorRT does not import ({error}). {_INSTALL}") from error
    return torch_tensorrt


def release() -> Release:
    major, minor = map(int, host().__version__.split(".")[:2])
    return major, minor


def upstream(path: str, *, since: Release = OLDEST) -> Any:
    """Torch-TensorRT's object at "module:attribute", with the module relative to `torch_tensorrt`.

    None on the releases before `since`. On all others, a missing name is an error.
    """
    if max(release(), OLDEST) < since:
        return None
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(f"torch_tensorrt.{module}")
        return functools.reduce(getattr, filter(None, attributes.split(".")), found)
    except (ImportError, AttributeError) as error:
        raise unsupported_host(path) from error


def attribute_of(
    owner: Any, name: str, *, since: Release = OLDEST, before: Release | None = None, otherwise: Any = None
) -> Any:
    """An attribute that only the given releases have. On those, its absence is an error."""
    if max(release(), OLDEST) < since or (before is not None and release() >= before):
        return otherwise
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise unsupported_host(f"{type(owner).__name__}.{name}") from error


def unsupported_host(missing: str) -> HostError:
    return HostError(
        f"Torch-TensorRT {host().__version__} has no {missing}, which trtparity needs. "
        f"Install a release from {KNOWN}."
    )


def tensorrt() -> Any:
    """The TensorRT bindings that Torch-TensorRT uses: standard or RTX."""
    host()
    return sys.modules["tensorrt"]
