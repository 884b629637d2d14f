"""`prepare`: a copy of a model that `torch.export` can trace into ops that trtparity knows.

Each file here with a function `applies_to(module)` is a preparer, so a new library needs only its file. Its
`prepared(module)` returns that module's replacement. It may change the module, which is a copy, but not the
module's own tensors, which are still the caller's.
"""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
import pkgutil
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module

from trtparity import progress
from trtparity.graph.memory import release_freed_memory
from trtparity.preparing import fbgemm, unknown_layers


@functools.cache
def _all_preparers() -> list[ModuleType]:
    files = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [each for each in files if hasattr(each, "applies_to")]


def _preparers(module: Module) -> list[ModuleType]:
    return [each for each in _all_preparers() if each.applies_to(module)]


def advice_after_failure(modules: Iterable[Module], failure: str) -> str:
    """What to do about a model that did not export or compile; empty if its quantization is not at fault."""
    modules = list(modules)
    unprepared = [each for each in modules if not _preparers(each)]
    if problem := next(filter(None, map(unknown_layers.of_unsupported_library, unprepared)), None):
        return problem
    if fbgemm.is_named_in(failure) or len(unprepared) < len(modules):
        return "Check trtparity.prepare(model) instead."
    return next(filter(None, map(unknown_layers.of_any_library, unprepared)), "")


def prepare(model: Module) -> Module:
    """A copy with the same eager results as `model` with its observers off. `model` is not changed.

    Raises a `ValueError` that names the layer and the way out if a quantized layer cannot be converted.
    """
    if not isinstance(model, Module):
        raise TypeError(f"cannot prepare a {type(model).__name__}; pass the nn.Module, before exporting it")
    lent: dict[int, Any] = {}
    for name, module in model.named_modules():
        if _preparers(module):  # its weight may be in floats, or turn into floats when copied
            lent |= {id(each): each for each in _own_tensors(module)}
        elif problem := unknown_layers.of_unsupported_library(module):
            raise ValueError(f"cannot prepare {name or 'the model'}: {problem}")
    # A deep copy rejects the results of a forward pass, which weight_norm and the like keep as attributes.
    attributes = itertools.chain.from_iterable(vars(module).values() for module in model.modules())
    copies: dict[int, Any] = {
        id(each): each.detach().clone()
        for each in attributes
        if isinstance(each, torch.Tensor) and not each.is_leaf
    }
    with progress.shown_on(sys.stderr), progress.part("modules", len(list(model.modules()))) as part:
        progress.stage("preparing")
        prepared = _prepared(copy.deepcopy(model, copies | lent), "", {}, part)
    for module in prepared.modules():
        own: list[Any] = [module._parameters, module._buffers]
        for tensors in own:
            tensors.update({k: copy.deepcopy(v, copies) for k, v in tensors.items() if id(v) in lent})
    fbgemm.swap_ops_during_forward(prepared)
    return prepared


def _own_tensors(module: Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _prepared(module: Module, name: str, done: dict[Module, Module], part: progress.Part) -> Module:
    if module not in done:
        result = module
        for preparer in _preparers(module):
            is_large = any(each.numel() >= 2**18 for each in _own_tensors(result))
            try:
                with torch.no_grad():
                    result = preparer.prepared(result)
            except ValueError as error:
                raise ValueError(f"cannot prepare {name or 'the model'}: {error}") from error
            if is_large:
                release_freed_memory()
        done[module] = result
        part.done = min(len(done), part.total)  # a preparer may add modules
        for key, child in list(result._modules.items()):
            if child is not None:
                result._modules[key] = _prepared(child, f"{name}.{key}".lstrip("."), done, part)
    return done[module]
