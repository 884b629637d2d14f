"""Hands freed memory back to the system."""

import ctypes
import sys

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """glibc seldom reuses the aligned blocks of PyTorch's temporaries, so each weight's would pile up."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
