"""FBGEMM's MX4 ops have no fake kernels, so a prepared model calls trtparity's own in their place.

Registering fake kernels instead would change the whole process, and a saved program would need them too.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtparity._host.patching import replaced
from trtparity.quant import DEQUANTIZE_MX4, QUANTIZE_MX4
from trtparity.quant.mx4 import EVEN, STOCHASTIC, as_fbgemm

_UTILS_MODULE = "fbgemm_gpu.quantize_utils"


def _quantize_mx(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    names = ("scale_bits", "elem_ebits", "elem_mbits", "elem_max_norm", "mx_group_size", "rounding_mode")
    given = dict(zip(names, args, strict=False), **kwargs)
    mode = given.get("rounding_mode")
    return as_fbgemm(QUANTIZE_MX4, input, given["mx_group_size"], EVEN if mode is None else int(mode))


def _dequantize_mx(input: torch.Tensor, mx_group_size: int) -> torch.Tensor:
    return as_fbgemm(DEQUANTIZE_MX4, input, mx_group_size)


class _SwappingOps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None)
        swaps: dict[Any, Any] = {"fbgemm::quantize_mx": _quantize_mx, "fbgemm::dequantize_mx": _dequantize_mx}
        return swaps.get(name, func)(*args, **kwargs or {})


def _swapped_function(original: Callable[..., Any], op: Callable[..., Any]) -> Callable[..., Any]:
    """`fp32_to_mx4` and `mx4_to_fp32` reach no op on the CPU. Only MX4 without random rounding is swapped."""

    def swapped(data: torch.Tensor, group: int, **options: Any) -> Any:
        modes = [int(options["rounding_mode"])] if op is QUANTIZE_MX4 else []
        is_random = options.get("stochastic_casting") or STOCHASTIC in modes
        if is_random or (options["ebits"], options["mbits"]) != (2, 1):
            return original(data, group, **options)
        return as_fbgemm(op, data, group, *modes)

    return swapped


def _call_with_swapped_ops(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _SwappingOps(), ExitStack() as stack:
        for name, op in (("py_quantize_mx4", QUANTIZE_MX4), ("py_dequantize_mx4", DEQUANTIZE_MX4)):
            if original := getattr(utils := sys.modules.get(_UTILS_MODULE), name, None):
                stack.enter_context(replaced(utils, name, _swapped_function(original, op)))
        return type(module)._call_impl(module, *args, **kwargs)


def is_named_in(message: str) -> bool:
    return re.search(r"fbgemm\W+(de)?quantize_mx", message) is not None


def swap_ops_during_forward(model: torch.nn.Module) -> None:
    """Any code of the user's own may call FBGEMM, once it is imported."""
    has_own_code = any(
        not type(each).__module__.startswith(("torch.", "trtparity.")) for each in model.modules()
    )
    if _UTILS_MODULE in sys.modules and has_own_code:
        # Not a pair of hooks: when an export raises, PyTorch skips the second.
        vars(model)["_call_impl"] = functools.partial(_call_with_swapped_ops, model)
