"""Hides branches and loops from `FakeTensorUpdater`, which raises on a body that carries a number or
returns a constant. Their nodes keep the fake values that they have.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on
from trtparity.graph.bodies import ROLES


@only_on(since=(2, 14))
def patch() -> AbstractContextManager[None]:
    updater = upstream("dynamo.lowering.passes._FakeTensorUpdater:FakeTensorUpdater")
    stock_update = updater.incremental_update

    def incremental_update(self: Any, fake_mode: Any) -> Any:
        with ExitStack() as hidden:
            for node in (each for each in self.gm.graph.nodes if each.target in ROLES):
                hidden.callback(setattr, node, "target", node.target)
                node.target = lambda *_, value=node.meta["val"]: value
            return stock_update(self, fake_mode)

    return replaced(updater, "incremental_update", incremental_update)
