"""Compares one engine with eager directly, so that no rule of `check` can forgive a fault."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support import build


@torch.no_grad()
def assert_one_engine(model, *calls, exact=False, tolerance=None, **options):
    """The first call's arguments are the examples. Returns the engine's partition."""
    module, partition = build(model, calls[0], **options)
    tolerance = 0 if exact else tolerance
    for args in calls:
        got, wanted = tree_leaves(module(*args)), tree_leaves(model(*args))
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    return partition
