"""Runs the real builder, with or without a GPU."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from trtparity import progress
from trtparity._host.builder import binding_table, host_memory, kernel_plan, targets
from trtparity._host.builder.kernel_plan import KernelPlan
from trtparity._host.loading import HostError, tensorrt, upstream
from trtparity._host.patching import replaced

_ERRORS = ("critical", "error")
_streams = ContextVar("streams", default=False)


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
    """Serialized: a buffer in TensorRT's own memory, or over a temporary file."""
    plan: KernelPlan | None
    bindings: dict[str, binding_table.Binding]

    @property
    def engine_bytes(self) -> int:
        return int(self.engine.nbytes)


@contextmanager
def streaming_large_engines() -> Iterator[None]:
    """The builder writes them to a temporary file. In memory they would lie beside its own copy."""
    token = _streams.set(True)
    try:
        yield
    finally:
        _streams.reset(token)


def _serialized(builder: Any, network: Any, config: Any, weight_bytes: int) -> Any:
    can_stream = hasattr(builder, "build_serialized_network_to_stream")
    if _streams.get() and can_stream and weight_bytes >= host_memory.LARGE:
        with suppress(OSError):  # such as a full disk
            return _through_a_file(builder, network, config)
    return builder.build_serialized_network(network, config)


def _through_a_file(builder: Any, network: Any, config: Any) -> memoryview | None:
    errors: list[BaseException] = []

    def write(_: Any, data: bytes) -> int:
        try:
            return file.write(data)
        except BaseException as error:  # the bindings would swallow it
            errors.append(error)
            return -1

    writer = type("Writer", (tensorrt().IStreamWriter,), {"write": write})()
    with tempfile.TemporaryFile() as file:
        is_built = builder.build_serialized_network_to_stream(network, config, writer)
        if errors:
            raise errors[0]
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if is_built else None


def build(builder: Any, network: Any, config: Any, weight_bytes: int = 0) -> Built | None:
    """Builds the engine for the current target. None if the builder refuses the network."""
    host_memory.require_room(weight_bytes)
    trt, messages = tensorrt(), list[str]()
    targets.configure(config)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    kernel_plan.label_layers(network)

    def keep(message: str, *_: Any) -> None:
        if message.startswith(("Layers:", "Total Activation Memory")) or binding_table.HEADING in message:
            messages.append(message)

    logger = upstream("logging:_LOGGER")
    with replaced(logger, "debug", keep), replaced(logger, "info", keep), progress.part("TensorRT's builder"):
        engine = _serialized(builder, network, config, weight_bytes)
    if engine is None:
        return None
    plan = kernel_plan.from_log(messages) or (_inspected(engine) if torch.cuda.is_available() else None)
    return Built(engine, plan, binding_table.read(messages, network))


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
