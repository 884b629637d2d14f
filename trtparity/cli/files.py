"""Reads the files that the command line is given. Each problem becomes one line that names it."""

from __future__ import annotations

import importlib
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trtparity._host.patches.devices import loading_onto_the_devices_present
from trtparity.checking.inputs.subject import InputError, first_line
from trtparity.graph.sizes import mend_derived_sizes

# A saved program names its ops, but loads only once the libraries that define them are imported.
_LIBRARIES = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "tensorrt": "modelopt.torch.quantization",
    "torchao": "torchao.quantization",
    "torchvision": "torchvision",
    "fbgemm": "fbgemm_gpu.quantize",
}
_GRAPH = re.compile(r"(models/[^/]+|serialized_exported_program)\.json$")
_LISTING = re.compile(r"data/(weights|constants)/[^/]+_config\.json$")
_SAVE_PROGRAM = "save the model with torch.export.save"
_SAVE_INPUTS = "save a tensor, a tuple or a dict of tensors with torch.save, or use .npy or .npz"


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not start:
        raise InputError(f"{path} is empty; save or copy it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith(b"PK") and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated or damaged; save or copy it again")
    return start


def _require_weights(archive: zipfile.ZipFile) -> None:
    """PyTorch loads an empty entry as zeros."""
    for listing in (each for each in archive.namelist() if _LISTING.search(each)):
        for name, stored in json.loads(archive.read(listing))["config"].items():
            sizes = [each.get("as_int") for each in (stored.get("tensor_meta") or {}).get("sizes", ())]
            entry = archive.getinfo(f"{listing.rpartition('/')[0]}/{stored['path_name']}")
            if all(sizes) and not entry.file_size:
                raise zipfile.BadZipFile(f"it holds no values for {name}")


def _graph_text(path: Path) -> str:
    if not _start_of(path).startswith(b"PK"):
        raise InputError(f"{path} is not a .pt2 archive; {_SAVE_PROGRAM}")
    try:
        with zipfile.ZipFile(path) as archive:
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(damaged)
            names = archive.namelist()
            _require_weights(archive)
            graph = next((each for each in names if _GRAPH.search(each)), None)
            if graph is not None:
                return archive.read(graph).decode()
    except Exception as error:
        raise InputError(f"{path} is damaged ({error}); save or copy it again") from error
    kind = "holds no exported program"
    if any(each.endswith("data.pkl") for each in names):
        scripted = any(each.endswith("constants.pkl") for each in names)
        kind = "is a TorchScript file" if scripted else "was written by torch.save"
    raise InputError(f"{path} {kind}; {_SAVE_PROGRAM}")


def load_program(path: Path) -> ExportedProgram:
    text = _graph_text(path)
    ops = set(re.findall(r'"target": ?"torch\.ops\.(\w+)\.(\w+)', text))
    if any(library == "tensorrt" and name.endswith("execute_engine") for library, name in ops):
        raise InputError(f"{path} is already compiled; check the program that it was compiled from")
    containers = re.findall(r'\\"type\\": ?\\"((?:transformers|diffusers)[\w.]*)\.\w+\\"', text)
    for module in {*containers, *(_LIBRARIES[library] for library, _ in ops if library in _LIBRARIES)}:
        with suppress(ImportError):  # reported below, by what is then missing
            importlib.import_module(module)
    for library, name in sorted(ops):
        if not hasattr(getattr(torch.ops, library), name):
            raise InputError(
                f"{path} uses the op {library}.{name}; pass --import with the module that defines it"
            )
    try:
        # Given a path, PyTorch would insist on the suffix .pt2.
        with path.open("rb") as file, loading_onto_the_devices_present():
            program = torch.export.load(file)
    except Exception as error:
        cause = error.__cause__ or error.__context__ or error
        raise InputError(
            f"{path} does not load in PyTorch {torch.__version__}: {first_line(cause)}"
        ) from error
    mend_derived_sizes(program.graph.nodes)
    return program


def _tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))


def _read_inputs(path: Path) -> Any:
    start = _start_of(path)
    try:
        is_npz = start.startswith(b"PK") and all(
            each.endswith(".npy") for each in zipfile.ZipFile(path).namelist()
        )
        if start.startswith(b"\x93NUMPY"):
            return _tensor(np.load(path))
        if is_npz:
            arrays = {name: _tensor(array) for name, array in np.load(path).items()}
            return (
                tuple(arrays.values()) if all(re.fullmatch(r"arr_\d+", name) for name in arrays) else arrays
            )
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}); save or copy it again") from error
    except Exception as error:
        raise InputError(f"{path} holds no plain tensors ({type(error).__name__}); {_SAVE_INPUTS}") from error


def has_blank_examples(program: ExportedProgram) -> bool:
    """`ptq` leaves zeros in place of the user's data."""
    tensors = [each for each in pytree.tree_leaves(program.example_inputs) if torch.is_tensor(each)]
    return bool(tensors) and not any(each.bool().any() for each in tensors)


def _drawn_like(examples: Any) -> Any:
    """Zeros would hide most faults. Integers and masks stay, since only the user knows their valid values."""
    generator, drawn = torch.Generator().manual_seed(0), dict[int, torch.Tensor]()

    def draw(x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point() and id(x) not in drawn:
            drawn[id(x)] = torch.empty_like(x).copy_(torch.rand(x.shape, generator=generator))
        return drawn.get(id(x), x)

    return pytree.tree_map_only(torch.Tensor, draw, examples)


def load_inputs(program: ExportedProgram, path: Path | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The program's positional and keyword arguments: from `path`, or else its saved examples."""
    if path is None:
        if not program.example_inputs:
            raise InputError("the program was saved without example inputs; pass --inputs")
        return _drawn_like(program.example_inputs) if has_blank_examples(program) else program.example_inputs
    loaded = _read_inputs(path)
    structure = program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten([None] * structure.num_leaves, structure)
    names = [*(program.module_call_graph[0].signature.forward_arg_names or ())[: len(args)], *kwargs]
    if (
        isinstance(loaded, tuple)
        and len(loaded) == 2
        and isinstance(loaded[0], tuple)
        and isinstance(loaded[1], dict)
    ):
        return loaded  # as in `program.example_inputs`
    if isinstance(loaded, dict) and set(loaded) == set(names):
        values = [loaded[name] for name in names]
    elif isinstance(loaded, dict) and not (len(args) == 1 and isinstance(args[0], dict)):
        raise InputError(
            f"{path} holds {', '.join(map(str, loaded))}, but the model takes {', '.join(names)}"
        )
    else:
        values = list(loaded) if isinstance(loaded, tuple | list) else [loaded]
    if len(values) != len(args) + len(kwargs):
        raise InputError(f"{path} holds {len(values)} input(s), but the model takes {', '.join(names)}")
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))
