"""Writes a file whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_OPEN_FILES = "/proc/self/fd"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` when the block ends. After an error, `path` is as it was."""
    if os.path.basename(path) in ("", ".", ".."):  # `Path` would drop the last slash, and name a file
        raise IsADirectoryError(errno.EISDIR, "Is a directory; add the file's name", os.fspath(path))
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
            with open(path, "wb") as stream:
                yield stream
            return
        with _unnamed_file(target.parent) or partial.open("xb") as file:
            is_unnamed = not partial.exists()
            if target.exists():
                target.open("ab").close()  # a rename alone would get past write protection
                os.chmod(file.fileno() if is_unnamed else partial, stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if is_unnamed:
                # Python follows the link in /proc only if it is given a folder's descriptor, which is unused.
                os.link(f"{_OPEN_FILES}/{file.fileno()}", partial, src_dir_fd=file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and (error.filename is None or str(partial) in (error.filename, error.filename2)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        if os.path.exists(partial):
            partial.unlink()


def _unnamed_file(folder: Path) -> BinaryIO | None:
    """One that not even a killed process leaves behind. Only Linux has them, on most file systems."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None
