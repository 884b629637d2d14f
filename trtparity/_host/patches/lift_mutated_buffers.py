"""Turns off Torch-TensorRT's lifting of written buffers, since `take_signature` does that.

The stock lifting loses the nesting of the arguments, and drops the buffers' new values.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch.fx import GraphModule

from trtparity._host.call.signature import read_early
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced_throughout
from trtparity._host.releases import only_on


@only_on(since=(2, 14))
def patch() -> AbstractContextManager[None]:
    def lift_nothing(gm: GraphModule, *args: Any) -> Any:
        if signature := read_early.get():
            signature.may_bind_state = True
        return gm, []

    return replaced_throughout(
        "torch_tensorrt", upstream("dynamo._compiler:lift_mutated_buffers"), lift_nothing
    )
