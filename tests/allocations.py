"""Measures the tensors that ops make, which unlike a process's memory is the same on every machine."""

from collections import Counter

import torch
from torch.utils import _pytree as pytree

from trtparity.graph.dispatch import EagerMode


class Largest(Counter):
    """The most elements of a new tensor, by dtype, and the names of the ops that ran."""

    def __init__(self):
        super().__init__()
        self.ops = set()


class largest_tensors(EagerMode):
    def __enter__(self):
        super().__enter__()
        self._largest = Largest()
        return self._largest

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self._largest.ops.add(op.__name__.partition(".")[0])
        if not any(each.alias_info for each in op._schema.returns):
            for each in filter(torch.is_tensor, pytree.tree_leaves(result)):
                self._largest[each.dtype] = max(self._largest[each.dtype], each.numel())
        return result
