"""What to tell a user whose quantized layer has no preparer."""

from __future__ import annotations

import torch

from trtparity.preparing.origins import forward_owner, is_from

_WAY_OUT = (
    "Use a compressed-tensors or bitsandbytes 4-bit checkpoint of the model, "
    "or quantize the float model with torchao or trtparity.ptq."
)
_UNSUPPORTED = {
    "optimum.quanto": "quanto",
    "quanto": "quanto",
    "bitsandbytes": "bitsandbytes",
    "gptqmodel": "GPTQModel",
}
"""The packages whose layers are known not to export, unless a preparer takes them."""
_CONVERTED = ("torch", "torchao", "modelopt", "trtparity")


def of_unsupported_library(module: torch.nn.Module) -> str | None:
    for package, library in _UNSUPPORTED.items():
        has_its_weight = any(is_from(each, package) for each in module.parameters(recurse=False))
        if has_its_weight or (is_from(module, package) and _holds_codes(module)):
            return _message(module, library)
    return None


def of_any_library(module: torch.nn.Module) -> str | None:
    """Only a guess, for a model that has failed already: many such layers export and convert."""
    owner = forward_owner(module).__module__
    package = owner if owner.startswith("transformers.integrations.") else owner.partition(".")[0]
    if package in (*_CONVERTED, "transformers") or not _holds_codes(module):
        return None
    return _message(module, package, hedge="If that is the cause: ")


def _holds_codes(module: torch.nn.Module) -> bool:
    """Bytes or packed words, beside the floats that scale them."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    codes = [each for each in tensors if each.dtype != torch.bool and each.dim() > 1]
    is_narrow = any(each.itemsize == 1 or each.dtype in (torch.int16, torch.int32) for each in codes)
    return is_narrow and any(each.is_floating_point() and each.itemsize > 1 for each in tensors)


def _message(module: torch.nn.Module, library: str, hedge: str = "") -> str:
    way_out = hedge + _WAY_OUT[0].lower() + _WAY_OUT[1:] if hedge else _WAY_OUT
    return (
        f"{type(module).__name__} is a quantized layer from {library} that trtparity does not know. {way_out}"
    )
