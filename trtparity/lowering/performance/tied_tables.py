"""A table that is both an embedding and the last layer's weight is stored once.

The builder shares the two, unless it has to pad an odd number of rows for the matmul.
No value changes if the two are one constant in one layout, and the padding is cut from each product again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import packet
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten

EMBEDDING = aten.embedding.default


def share_tied_tables(graph: Lowering) -> None:
    tables: dict[Any, list[Node]] = {}
    for node in filter(graph.constants.is_known, graph.gm.graph.find_nodes(op="get_attr")):
        value = graph.constants.stored(node)
        if type(value) in (Tensor, torch.nn.Parameter) and value.dim() == 2 and value.is_floating_point():
            tables.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), []).append(node)
    for (_, (rows, _), *_), names in tables.items():
        users = [user for each in names for user in each.users]
        lookups = [user for user in users if user.target is EMBEDDING and graph.may_rewrite(user)]
        products = [each for user in users for each in _products(user, names) if graph.may_rewrite(each)]
        if lookups and products and (rows % 2 or any(packet(each) is not aten.linear for each in products)):
            _share(graph, names[0], rows, lookups, products)


def _products(user: Any, names: list[Node]) -> list[Node]:
    """The layers that multiply by the table, through this user of it."""
    if user.target is aten.linear.default:
        return [user] if user.args[1] in names else []
    if user.target is aten.permute.default and list(user.args[1]) == [1, 0]:
        return [
            each for each in user.users if packet(each) in (aten.matmul, aten.mm) and each.args[1] is user
        ]
    return []


def _share(graph: Lowering, table: Node, rows: int, lookups: list[Node], products: list[Any]) -> None:
    def padded(table: Tensor) -> Tensor:
        return aten.constant_pad_nd(table, [0, 0, 0, 1]) if rows % 2 else table

    def padded_bias(bias: Tensor) -> Tensor:
        return aten.constant_pad_nd(bias.expand(*bias.shape[:-1], rows), [0, 1]) if rows % 2 else bias

    table = graph.emit(table.next, padded, table)
    for lookup in lookups:
        lookup.update_arg(0, table)
    for product in products:
        bias = [graph.emit(product, padded_bias, each) for each in product.args[2:] if each is not None]
        result = graph.call(product, aten.linear.default, product.args[0], table, *bias)
        graph.replace(
            product, graph.call(product, aten.slice.Tensor, result, -1, 0, rows) if rows % 2 else result
        )
