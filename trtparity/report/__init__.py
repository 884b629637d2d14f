"""What `check` found, as an object, as text, as JSON and as a page."""

from __future__ import annotations

from trtparity.report import page, stored, text
from trtparity.report.findings import (
    Binding,
    Difference,
    Exemption,
    Failure,
    Findings,
    Kernel,
    LayerReport,
    NodeReport,
    Profile,
    Run,
)
from trtparity.report.stored import FORMAT_VERSION

__all__ = [
    "FORMAT_VERSION",
    "Binding",
    "Difference",
    "Exemption",
    "Failure",
    "Kernel",
    "LayerReport",
    "NodeReport",
    "Profile",
    "Report",
    "Run",
]


class Report(Findings):
    def to_json(self) -> str:
        return stored.dumps(self)

    @staticmethod
    def from_json(text: str) -> Report:
        return Report(**stored.fields_in(text))

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__

    def to_html(self) -> str:
        """One self-contained page."""
        return page.render(self)

    _repr_html_ = to_html
