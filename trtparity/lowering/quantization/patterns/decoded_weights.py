"""Weights that a model decodes with ordinary ops: a cast and a multiply, or dozens of bit operations.

Matching such ops would break with each release of a library. So the constant that meets the scale is
computed, and becomes a dequantize if its values are some format's codes and the result is the same.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.layers import factors
from trtparity.graph.nodes import value_of
from trtparity.graph.views import VIEWS
from trtparity.lowering.quantization.frontends.parameters import broadcast, per_tensor
from trtparity.lowering.quantization.patterns import recognition
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.driver import has_frontend
from trtparity.quant.blocks import in_blocks

aten = torch.ops.aten

_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_COMBINATIONS = (*_SCALINGS, aten.add.Tensor, aten.sub.Tensor, aten.cat.default)
_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)


def may_hold_codes(node: Node) -> bool:
    if node.op != "get_attr" or not isinstance(value := node.meta.get("val"), Tensor) or not value.dim():
        return False
    return value.dtype == torch.int32 or (value.itemsize == 1 and value.dtype != torch.bool)


def _is_float_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default and all(
        value_of(each).is_floating_point() and value_of(each).itemsize > 1 for each in (node, node.args[0])
    )


def _behind_casts(node: Any) -> Any:
    while node.target in VIEWS or _is_float_cast(node):
        node = node.args[0]
    return node


def recognise_decoded_weights(graph: Lowering) -> None:
    _Decoding(graph).narrow_all()


class _Decoding:
    def __init__(self, graph: Lowering) -> None:
        self._graph, self._value = graph, graph.constants.value
        self._stored: dict[Node, Node] = {}
        """For each constant that no frontend has a part in, the largest tensor that it is made from."""
        claimed: set[Node] = set()
        for node in filter(graph.constants.is_foldable, graph.gm.graph.nodes):
            inputs = node.all_input_nodes
            if has_frontend(node) or claimed.intersection(inputs):
                claimed.add(node)
            elif node.op == "get_attr" and isinstance(node.meta.get("val"), Tensor):
                self._stored[node] = node
            elif sources := [self._stored[each] for each in inputs if each in self._stored]:
                self._stored[node] = max(sources, key=lambda each: value_of(each).numel())

    def narrow_all(self) -> None:
        for node in list(self._stored):
            if self._is_decoded(node) and self._is_weight(node):
                self._narrow(node)

    def _is_decoded(self, node: Any) -> bool:
        if node not in self._stored or not may_hold_codes(self._stored[node]):
            return False
        return isinstance(node.meta.get("val"), Tensor) and value_of(node).numel() > 0

    def _is_weight(self, node: Node) -> bool:
        """Torch-TensorRT's converters want biases and the like as plain constants."""
        readers = [user for user in node.users if not self._graph.constants.is_known(user)]
        value = value_of(node)
        if not readers or not value.is_floating_point() or value.itemsize not in (2, 4) or value.dim() < 2:
            return False
        is_multiplied = any(node in factors(user) or user.target in _LOOKUPS for user in readers)
        return is_multiplied or _behind_casts(node).target in _SCALINGS

    def _narrow(self, node: Any) -> None:
        node = _behind_casts(node)
        if not self._is_decoded(node) or not node.users:
            return
        if node.target in _SCALINGS and self._narrow_product(node):
            return
        if node.target in _LOOKUPS and value_of(node.args[0]).shape == value_of(node).shape:  # reordered
            self._narrow(node.args[0])
        if node.target in _LOOKUPS:  # a codebook, which is looked up in the engine
            for index in node.all_input_nodes[1:]:
                self._narrow_elements(index)
        elif not self._narrow_elements(node) and node.target in _COMBINATIONS:
            for each in node.all_input_nodes:
                if node.target is aten.cat.default or value_of(each).shape == value_of(node).shape:
                    self._narrow(each)

    def _narrow_elements(self, node: Node) -> bool:
        if node.op == "get_attr" or not self._is_decoded(node) or not value_of(node).dim():
            return False
        values, stored = self._value(node), self._value(self._stored[node])
        flip = _flip_to_stored(values)
        if (codes := recognition.codes_of(flip(values), stored)) is None:
            return False
        dtype = values.dtype if values.is_floating_point() else torch.float32

        def decoded() -> Tensor:
            return flip(codes.times(per_tensor(1.0, values, dtype), dtype)).to(values.dtype)

        self._replace(node, self._graph.emit(node, decoded))
        return True

    def _narrow_product(self, node: Any) -> bool:
        """False if the node is no product of a weight's elements and a smaller factor."""
        elements, factor = node.args
        if node.target is aten.mul.Tensor and self._weight_in(factor) > self._weight_in(elements):
            elements, factor = factor, elements
        product = value_of(node)
        if not self._is_decoded(elements) or value_of(elements).shape != product.shape or not product.dim():
            return False
        values = self._value(elements)
        given = self._value(factor) if isinstance(factor, Node) else factor
        scale = broadcast(torch.as_tensor(given, device=values.device).to(product.dtype), values)
        is_repeated = scale.shape == values.shape
        scale = recognition.coarsest(scale) if is_repeated else scale
        in_order, grouping = values, None
        if scale.shape == values.shape:
            if (grouping := recognition.grouping_order(scale)) is None:
                return False
            scale, in_order = (
                recognition.coarsest(scale.index_select(*grouping)),
                values.index_select(*grouping),
            )
            if scale.shape == values.shape:
                return False

        flip, divide = _flip_to_stored(in_order), node.target is aten.div.Tensor
        stored = self._value(self._stored[elements])
        codes = recognition.codes_in_blocks(flip(in_order), stored, flip(scale).shape)

        def decoded(scale: Tensor, dtype: torch.dtype) -> Tensor:
            assert codes is not None
            weight = flip(codes.times(flip(scale), dtype, divide))
            return weight.index_select(grouping[0], grouping[1].argsort().int()) if grouping else weight

        if codes is None or not recognition.same_values(
            decoded(scale, product.dtype), node.target(values, given)
        ):
            if not is_repeated or grouping or values.dtype != product.dtype:
                return False
            self._keep_factor_small(node, elements, scale)
            return True

        stored_scale = value_of(self._stored[factor]).dtype if factor in self._stored else None
        if stored_scale in (torch.float8_e8m0fnu, torch.uint8, torch.int8) and "fp" in codes.format:
            scale = recognition.as_e8m0(scale)
        elif stored_scale == torch.float8_e4m3fn and (given.shape, given.dtype) == (scale.shape, scale.dtype):
            scale = self._narrowed(node, factor)  # NVFP4's scales are a narrow weight in their own right
        cast = next(iter(node.users))
        result = cast if len(node.users) == 1 and _is_float_cast(cast) and product.itemsize == 4 else node
        self._replace(result, self._graph.emit(node, decoded, scale, value_of(result).dtype))
        return True

    def _weight_in(self, operand: Any) -> int:
        return value_of(self._stored[operand]).numel() if operand in self._stored else 0

    def _narrowed(self, node: Node, operand: Node) -> Any:
        position = node.args.index(operand)
        self._narrow(operand)
        return node.args[position]

    def _keep_factor_small(self, node: Any, elements: Node, scale: Tensor) -> None:
        """Folded, a repeated scale would be as large as the float weight."""
        if not self._graph.constants.is_foldable(elements := self._narrowed(node, elements)):
            self._replace(node, self._graph.emit(node, in_blocks, node.target, elements, scale))

    def _replace(self, node: Node, narrow: Node) -> None:
        self._graph.replace(node, narrow)
        self._graph.constants.spread_from(narrow)


def _flip_to_stored(values: Tensor) -> Any:
    """A transposed matrix is narrowed as the model stores it, which needs no copy."""
    is_transposed = values.dim() == 2 and not values.is_contiguous() and values.t().is_contiguous()
    return torch.t if is_transposed else lambda tensor: tensor
