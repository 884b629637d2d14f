"""2.15 leaves every node with a uint8 result in PyTorch. Our converters hold it in a wider type."""

from __future__ import annotations

import operator
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trtparity._host.loading import optional_seam
from trtparity._host.patching import replaced_throughout


def allowing_uint8_from(ops: Container[Any]) -> AbstractContextManager[None]:
    stock_test = optional_seam("dynamo.conversion.converter_utils:makes_uint8_tensor")
    if stock_test is None:
        return nullcontext()

    def makes_uint8_tensor(node: Any) -> bool:
        maker = node.args[0] if node.target is operator.getitem else node
        return getattr(maker, "target", None) not in ops and stock_test(node)

    return replaced_throughout("torch_tensorrt", stock_test, makes_uint8_tensor)
