"""`build` and `save`: a check that keeps its engines."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from trtparity import checking
from trtparity._host.engines.programs import require_programs
from trtparity.checking.running.compiled import Compiled
from trtparity.report import Failure, Report, text
from trtparity.shipping import bare_engines, programs
from trtparity.storage.atomic import replacing

Model = torch.nn.Module | ExportedProgram | Callable[..., Any]


class BuildError(RuntimeError):
    """The model failed its check, or cannot be shipped in the form that was asked for."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"there is no engine to ship\n{report}")
        self.report = report


def build(model: Model, args: tuple[Any, ...], *, check: bool = True, **options: Any) -> bytes:
    """Checks `model`, and returns the engine that passed, serialized for TensorRT's own runtime.

    `options` are those of `check`, such as `gpu="8.6"` and `dynamic_shapes`; `min_block_size` defaults to 1.
    Raises `BuildError`, which holds the report, unless the model is one engine that matches eager.
    With `check=False`, the model is compiled but not run, and nothing is compared.
    """
    report, engine = checked_engine(model, args, check=check, **options)
    _require_ok(report)
    assert engine is not None
    return bytes(engine)


def save(
    model: Model, args: tuple[Any, ...], path: str | os.PathLike[str], *, check: bool = True, **options: Any
) -> Report:
    """`build`, written to a file. After any error, an existing file is as it was.

    A `.pt2` is a program for `load`: the engines that passed, and the nodes that stay in PyTorch.
    Any other suffix gives the bare engine.
    """
    with replacing(path) as file:  # opened first, so that a bad path is refused before a long check
        if Path(path).suffix.lower() == ".pt2":
            require_programs()
            compiled = Compiled()
            compiled.keep_engines = True
            report = _checked(model, args, compiled, check, options)
            if report.ok and (obstacle := programs.write(file, compiled, report)):
                report.failures.append(Failure("build", obstacle))
        else:
            report, engine = checked_engine(model, args, check=check, **options)
            file.write(engine or b"")
        _require_ok(report)
    return report


def checked_engine(
    model: Model, args: tuple[Any, ...], *, check: bool = True, **options: Any
) -> tuple[Report, memoryview | None]:
    """The engine is in the builder's own buffer."""
    report = _checked(model, args, compiled := Compiled(to_ship=True), check, options)
    if not (report.failures or report.differences) and (obstacle := bare_engines.obstacle(report, compiled)):
        report.failures.append(Failure("build", obstacle))
    if not report.ok:
        return report, None
    report.bindings = bare_engines.bindings(compiled)
    report.notes += bare_engines.notes(compiled)
    return report, memoryview(compiled.partitions[0].engine)


def _checked(
    model: Model, args: tuple[Any, ...], compiled: Compiled, check: bool, options: dict[str, Any]
) -> Report:
    if not isinstance(check, bool):
        raise TypeError(f"check is {check!r}; pass True, or False to build without comparing")
    compiled.may_run = check
    return checking.check(model, args, _compiled=compiled, **{"min_block_size": 1, **options})


def _require_ok(report: Report) -> None:
    if not report.ok:
        raise BuildError(report)
    if node := report.first_overflow:
        warnings.warn(f"{node.op} {text.place(node)} overflows: {node.reason}", RuntimeWarning, stacklevel=3)
