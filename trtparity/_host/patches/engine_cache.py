"""Extends the engine cache's key, which holds neither node arguments nor who converted a node."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import GraphModule

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def patch(describe: Callable[[GraphModule], str]) -> AbstractContextManager[None]:
    cache = upstream("dynamo._engine_cache:BaseEngineCache")
    stock_hash = upstream("dynamo._engine_cache:BaseEngineCache.get_hash")

    def get_hash(gm: GraphModule, *args: Any, **kwargs: Any) -> str:
        return hashlib.sha256(f"{stock_hash(gm, *args, **kwargs)} {describe(gm)}".encode()).hexdigest()

    return replaced(cache, "get_hash", staticmethod(get_hash))
