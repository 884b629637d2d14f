"""Runs the real builder, with or without a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from trtparity._host.builder import kernel_plan, targets
from trtparity._host.builder.kernel_plan import KernelPlan
from trtparity._host.loading import HostError, tensorrt, upstream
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
    logger = upstream("logging:_LOGGER")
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
    engine: Any
    """Serialized, in TensorRT's own memory."""
    plan: KernelPlan | None

    @property
    def engine_bytes(self) -> int:
        return int(self.engine.nbytes)


def build(builder: Any, network: Any, config: Any) -> Built | None:
    """Builds the engine for the current target. None if the builder refuses the network."""
    trt, messages = tensorrt(), list[str]()
    targets.configure(config)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    kernel_plan.label_layers(network)

    def keep(message: str, *_: Any) -> None:
        if message.startswith(("Layers:", "Total Activation Memory")):
            messages.append(message)

    logger = upstream("logging:_LOGGER")
    with replaced(logger, "debug", keep), replaced(logger, "info", keep):
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        return None
    plan = kernel_plan.from_log(messages)
    return Built(engine, plan or (_inspected(engine) if torch.cuda.is_available() else None))


def deserialized(serialized: Any) -> Any:
    """None if the engine was built for another GPU, or there is none."""
    try:
        return tensorrt().Runtime(upstream("logging:TRT_LOGGER")).deserialize_cuda_engine(serialized)
    except TypeError:  # the bindings' way to say that there is no runtime
        return None


def _inspected(serialized: Any) -> KernelPlan | None:
    trt = tensorrt()
    if (engine := deserialized(serialized)) is None:
        return None
    information = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    return kernel_plan.from_inspector(information, engine.device_memory_size_v2)
