"""Work that PyTorch repeats for each program, to no effect. It is a third of a small compile."""

import functools
import typing

import torch
from torch._export import utils


def speed_up_export():
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    torch._ops.Callable = typing.Callable  # it caches an annotation that is evaluated 24,000 times
