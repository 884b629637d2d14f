"""One line on a terminal that says what a check is doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from tqdm import tqdm

_line: ContextVar[Any] = ContextVar("line", default=None)


@contextmanager
def shown_on(stream: TextIO | None) -> Iterator[None]:
    """Shows nothing unless `stream` is a terminal. An outer call's choice of stream stands."""
    if _line.get() is not None or stream is None or not stream.isatty():
        yield
        return
    with tqdm(desc="starting", file=stream, leave=False, bar_format="trtparity [{elapsed}] {desc}") as line:
        token = _line.set(line)
        try:
            yield
        finally:
            _line.reset(token)


def stage(text: str) -> None:
    if (line := _line.get()) is not None:
        line.set_description_str(text)
