"""Exempts trtparity's converters, which widen uint8, from 2.15's rule that uint8 results stay in PyTorch."""

from __future__ import annotations

from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced_throughout
from trtparity._host.releases import only_on
from trtparity.graph.nodes import maker_of


@only_on(since=(2, 15))
def patch(ops: Container[Any]) -> AbstractContextManager[None]:
    stock_test = upstream("dynamo.conversion.converter_utils:makes_uint8_tensor")

    def makes_uint8_tensor(node: Any) -> bool:
        maker = maker_of(node)
        return getattr(maker, "target", None) not in ops and stock_test(node)

    return replaced_throughout("torch_tensorrt", stock_test, makes_uint8_tensor)
