"""The GPU that engines are built for."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import metadata
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from trtparity._host.loading import DEFAULT_CAPABILITY, attribute_of, tensorrt, upstream
from trtparity._host.patching import replaced

Capability = tuple[int, int]
Gpu = str | Sequence[str] | None
"""One compute capability, such as "8.6", or several for one engine."""

_HOSTS = ("torch-tensorrt", "torch-tensorrt-rtx")


class Target(NamedTuple):
    capabilities: tuple[Capability, ...]
    """One engine may serve several."""
    device: int | None
    """The index of the GPU that the compile is on, if there is one. It need not be among the targets."""

    def __str__(self) -> str:
        return _names(self.capabilities)

    def on_its_device(self) -> AbstractContextManager[Any]:
        """TensorRT builds and runs on CUDA's current device."""
        return torch.cuda.device(self.device) if torch.cuda.is_available() else nullcontext()


_state = SimpleNamespace(gpu=None, of_compile=None)


def _names(capabilities: Sequence[Capability]) -> str:
    return ", ".join(f"{major}.{minor}" for major, minor in capabilities)


def device_capability(index: int) -> Capability | None:
    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties(index)
    return properties.major, properties.minor


def _named(bindings: Any = None) -> dict[Capability, Any]:
    """The targets that TensorRT-RTX has a name for. Standard TensorRT has none."""
    members = getattr(getattr(bindings or tensorrt(), "ComputeCapability", None), "__members__", {})
    matches = ((re.fullmatch(r"SM(\d+)(\d)", name), value) for name, value in members.items())
    return {(int(match[1]), int(match[2])): value for match, value in matches if match}


def _checked(name: str, present: Capability | None, bindings: Any = None) -> Capability:
    known = sorted({*_named(bindings), *filter(None, [present])})
    if found := next((each for each in known if _names([each]) == name), None):
        return found
    if _named(bindings):
        raise ValueError(
            f"TensorRT-RTX has no target {name!r}; use one of the compute capabilities {_names(known)}. "
            "For any other GPU, such as a Jetson, build on that device with standard TensorRT"
        )
    raise ValueError(
        f"standard TensorRT builds only for the GPU present ({_names(known) or 'none'}), not for {name!r}; "
        "leave out gpu, or use TensorRT-RTX"
    )


def _listed(gpu: Gpu) -> list[str]:
    if gpu in ([], ()):
        raise ValueError('gpu is empty; pass a compute capability such as "8.6", or a list of them')
    if gpu is None:
        return []
    return list(map(str, gpu)) if isinstance(gpu, list | tuple) else [str(gpu)]


def refuse_unknown(gpu: Gpu) -> None:
    """Asks TensorRT-RTX alone, where that is the only TensorRT: Torch-TensorRT takes long to load."""
    if gpu is not None and "torch_tensorrt" not in sys.modules and not torch.cuda.is_available():
        installed = {
            each.name.replace("_", "-") for name in _HOSTS for each in metadata.distributions(name=name)
        }
        if installed == {"torch-tensorrt-rtx"}:
            with suppress(ImportError):  # loading Torch-TensorRT will say more
                for name in _listed(gpu):
                    _checked(name, None, importlib.import_module("tensorrt_rtx"))


def choose(gpu: Gpu, device: Any = None, declared: Sequence[Capability] | None = None) -> Target:
    """From `gpu=`, and Torch-TensorRT's `device` and `target_compute_capabilities`."""
    is_given = torch.cuda.is_available() and device is not None
    index = upstream("dynamo.utils:to_torch_tensorrt_device")(device).gpu_id if is_given else None
    if index is None or index < 0:
        index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    present = device_capability(index)
    asked = tuple(sorted({_checked(name, present) for name in _listed(gpu)}))
    wanted = tuple(_checked(_names([each]), present) for each in declared or ())
    if asked and wanted and set(asked) != set(wanted):
        raise ValueError(f"gpu is {gpu}, but target_compute_capabilities is {_names(wanted)}; pass only one")
    if len(asked or wanted) > 1 and present not in _named() and present in (asked or wanted):
        raise ValueError(
            f"TensorRT-RTX has no name for compute capability {_names([present])}, so an engine for this GPU "
            "serves no other; pass it alone"
        )
    return Target(asked or wanted or (present or DEFAULT_CAPABILITY,), index if present else None)


@contextmanager
def building_for(
    gpu: Gpu, device: Any = None, declared: Sequence[Capability] | None = None
) -> Iterator[None]:
    """A `gpu` of None leaves the choice to an enclosing context, and then to each compile's settings."""
    gpu = _state.gpu if gpu is None else gpu
    with replaced(_state, "gpu", gpu), replaced(_state, "of_compile", choose(gpu, device, declared)):
        yield


def follow(settings: Any) -> None:
    """Takes the target from a compile's `CompilationSettings`. It holds until the next compile."""
    declared = attribute_of(settings, "target_compute_capabilities", since=(2, 15))
    _state.of_compile = choose(_state.gpu, settings.device, declared)


def current() -> Target:
    target: Target = _state.of_compile or choose(None)
    return target


def configure(config: Any) -> None:
    """Left without a target, TensorRT-RTX accepts every type, whichever GPU is present."""
    if not (named := _named()):
        return
    values = [named[each] for each in current().capabilities if each in named]
    if not values and _builds_for_the_gpu_present(current()):
        values = [tensorrt().ComputeCapability.CURRENT]
    _set_targets(config, values)


def _set_targets(config: Any, values: Sequence[Any]) -> None:
    config.num_compute_capabilities = len(values)
    for index, value in enumerate(values):
        config.set_compute_capability(value, index)


@functools.cache
def _builds_for_the_gpu_present(target: Target) -> bool:
    """For a GPU without a name. Where this fails, the default targets still let `check` use the evaluator."""
    trt = tensorrt()
    with target.on_its_device():
        builder = trt.Builder(upstream("logging:TRT_LOGGER"))
        network, config = builder.create_network(0), builder.create_builder_config()
        x = network.add_input("x", trt.DataType.FLOAT, (1,))
        network.mark_output(network.add_unary(x, trt.UnaryOperation.NEG).get_output(0))
        _set_targets(config, [trt.ComputeCapability.CURRENT])
        return builder.build_serialized_network(network, config) is not None
