"""A report as JSON."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any

from trtparity.report.findings import (
    Findings,
)

FORMAT_VERSION = 4
"""Each version only adds fields, which an older file gets from its other fields, or as "unknown"."""
_ALWAYS_STORED = (
    *("ok", "runner", "engines", "engine_bytes", "nodes", "layers", "first_divergence", "differences"),
    *("failures", "runs", "constants", "versions"),
)
_WAY_OUT = "pass the result of Report.to_json()"
_field_types: Any = functools.cache(typing.get_type_hints)


def dumps(report: Findings) -> str:
    fields = {"format_version": FORMAT_VERSION, "ok": report.ok, **dataclasses.asdict(report)}
    return json.dumps(_with_names_for_non_finite(fields), indent=2, allow_nan=False)


def fields_in(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON ({error}); {_WAY_OUT}") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        way_out = "upgrade trtparity" if isinstance(version, int) else _WAY_OUT
        raise ValueError(
            f"this is not a report of format version 1 to {FORMAT_VERSION} (found {version}); {way_out}"
        )
    # A report that lost its differences must not open as one that has none.
    if missing := [name for name in _ALWAYS_STORED if name not in fields]:
        raise ValueError(f"this report lacks {', '.join(missing)}; {_WAY_OUT}")
    del fields["format_version"], fields["ok"]
    report = _read(Findings, fields, "report")
    if "compared" not in fields and report.runs:  # before version 4
        is_hidden = report.ok and any(each.hides_outputs for each in report.runs)
        report.compared = "nodes" if is_hidden else "outputs"
    return vars(report)


def _read(kind: Any, value: Any, where: str) -> Any:
    """The JSON value as the type that a field declares."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # with None
        return None if value is None else _read(parts[0], value, where)
    if kind in (float, Any) and value in ("nan", "inf", "-inf"):
        return float(value)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        kinds = _field_types(kind)
        fields = {name: _read(kinds.get(name, Any), each, f"{where}.{name}") for name, each in value.items()}
        try:
            return kind(**fields)  # type: ignore[operator]
        except TypeError as error:
            raise ValueError(f"{where} is damaged ({error}); {_WAY_OUT}") from error
    if origin is list and isinstance(value, list):
        return [_read(parts[0], each, f"{where}[{index}]") for index, each in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {name: _read(parts[1], each, f"{where}.{name}") for name, each in value.items()}
    is_choice = origin is typing.Literal and value in parts
    if kind is Any or is_choice or type(value) is kind or (kind, type(value)) == (float, int):
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}; {_WAY_OUT}")


def _with_names_for_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _with_names_for_non_finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_names_for_non_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
