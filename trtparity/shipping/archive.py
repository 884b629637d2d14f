"""The layout of a compiled `.pt2`: PyTorch's archive of the program, our note, and an entry for each engine.

In format 1, each engine was an argument of its node, in base64. In format 2, that argument names an entry.
"""

from __future__ import annotations

import base64
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from trtparity._host.engines.programs import require_programs
from trtparity._host.silence import quiet_libraries
from trtparity.checking.inputs.subject import first_line

FORMAT_VERSION = 2
AGAIN = "build it again with trtparity.save"
_NOTE = "trtparity.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError, OSError)


def entry_of(engine_name: str) -> str:
    return f"data/engines/{engine_name}"


def serialized(program: ExportedProgram, note: Mapping[str, Any]) -> BinaryIO:
    """All but the engines, in memory: PyTorch's zip writer aborts the process if a write to a file fails."""
    text = json.dumps({"format_version": FORMAT_VERSION, **note})
    torch.export.save(program, memory := io.BytesIO(), extra_files={_NOTE: text})
    return memory


def write(file: BinaryIO, program: BinaryIO, engines: Mapping[str, Any]) -> None:
    """`program` is from `serialized`. `engines` holds the builder's buffers by entry, and none is copied."""
    with zipfile.ZipFile(program) as source, zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            archive.writestr(zipfile.ZipInfo(name), source.read(name))
        folder = source.namelist()[0].partition("/")[0]
        for entry, engine in engines.items():
            archive.writestr(zipfile.ZipInfo(f"{folder}/{entry}"), memoryview(engine).cast("B"))


class Reader:
    """Tests the file's checksums and its note at once, and reads the rest on request."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._path = file, file.name
        if file.read(2) != b"PK":
            raise ValueError(
                f"{self._path} is not a .pt2 program; a bare engine runs in TensorRT's own runtime"
            )
        with self._naming_damage():
            self._zip = zipfile.ZipFile(file)
            if broken := self._zip.testzip():
                raise zipfile.BadZipFile(f"{broken} fails its checksum")
            found = [name for name in self._zip.namelist() if name.endswith(f"/extra/{_NOTE}")]
            note = json.loads(self._zip.read(found[0])) if found else None
        self.note = self._validated(note)
        self._folder = found[0].removesuffix(f"/extra/{_NOTE}")

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(f"{self._path} is damaged ({error}); copy it again, or {AGAIN}") from error

    def _validated(self, note: Any) -> dict[str, Any]:
        if note is None:
            raise ValueError(
                f"{self._path} was not written by trtparity.save; "
                "compile it first, with `save` or `trtparity build`"
            )
        version = note.get("format_version") if isinstance(note, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"{self._path} has the format version {version}, "
                f"and this trtparity reads up to {FORMAT_VERSION}; upgrade it"
            )
        if version not in (1, 2) or not {"gpus", "versions", "merged", "conditions"} <= note.keys():
            raise ValueError(f"{self._path} is damaged ({_NOTE} is incomplete); {AGAIN}")
        return dict(note)

    def program(self) -> ExportedProgram:
        require_programs()
        self._file.seek(0)
        try:
            with quiet_libraries():
                return torch.export.load(self._file)
        except Exception as error:
            cause = first_line(error.__cause__ or error.__context__ or error)
            raise ValueError(
                f"{self._path} does not load ({cause}); "
                "first import the packages that define its ops and result types"
            ) from error

    def engine(self, argument: str) -> bytes:
        """The serialized engine that a node of the program has this argument for."""
        with self._naming_damage():
            if self.note["format_version"] == 1:
                return base64.b64decode(argument)
            entry = self._zip.getinfo(f"{self._folder}/{argument}")
            with self._zip.open(entry) as stream:
                return stream.read(entry.file_size)  # without a size, it reads in parts and joins them


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """Opens the file once, so that all parts are of one program even if a save replaces it meanwhile."""
    with open(path, "rb") as file:
        yield Reader(file)
