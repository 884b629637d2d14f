"""What `check` found, as an object, as text and as JSON."""

from __future__ import annotations

import html

from trtparity.report import stored, text
from trtparity.report.findings import Difference, Failure, Findings, Kernel, LayerReport, NodeReport, Run
from trtparity.report.stored import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "Difference", "Failure", "Kernel", "LayerReport", "NodeReport", "Report", "Run"]


class Report(Findings):
    def to_json(self) -> str:
        return stored.dumps(self)

    @staticmethod
    def from_json(text: str) -> Report:
        return Report(**stored.fields_in(text))

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
