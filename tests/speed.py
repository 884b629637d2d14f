"""Work that PyTorch repeats for each program, to no effect. It is almost half of a small compile."""

import functools
import gc
import logging
from collections import defaultdict

import torch
from torch._export import utils
from torch.export import exported_program


def speed_up_export():
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    utils._check_valid_to_preserve = functools.cache(utils._check_valid_to_preserve)
    torch._ops.Callable = defaultdict(lambda: object)  # an annotation that is evaluated 24,000 times
    # Each export overrides hundreds of ops for every kind of device that PyTorch knows.
    for keys in (
        exported_program._AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE,
        exported_program._BACKEND_KEYS_TO_OVERRIDE,
    ):
        keys[:] = [key for key in keys if key.name.endswith(("CPU", "CUDA", "Meta"))]
    # pytest gives each named logger a handler, and PyTorch then prints each graph for it.
    torch._logging._internal.trace_log = logging.Logger("unused")
    gc.set_threshold(100_000)
