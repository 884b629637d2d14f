"""Sets `supports_dynamic_shapes` on the stock converters that handle dynamic shapes without declaring it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trtparity._host.host_api import stock_converters

aten = torch.ops.aten

# A copy that lands between an engine's input and its output gets a converter of its own after partitioning.
_OPS = (aten.gather.default, aten.clone.default, aten._to_copy.default)


@contextmanager
def patch() -> Iterator[None]:
    entries = [
        vars(each)  # a frozen dataclass
        for op in _OPS
        for each in stock_converters().get(op, ())
        if each.converter_implementation.__module__.startswith("torch_tensorrt.")
        and not each.supports_dynamic_shapes
    ]
    for each in entries:
        each["supports_dynamic_shapes"] = True
    try:
        yield
    finally:
        for each in entries:
            each["supports_dynamic_shapes"] = False
