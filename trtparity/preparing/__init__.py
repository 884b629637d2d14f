"""`prepare`: a copy of a model that `torch.export` can trace into ops that trtparity knows."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable

import torch

from trtparity.preparing import fake_quantize, fbgemm, torchao_blocks, torchao_codebooks

_PREPARERS = (fake_quantize, torchao_blocks, torchao_codebooks)
"""Each has `applies_to(module)`, and `prepared(module)`, which may change the copy that it is given."""


def needs_preparing(modules: Iterable[torch.nn.Module], failure: str = "") -> bool:
    if fbgemm.is_named_in(failure):
        return True
    return any(preparer.applies_to(module) for module in modules for preparer in _PREPARERS)


def prepare(model: torch.nn.Module) -> torch.nn.Module:
    """A copy with the same eager results as `model` with its observers off. `model` is not changed."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"cannot prepare a {type(model).__name__}; pass the nn.Module, before exporting it")
    # A deep copy rejects the results of a forward pass, which weight_norm and the like keep as attributes.
    attributes = itertools.chain.from_iterable(vars(module).values() for module in model.modules())
    results = {
        id(each): each.detach().clone()
        for each in attributes
        if isinstance(each, torch.Tensor) and not each.is_leaf
    }
    # It would also turn a codebook weight into floats.
    results |= {id(each): each for module in model.modules() for each in torchao_codebooks.weights_of(module)}
    prepared = _prepared(copy.deepcopy(model, results), {})
    fbgemm.swap_ops_during_forward(prepared)
    return prepared


def _prepared(module: torch.nn.Module, done: dict[torch.nn.Module, torch.nn.Module]) -> torch.nn.Module:
    if module not in done:
        result = module
        for preparer in _PREPARERS:
            result = preparer.prepared(result) if preparer.applies_to(result) else result
        done[module] = result
        for name, child in list(result._modules.items()):
            result._modules[name] = None if child is None else _prepared(child, done)
    return done[module]
