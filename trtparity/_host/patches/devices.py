"""What stands in for a GPU under `check`, `save` and `without_gpu`. `enable` applies none of these."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from trtparity._host.builder import targets
from trtparity._host.loading import answering_cuda_queries, upstream
from trtparity._host.patching import replaced, replaced_throughout


def keeping_tensors_on_the_cpu() -> AbstractContextManager[None]:
    return replaced_throughout("torch_tensorrt", upstream("dynamo.utils:to_torch_device"), _cpu)


def _cpu(device: Any) -> torch.device:
    return torch.device("cpu")


def showing_the_target() -> AbstractContextManager[None]:
    """From 2.15 on, Torch-TensorRT's validators ask CUDA which GPU they build for."""
    return replaced(torch.cuda, "get_device_capability", lambda *_, **__: min(targets.current().capabilities))


@contextmanager
def showing_a_gpu(capability: targets.Capability) -> Iterator[None]:
    """Torch-TensorRT writes the present GPU's properties into each engine that it saves."""
    gpu = SimpleNamespace(major=capability[0], minor=capability[1], name="GPU")
    with answering_cuda_queries(), replaced(torch.cuda, "get_device_properties", lambda *_: gpu):
        yield


@contextmanager
def loading_onto_the_devices_present() -> Iterator[None]:
    """`torch.export.load` has no `map_location`, and fails on a program from CUDA where there is none."""
    from torch._export.serde import serialize

    def deserialize_device(stored: Any) -> torch.device:
        return torch.device("cpu" if stored.type == "cuda" else stored.type)

    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(
                replaced_throughout("torch", serialize.deserialize_device, deserialize_device)
            )
            stack.enter_context(replaced(torch.serialization, "default_restore_location", lambda cpu, _: cpu))
        yield
