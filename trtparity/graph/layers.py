"""Matmuls, convolutions and attention, before decomposition and after it."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from torch.fx import Node

from trtparity.graph.marks import READS_NARROW
from trtparity.graph.nodes import argument, arguments_of, schema


class _Op(NamedTuple):
    kind: Literal["matmul", "convolution", "attention"]
    factors: tuple[str, ...]


_CONVOLUTIONS = [
    *("convolution", "_convolution"),
    *(f"conv{transposed}{rank}d" for transposed in ("", "_transpose") for rank in (1, 2, 3)),
]
_ATTENTIONS = [
    *("scaled_dot_product_attention", "_scaled_dot_product_attention_math"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_fused_attention_overrideable"),
    *(f"_scaled_dot_product_{kernel}_attention" for kernel in ("cudnn", "efficient", "flash")),
]
# By name, since Torch-TensorRT defines some of these ops.
_OPS = {
    "aten::addmm": _Op("matmul", ("mat1", "mat2")),
    "aten::bmm": _Op("matmul", ("self", "mat2")),
    "aten::dot": _Op("matmul", ("self", "tensor")),
    "aten::linear": _Op("matmul", ("input", "weight")),
    "aten::matmul": _Op("matmul", ("self", "other")),
    "aten::mm": _Op("matmul", ("self", "mat2")),
    "aten::mv": _Op("matmul", ("self", "vec")),
    "trtparity::attend": _Op("attention", ("query", "key", "value")),
    "tensorrt::conv_asym_pad": _Op("convolution", ("x", "weight")),
    **{f"aten::{name}": _Op("convolution", ("input", "weight")) for name in _CONVOLUTIONS},
    **{f"aten::{name}": _Op("attention", ("query", "key", "value")) for name in _ATTENTIONS},
}


def is_sum_of_products(node: Node) -> bool:
    """The products of a matmul that lowering has spelt so."""
    return READS_NARROW in node.meta and schema(node).name == "aten::mul"


def _op(node: Node) -> _Op | None:
    if is_sum_of_products(node):
        return _Op("matmul", ("self", "other"))
    return _OPS.get(schema(node).name) if schema(node) else None


def layer_kind(node: Node) -> str | None:
    """One of "matmul", "convolution" and "attention"; None for any other node."""
    return op.kind if (op := _op(node)) else None


def is_layer_op(name: str) -> bool:
    """For a name such as "aten.addmm"."""
    return name.replace(".", "::") in _OPS


def is_convolution(node: Node) -> bool:
    return layer_kind(node) == "convolution"


def factor_names(node: Node) -> tuple[str, ...]:
    """The arguments that a layer multiplies; none for any other node."""
    return op.factors if (op := _op(node)) else ()


def factors(node: Node) -> list[Any]:
    return [argument(node, name) for name in factor_names(node)]


def is_transposed_convolution(node: Node) -> bool:
    """Only these take an `output_padding`; the general op has a switch beside it."""
    given = arguments_of(node) if is_convolution(node) else {}
    return "output_padding" in given and bool(given.get("transposed", True))
