"""Says what a check is doing: in one line on a terminal, or in a line for each stage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TextIO

from tqdm import tqdm

_show: ContextVar[Callable[[str], None] | None] = ContextVar("show", default=None)


@contextmanager
def shown_on(stream: TextIO | None, *, always: bool = False) -> Iterator[None]:
    """Only a terminal shows anything, unless `always`. An outer call's choice of stream stands."""
    with ExitStack() as stack:
        if _show.get() is None and stream is not None and stream.isatty():
            line = tqdm(desc="starting", file=stream, leave=False, bar_format="trtparity [{elapsed}] {desc}")
            stack.callback(_show.reset, _show.set(stack.enter_context(line).set_description_str))
        elif _show.get() is None and always:
            stack.callback(
                _show.reset, _show.set(lambda text: print(f"[trtparity] {text}", file=stream, flush=True))
            )
        yield


def stage(text: str) -> None:
    if show := _show.get():
        show(text)
