"""Work that PyTorch repeats for each program, to no effect. It is a third of a small compile."""

import functools
import logging
from collections import defaultdict

import torch
from torch._export import utils


def speed_up_export():
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    torch._ops.Callable = defaultdict(lambda: object)  # an annotation that is evaluated 24,000 times
    # pytest gives each named logger a handler, and PyTorch then prints each graph for it.
    torch._logging._internal.trace_log = logging.Logger("unused")
