"""Writes a compiled model as a `.pt2`, and loads it where its engines can run."""

from __future__ import annotations

import os
from typing import Any, BinaryIO

import torch
from torch.export.graph_signature import ConstantArgument
from torch.export.passes import move_to_device_pass

from trtparity import plugin
from trtparity._host.builder import targets
from trtparity._host.engines import offline, programs
from trtparity._host.releases import is_rtx, versions
from trtparity._host.silence import quiet_libraries
from trtparity.checking.inputs.subject import first_line
from trtparity.checking.running.compiled import Compiled
from trtparity.report import Report
from trtparity.shipping import archive
from trtparity.shipping.archive import AGAIN

_PORTABLE_ON_RTX = {"linux_x86_64", "windows_x86_64"}
"""NVIDIA documents TensorRT-RTX's engines as portable between Linux and Windows. It says nothing of Arm."""


def write(file: BinaryIO, compiled: Compiled, report: Report) -> str | None:
    """Says why the program cannot be saved, if it cannot."""
    if name := next((each for each in compiled.output_names if "%" in each), None):
        return f"Torch-TensorRT's runtime splits the output name {name!r} at its %; choose another"
    gpus = report.gpu.split(", ")
    note: dict[str, Any] = {"gpus": gpus, "versions": report.versions}
    note |= {"merged": list(compiled.signature.merged.items()), "conditions": compiled.signature.conditions}
    note |= {name: getattr(compiled.signature, name) for name in ("parameters", "needs_dict_order")}
    major, minor = map(int, gpus[0].split("."))
    engines = {archive.entry_of(each.name): each for each in compiled.partitions}
    try:
        with plugin.switched_to(plugin.current_options() or plugin.Options()), quiet_libraries():
            program = programs.without_engines(compiled.module, engines, (major, minor))
            results = (spec.arg for spec in program.graph_signature.output_specs)
            if any(isinstance(each, ConstantArgument) and isinstance(each.value, str) for each in results):
                return "PyTorch cannot load a program that returns a string; leave that result out"
            serialized = archive.serialized(program, note)
    except Exception as error:
        return f"the compiled program cannot be saved: {first_line(error)}"
    archive.write(file, serialized, {entry: each.engine for entry, each in engines.items()})
    if offline.saved.partitions is not None:
        offline.saved.partitions += compiled.partitions
    return None


def load(path: str | os.PathLike[str], *, device: torch.device | str | int | None = None) -> torch.nn.Module:
    """The program that `save` wrote, as a module on a GPU, the current one by default.

    Raises `ValueError` for a file that is not such a program, and `RuntimeError` where it cannot run.
    A .pt2 file can run code when it is loaded: load only files that you trust.
    """
    if offline.saved.partitions and (stand_in := _on_the_evaluator(path)) is not None:
        return stand_in
    with archive.reading(path) as saved:
        _require_versions(path, saved.note["versions"])
        gpu = _target_gpu(path, saved.note["gpus"], device)
        program = saved.program()
        require_platform(path, programs.platform_of(program), programs.current_platform())
        program = move_to_device_pass(program, torch.device("cuda", gpu))
        module = programs.as_module(program, saved.note, saved.engine, gpu)
    programs.load_engines(module)
    return module


def _on_the_evaluator(path: Any) -> torch.nn.Module | None:
    """None unless this `without_gpu` block saved the program: the evaluator needs the build's networks."""
    with archive.reading(path) as saved, quiet_libraries():
        module = programs.as_module(move_to_device_pass(saved.program(), "cpu"), saved.note, saved.engine, 0)
    return module if programs.stand_in_for_engines(module, offline.saved.partitions) else None


def _require_versions(path: Any, built: dict[str, str]) -> None:
    """An engine loads only in the TensorRT that built it, and each release lays out its runtime anew."""

    def runtime(of: dict[str, str]) -> str:
        tensorrt = " ".join(f"{name} {number}" for name, number in of.items() if name.startswith("tensorrt"))
        return f"{tensorrt} and Torch-TensorRT {'.'.join(of.get('torch_tensorrt', '').split('.')[:2])}"

    if runtime(built) != runtime(versions()):
        raise RuntimeError(
            f"{path} was built with {runtime(built)}, but {runtime(versions())} are installed; "
            f"install those, or {AGAIN}"
        )


def _target_gpu(path: Any, built_for: list[str], device: torch.device | str | int | None) -> int:
    """The index of the GPU to load onto."""
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"{path} holds TensorRT engines, which load only on a GPU, and none is visible; "
            "to try it here, save and load it inside one `with trtparity.testing.without_gpu():`"
        )
    index: int = torch.cuda._get_device_index(device, optional=True)
    if not 0 <= index < torch.cuda.device_count():
        raise RuntimeError(f"device is {device!r}, but this process sees {torch.cuda.device_count()} GPU(s)")
    if (present := "{}.{}".format(*targets.device_capability(index) or ())) not in built_for:
        raise RuntimeError(
            f"{path} was built for compute capability {', '.join(built_for)}, and this GPU has {present}; "
            f'{AGAIN}, with gpu="{present}"'
        )
    return index


def require_platform(path: Any, built: str, present: str) -> None:
    if built != present and not (is_rtx() and {built, present} <= _PORTABLE_ON_RTX):
        raise RuntimeError(
            f"{path} was built for {built}, and its engines are not portable to {present}; "
            f"{AGAIN}, on {present}"
        )
