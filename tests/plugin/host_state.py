"""A picture of all that trtparity could change in Torch-TensorRT and in torch.cuda."""

import sys

import torch

from trtparity._host import host_api
from trtparity._host.loading import upstream


def passes():
    return upstream("dynamo.lowering.passes._aten_lowering_pass:ATEN_POST_LOWERING_PASSES").passes


def _functions(owner):
    return {name: each for name, each in vars(owner).items() if callable(each)}


def snapshot():
    """Functions, converters and passes compare by identity."""
    converters = [(op, id(entries), list(entries)) for op, entries in host_api.stock_converters().items()]
    state = {"converters": converters, "passes": list(passes()), "torch.cuda": _functions(torch.cuda)}
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_tensorrt."):
            for attribute, value in _functions(module).items():
                is_own_class = isinstance(value, type) and value.__module__ == name
                state[f"{name}.{attribute}"] = _functions(value) if is_own_class else value
    return state


def changes_since(before):
    now = snapshot()
    return [name for name, value in before.items() if now.get(name) != value]
