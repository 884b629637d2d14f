"""A report as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from trtparity.report.findings import Difference, Failure, Findings, Kernel, LayerReport, NodeReport, Run

FORMAT_VERSION = 2
"""Each version only adds fields, whose defaults stand for "unknown" in an older file."""


def dumps(report: Findings) -> str:
    fields = {"format_version": FORMAT_VERSION, "ok": report.ok, **dataclasses.asdict(report)}
    return json.dumps(_with_names_for_non_finite(fields), indent=2, allow_nan=False)


def fields_in(text: str) -> dict[str, Any]:
    fields = json.loads(text)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        way_out = "upgrade trtparity" if isinstance(version, int) else "pass the result of Report.to_json()"
        raise ValueError(
            f"this is no report of format version 1 to {FORMAT_VERSION} (found {version}); {way_out}"
        )
    del fields["format_version"], fields["ok"]
    rows = {
        "nodes": NodeReport,
        "layers": LayerReport,
        "kernels": Kernel,
        "differences": Difference,
        "failures": Failure,
        "runs": Run,
    }
    for name, row in rows.items():
        fields[name] = [row(**_with_non_finite_restored(each)) for each in fields.get(name, ())]
    first = fields.pop("first_divergence")
    return {**fields, "first_divergence": first and NodeReport(**first)}


def _with_names_for_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _with_names_for_non_finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_names_for_non_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _with_non_finite_restored(row: dict[str, Any]) -> dict[str, Any]:
    numeric = ("got", "wanted", "steps", "error", "spread")
    return {
        key: float(each) if key in numeric and each in ("nan", "inf", "-inf") else each
        for key, each in row.items()
    }
