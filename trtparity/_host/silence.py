"""Keeps other libraries' messages off the terminal."""

from __future__ import annotations

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from trtparity._host.patching import replaced

STDOUT, STDERR = 1, 2
_LIBRARIES = ("torch", "tensorrt", "modelopt", "transformers", "fbgemm")
"""What the names of their loggers start with."""


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Drops Python's warnings, and what these libraries log in this thread. Their levels stay as they are."""
    handle, thread = logging.Logger.handle, threading.get_ident()

    def handle_others(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() != thread or not logger.name.startswith(_LIBRARIES):
            handle(logger, record)

    with (
        replaced(logging.Logger, "handle", handle_others),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


@contextmanager
def diverted(descriptor: int, to: int | None = None) -> Iterator[None]:
    """Sends what is written to `descriptor` to another one, or nowhere. Native code bypasses `sys`."""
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
