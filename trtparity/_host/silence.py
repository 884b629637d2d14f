"""Keeps native libraries, which print past Python's streams, off the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

STDOUT, STDERR = 1, 2


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


@contextmanager
def diverted(descriptor: int, to: int | None = None) -> Iterator[None]:
    """Sends what is written to `descriptor` to another one, or nowhere."""
    try:
        original = os.dup(descriptor)
    except OSError:  # the process has no such stream
        yield
        return
    _flush()
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno() if to is None else to, descriptor)
        yield
    finally:
        _flush()
        os.dup2(original, descriptor)
        os.close(original)
