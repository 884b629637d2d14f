"""Keeps a constant in the partition of the op that reads it.

The global partitioner puts a constant into any engine, and an engine cannot return narrow codes.
"""

from __future__ import annotations

from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def patch(ops: Container[Any]) -> AbstractContextManager[None]:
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
