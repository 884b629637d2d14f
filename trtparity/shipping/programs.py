"""The `.pt2` file of a compiled model: Torch-TensorRT's own program, and a note of what it was built for."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from trtparity import plugin
from trtparity._host.builder import targets
from trtparity._host.engines import programs
from trtparity._host.releases import versions
from trtparity._host.silence import quiet_libraries
from trtparity.checking.inputs.subject import first_line
from trtparity.checking.running.compiled import Compiled
from trtparity.report import Report

FORMAT_VERSION = 1
_NOTE = "trtparity.json"
_AGAIN = "build it again with trtparity.save"


def write(file: BinaryIO, compiled: Compiled, report: Report) -> str | None:
    """Says why PyTorch cannot save the program, if it cannot."""
    gpus = report.gpu.split(", ")
    note = {"format_version": FORMAT_VERSION, "gpus": gpus, "versions": report.versions}
    note |= {"merged": list(compiled.signature.merged.items()), "conditions": compiled.signature.conditions}
    major, minor = map(int, gpus[0].split("."))
    try:
        with plugin.switched_to(plugin.current_options() or plugin.Options()), quiet_libraries():
            program = programs.with_unloaded_engines(compiled.module, compiled.partitions, (major, minor))
            results = (spec.arg for spec in program.graph_signature.output_specs)
            if any(isinstance(each, ConstantArgument) and isinstance(each.value, str) for each in results):
                return "PyTorch cannot load a program that returns a string; leave that result out"
            torch.export.save(program, file, extra_files={_NOTE: json.dumps(note)})
    except OSError:
        raise
    except Exception as error:
        return f"the compiled program cannot be saved: {first_line(error)}"
    return None


def load(path: str | os.PathLike[str], *, device: torch.device | str | int | None = None) -> torch.nn.Module:
    """The program that `save` wrote, as a module on a GPU, the current one by default.

    Raises `ValueError` for a file that is not such a program, and `RuntimeError` where it cannot run.
    A .pt2 file can run code when it is loaded: load only files that you trust.
    """
    note = read_note(path)
    _require_versions(path, note["versions"])
    if not torch.cuda.is_available():
        raise RuntimeError(f"{path} holds TensorRT engines, which load only on a GPU, and none is visible")
    index = torch.cuda._get_device_index(device, optional=True)
    if (present := "{}.{}".format(*targets.device_capability(index) or ())) not in note["gpus"]:
        raise RuntimeError(
            f"{path} was built for compute capability {', '.join(note['gpus'])}, and this GPU has {present}; "
            f'{_AGAIN}, with gpu="{present}"'
        )
    program = programs.load_engines(read_program(path), torch.device("cuda", index))
    return programs.as_module(program, note)


def read_note(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        is_an_archive = file.read(2) == b"PK"
        try:
            with zipfile.ZipFile(file) as archive:
                if broken := archive.testzip():
                    raise zipfile.BadZipFile(f"{broken} fails its checksum")
                found = [name for name in archive.namelist() if name.endswith(f"/extra/{_NOTE}")]
                note = json.loads(archive.read(found[0])) if found else None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OSError) as error:
            if not is_an_archive:
                raise ValueError(
                    f"{path} is not a .pt2 program; a bare engine runs in TensorRT's own runtime"
                ) from None
            raise ValueError(f"{path} is damaged ({error}); copy it again, or {_AGAIN}") from error
    if note is None:
        raise ValueError(
            f"{path} was not written by trtparity.save; compile it first, with `save` or `trtparity build`"
        )
    version = note.get("format_version") if isinstance(note, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has the format version {version}, and this trtparity reads {FORMAT_VERSION}; upgrade it"
        )
    if version != FORMAT_VERSION or not {"gpus", "versions", "merged", "conditions"} <= note.keys():
        raise ValueError(f"{path} is damaged ({_NOTE} is incomplete); {_AGAIN}")
    return note


def _require_versions(path: Any, built: dict[str, str]) -> None:
    """An engine loads only in the TensorRT that built it, and each release lays out its runtime anew."""

    def runtime(of: dict[str, str]) -> str:
        tensorrt = " ".join(f"{name} {number}" for name, number in of.items() if name.startswith("tensorrt"))
        return f"{tensorrt} and Torch-TensorRT {'.'.join(of.get('torch_tensorrt', '').split('.')[:2])}"

    if runtime(built) != runtime(versions()):
        raise RuntimeError(
            f"{path} was built with {runtime(built)}, but {runtime(versions())} are installed; "
            f"install those, or {_AGAIN}"
        )


def read_program(path: str | os.PathLike[str]) -> ExportedProgram:
    """Reads the program without loading its engines."""
    programs.require_programs()
    try:
        with open(path, "rb") as file, quiet_libraries():
            return torch.export.load(file)
    except Exception as error:
        cause = first_line(error.__cause__ or error.__context__ or error)
        raise ValueError(
            f"{path} does not load ({cause}); first import the packages that define its ops and result types"
        ) from error
