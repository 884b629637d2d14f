"""Says how far long work is: in one line on a terminal, or in a line for each stage and each half minute."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TextIO

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30.0
_SECONDS_BETWEEN_UPDATES = 0.5


@dataclass
class Part:
    """A part of a stage. It has no total if it cannot say how far it is."""

    name: str
    total: int = 0
    done: int = 0
    start: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        layout = "{desc} {n}/{total} [{elapsed}<{remaining}]" if self.total else "{desc} [{elapsed}]"
        seconds = time.monotonic() - self.start
        return str(tqdm.format_meter(self.done, self.total, seconds, prefix=self.name, bar_format=layout))


class _Display:
    def __init__(self, stream: TextIO, line: tqdm | None) -> None:
        self.stream, self.line = stream, line
        self.stage = "starting"
        self.part: Part | None = None
        self.has_ended = threading.Event()
        self._shown_at = time.monotonic()

    def show(self) -> None:
        self._shown_at, part = time.monotonic(), self.part
        text = f"{self.stage}: {part}" if part else self.stage
        if self.line is None:
            print(f"[trtparity] {text}", file=self.stream, flush=True)
        else:
            self.line.set_description_str(text)

    def keep_showing(self) -> None:
        """In a thread of its own, since the builder does not return for minutes."""
        while not self.has_ended.wait(_SECONDS_BETWEEN_UPDATES):
            is_due = self.part is not None and time.monotonic() - self._shown_at >= SECONDS_BETWEEN_LINES
            if is_due or self.line is not None:
                self.show()


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def shown_on(stream: TextIO | None, *, always: bool = False) -> Iterator[None]:
    """Only a terminal shows anything, unless `always`. An outer call's choice of stream stands."""
    if _display.get() is not None or stream is None or not (always or stream.isatty()):
        yield
        return
    with ExitStack() as stack:
        line, is_terminal = None, stream.isatty()
        with suppress(OSError, AttributeError):  # a descriptor of its own, since a build diverts stderr's
            stream = stack.enter_context(open(os.dup(stream.fileno()), "w"))
        if is_terminal:
            layout = "trtparity [{elapsed}] {desc}"
            line = stack.enter_context(
                tqdm(desc="starting", file=stream, leave=False, bar_format=layout, dynamic_ncols=True)
            )
        display = _Display(stream, line)
        stack.callback(_display.reset, _display.set(display))
        (thread := threading.Thread(target=display.keep_showing, daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(display.has_ended.set)
        yield


def stage(text: str) -> None:
    if display := _display.get():
        display.stage = text
        display.show()


@contextmanager
def part(name: str, total: int = 0) -> Iterator[Part]:
    """Add to the result's `done`. A part inside one that has a total is not shown."""
    own, display = Part(name, total), _display.get()
    if display is None or (display.part is not None and display.part.total):
        yield own
        return
    outer, display.part = display.part, own
    try:
        yield own
    finally:
        display.part = outer


def warn(text: str) -> None:
    """For what cannot wait for the report."""
    if display := _display.get():
        tqdm.write(f"[trtparity] warning: {text}", file=display.stream)
    else:
        logging.getLogger("trtparity").warning(text)
