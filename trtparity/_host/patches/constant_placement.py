"""Keeps a constant in the partition of the op that reads it.

The global partitioner puts a constant into any engine, and an engine cannot return narrow codes.
The fast one puts each node into the first engine that can compute it, which would then expand the weights
of all later engines, and return them as floats.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.fx import GraphModule, Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity.graph.constants import Constants
from trtparity.graph.nodes import dtype_of, schema


@contextmanager
def patch(ops: Container[Any]) -> Iterator[None]:
    with _in_the_global_partitioner(ops), _in_the_fast_partitioner():
        yield


def _in_the_fast_partitioner() -> AbstractContextManager[None]:
    partitioner_class = upstream("dynamo.partitioning._adjacency_partitioner:TRTPartitioner")
    stock_removal = partitioner_class.remove_small_acc_subgraphs

    def remove_small_acc_subgraphs(partitioner: Any, subgraphs: list[Any]) -> Any:
        places = {node: at for at, each in enumerate(subgraphs) for node in each.nodes}
        for node in reversed(_computed_from_constants(partitioner.module)):
            own = places[node]
            first_read = min((places.get(user, own) for user in node.users), default=own)
            if first_read != own and subgraphs[own].is_acc and subgraphs[first_read].is_acc:
                subgraphs[own].nodes.remove(node)
                subgraphs[first_read].nodes.append(node)
                places[node] = first_read
        return stock_removal(partitioner, subgraphs)

    return replaced(partitioner_class, "remove_small_acc_subgraphs", remove_small_acc_subgraphs)


def _computed_from_constants(gm: GraphModule) -> list[Node]:
    """Folding has left only such tensors as a weight's dequantize and its views."""
    known = filter(Constants.of(gm).is_known, gm.graph.nodes)
    return [node for node in known if schema(node) and dtype_of(node)]


def _in_the_global_partitioner(ops: Container[Any]) -> AbstractContextManager[None]:
    partitioner_class = upstream("dynamo.partitioning._global_partitioner:TRTPartitioner")
    stock_proposal = upstream("dynamo.partitioning._global_partitioner:TRTPartitioner.propose_partitions")

    def propose_partitions(partitioner: Any) -> Any:
        partitions = stock_proposal(partitioner)
        homes = {node: partition for partition in partitions for node in partition.nodes}
        gm = partitioner.graph_module
        for node in gm.graph.find_nodes(op="get_attr"):
            readers = [homes.get(user) for user in node.users if user.target in ops]
            if readers and homes.get(node) is not readers[0]:
                if node in homes:
                    homes[node].remove_node(node)
                if readers[0] is not None:
                    readers[0].add_node(node)
            if readers and readers[0] is None and node.target.startswith("_frozen_param"):
                # Some releases delete attributes with that prefix, also those that PyTorch still reads.
                setattr(gm, f"kept{node.target}", getattr(gm, node.target))
                node.target = f"kept{node.target}"
        return partitions

    return replaced(partitioner_class, "propose_partitions", propose_partitions)
