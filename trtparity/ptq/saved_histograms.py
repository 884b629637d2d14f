"""The histograms of one calibration, and their file format.

The file is JSON. Every later release must keep opening each version that was ever written.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtparity.ptq.batches import Call
from trtparity.ptq.channel_statistics import ChannelStatistics
from trtparity.ptq.histogram import BINS, Histogram
from trtparity.storage.atomic import replacing

FORMAT = "trtparity.histograms"
VERSION = 1
_CONTAINERS = {"tuple": tuple, "list": list}
_PER_CHANNEL = ("sums", "squares", "largest")


class Histograms(Mapping[str, Histogram]):
    """A histogram per tensor name. Pass it to `quantize` in place of the batches."""

    def __init__(
        self, by_name: Mapping[str, Histogram], channels: Mapping[str, ChannelStatistics], inputs: Any
    ) -> None:
        self.channels = dict(channels)
        self._by_name = dict(by_name)
        self._inputs = inputs

    def __getitem__(self, name: str) -> Histogram:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<Histograms of {len(self)} tensors>"

    def example(self, device: torch.device) -> Call:
        """Zeros in the form of the first batch, which is all that an export needs."""
        if self._inputs is None:
            raise ValueError(
                "these histograms do not describe the model's arguments, which held more than tensors, "
                "numbers and containers; export the model yourself and pass the ExportedProgram"
            )
        return Call(*_rebuild(self._inputs, device))

    def save(self, path: str | os.PathLike[str]) -> None:
        """If writing fails, a file that was at `path` stays as it was."""
        tensors = {name: _encode(histogram) for name, histogram in self.items()}
        document: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "inputs": self._inputs,
            "tensors": tensors,
        }
        document["channels"] = {name: _encode_channels(seen) for name, seen in self.channels.items()}
        with replacing(path) as file:
            file.write(json.dumps(document, separators=(",", ":")).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Histograms:
        content = Path(path).read_bytes()
        try:
            document = json.loads(content)
            if document["format"] != FORMAT:
                raise ValueError(f"its format is {document['format']!r}")
            if document["version"] == VERSION:
                tensors = {name: _decode(entry) for name, entry in document["tensors"].items()}
                channels = {name: _decode_channels(entry) for name, entry in document["channels"].items()}
                histograms = cls(tensors, channels, document["inputs"])
                if document["inputs"] is not None:
                    histograms.example(torch.device("meta"))
                return histograms
        except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged or holds no histograms ({error!r}); write it again with Histograms.save"
            ) from error
        raise ValueError(
            f"{path} has format version {document['version']!r}, and this release reads version {VERSION}; "
            "upgrade trtparity"
        )


def describe(call: Call) -> Any:
    """The structure, shapes and dtypes of `call` as JSON, without its data; None if JSON cannot say it."""
    try:
        return _describe((call.args, call.kwargs))
    except TypeError:
        return None


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"tensor": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if type(value) in _CONTAINERS.values():
        return {type(value).__name__: [_describe(item) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe(item) for key, item in value.items()}}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(type(value))


def _rebuild(description: Any, device: torch.device) -> Any:
    if not isinstance(description, dict):
        return description
    if "tensor" in description:
        return torch.zeros(description["tensor"], dtype=getattr(torch, description["dtype"]), device=device)
    ((kind, items),) = description.items()
    if kind == "dict":
        return {key: _rebuild(item, device) for key, item in items.items()}
    return _CONTAINERS[kind](_rebuild(item, device) for item in items)


def _encode(histogram: Histogram) -> dict[str, Any]:
    entry: dict[str, Any] = {"largest": histogram.largest, "zeros": histogram.zeros}
    for sign, counts in zip(("positive", "negative"), histogram.counts, strict=True):
        entry[sign] = {"bins": np.flatnonzero(counts).tolist(), "counts": counts[counts > 0].tolist()}
    return entry


def _decode(entry: Any) -> Histogram:
    histogram = Histogram(float(entry["largest"]), int(entry["zeros"]))
    if not 0 <= histogram.largest <= torch.finfo(torch.float32).max or histogram.zeros < 0:
        raise ValueError("a largest magnitude or a count of zeros is out of range")
    for sign, row in zip(("positive", "negative"), histogram.counts, strict=True):
        bins, counts = (np.array(entry[sign][key], dtype=np.int64) for key in ("bins", "counts"))
        if bins.shape != counts.shape or ((bins < 0) | (bins >= BINS) | (counts < 0)).any():
            raise ValueError("a bin or its count is out of range")
        row[bins] = counts
    return histogram


def _encode_channels(channels: ChannelStatistics) -> dict[str, Any]:
    rows = {key: getattr(channels, key).tolist() for key in _PER_CHANNEL}
    return {"axis": channels.axis, "count": channels.count, "steps": channels.neighbour_differences, **rows}


def _decode_channels(entry: Any) -> ChannelStatistics:
    rows = torch.tensor([entry[key] for key in _PER_CHANNEL], dtype=torch.float64)
    if rows.dim() != 2 or not rows.isfinite().all() or entry["count"] < 1:
        raise ValueError("the statistics of a channel are out of range")
    return ChannelStatistics(
        int(entry["axis"]), int(entry["count"]), rows[0], rows[1], rows[2], float(entry["steps"])
    )
