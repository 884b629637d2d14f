"""Helpers for tests that look at a network or at exact values, beyond what `assert_parity` reports."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import trtparity
from trtparity import plugin
from trtparity._host.builder import targets
from trtparity._host.engines import offline, running
from trtparity._host.loading import host
from trtparity._host.patches.devices import keeping_tensors_on_the_cpu
from trtparity.checking.explain.outcomes import layer_type


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def export(model, args, dynamic_shapes=None):
    if isinstance(model, torch.export.ExportedProgram):
        return model
    module = model if isinstance(model, torch.nn.Module) else Function(model)
    return torch.export.export(module, tuple(args), dynamic_shapes=dynamic_shapes)


def runs_engines():
    target = targets.current()
    return target.device is not None and running.obstacle(target) is None


def build(model, args, *, dynamic_shapes=None, exact_rounding=False, **settings):
    """Compiles wholly into one engine, and returns the module and that engine's partition.

    The module takes CPU tensors. It runs the engine where a GPU can, and the evaluator elsewhere.
    """
    program = export(model, args, dynamic_shapes)
    settings = {"min_block_size": 1, "require_full_compilation": True, **settings}
    on_gpu = runs_engines()
    with (
        trtparity.enabled(
            exact_rounding=exact_rounding, prefer=(plugin.current_options() or plugin.Options()).prefer
        ),
        offline.building_partitions(keep_engines=on_gpu) as partitions,
        keeping_tensors_on_the_cpu(),
    ):
        module = host().dynamo.compile(program, arg_inputs=list(args), **settings)
    (partition,) = partitions
    if on_gpu:
        partition.forward = lambda *inputs: partition.on_gpu(inputs)
    return module, partition


def layers(partition):
    """How many layers of each type the network has."""
    return Counter(layer_type(partition.network.get_layer(i)) for i in range(partition.network.num_layers))


def assert_identical(model, args, **options):
    """The compiled model returns eager's very values; -0 counts as 0. Returns the engine's partition."""
    module, partition = build(model, args, **options)
    eager = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    with torch.no_grad():
        got, wanted = tree_leaves(module(*args)), tree_leaves(eager(*args))  # 2.15 returns them flat
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    return partition


def outcomes(report, op):
    """The outcomes of the nodes whose op's name contains `op`."""
    return {node.outcome for node in report.nodes if op in node.op}
