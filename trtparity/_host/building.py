"""Runs the real builder, with or without a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from trtparity._host import kernel_plan
from trtparity._host.kernel_plan import KernelPlan
from trtparity._host.loading import TARGET_CAPABILITY, HostError, seam, tensorrt
from trtparity._host.patching import replaced

_ERRORS = ("critical", "error")


@contextmanager
def collected_errors() -> Iterator[list[str]]:
    """Gathers TensorRT's error messages, and keeps its log off the terminal."""
    errors: list[str] = []

    def collect(message: str, *_: Any) -> None:
        if "catchCudaError" not in message:  # the missing driver
            errors.append(message)

    # Not a logging filter, which would see nothing after `logging.disable`.
    logger = seam("logging:_LOGGER")
    with ExitStack() as stack:
        for level in ("critical", "error", "warning", "info", "debug"):
            stack.enter_context(replaced(logger, level, collect if level in _ERRORS else lambda *_: None))
        yield errors


def require_builder() -> None:
    if not torch.cuda.is_available() and not hasattr(tensorrt(), "ComputeCapability"):
        raise HostError(
            "Standard TensorRT builds engines only on a GPU, and none is visible. "
            "To check a model here, use an environment with `pip install torch-tensorrt-rtx`."
        )


class Built(NamedTuple):
    engine_bytes: int
    plan: KernelPlan | None


def build(builder: Any, network: Any, config: Any) -> Built | None:
    """Builds the engine, and keeps its size and its plan. None if the builder refuses the network."""
    trt, messages = tensorrt(), list[str]()
    if not torch.cuda.is_available():
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, "SM{}{}".format(*TARGET_CAPABILITY)), 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    kernel_plan.label_layers(network)

    def keep(message: str, *_: Any) -> None:
        if message.startswith(("Layers:", "Total Activation Memory")):
            messages.append(message)

    logger = seam("logging:_LOGGER")
    with replaced(logger, "debug", keep), replaced(logger, "info", keep):
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        return None
    plan = kernel_plan.from_log(messages)
    return Built(int(engine.nbytes), plan or (_inspected(engine) if torch.cuda.is_available() else None))


def _inspected(serialized: Any) -> KernelPlan | None:
    trt = tensorrt()
    runtime = trt.Runtime(seam("logging:TRT_LOGGER"))
    if (engine := runtime.deserialize_cuda_engine(serialized)) is None:  # built for another GPU
        return None
    information = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    return kernel_plan.from_inspector(information, engine.device_memory_size_v2)
