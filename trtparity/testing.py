"""`check` for test suites."""

from __future__ import annotations

from typing import Any

from trtparity._host.builder.capabilities import assuming
from trtparity._host.engines.offline import without_gpu
from trtparity.checking import check
from trtparity.report import Report
from trtparity.report.text import printable

__all__ = ["ParityError", "assert_parity", "assuming", "without_gpu"]


class ParityError(AssertionError):
    def __init__(self, headline: str, report: Report) -> None:
        super().__init__(f"{printable(headline)}\n{report}")
        self.report = report


def assert_parity(
    model: Any, args: tuple[Any, ...], *, allow_fallback: bool = False, **options: Any
) -> Report:
    """Fails unless the compiled model matches eager and, without `allow_fallback`, is wholly in engines.

    `options` are those of `check`; `min_block_size` defaults to 1.
    """
    __tracebackhide__ = True
    report = check(model, args, **{"min_block_size": 1, **options})
    refused = [node for node in report.nodes if node.outcome == "refused"]
    if node := report.first_divergence:
        raise ParityError(f'{node.op} (node "{node.name}") differs from eager PyTorch', report)
    if report.differences or report.failures:
        raise ParityError("the compiled model does not match eager PyTorch", report)
    if refused and not allow_fallback:
        raise ParityError(
            f"{len(refused)} node(s) stayed in PyTorch; pass allow_fallback=True if that is meant", report
        )
    if not report.ok:
        raise ParityError("no engine was built, so nothing was checked", report)
    return report
