"""Makes an engine with no code around it test the conditions on its inputs' sizes, in assertion layers."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from typing import Any

import torch

from trtparity._host.assumptions.condition_source import in_words
from trtparity.converters.net import Net, Tensor

_OPERATIONS: dict[Any, str] = {ast.Add: "SUM", ast.Sub: "SUB", ast.Mult: "PROD", ast.FloorDiv: "FLOOR_DIV"}
_OPERATIONS |= {ast.And: "AND", ast.Or: "OR"}
_FUNCTIONS = {"min": "MIN", "max": "MAX"}
_COMPARISONS = {ast.Eq: "EQUAL", ast.Lt: "LESS", ast.Gt: "GREATER"}
_NEGATED = {ast.NotEq: "EQUAL", ast.GtE: "LESS", ast.LtE: "GREATER"}


def add_assertion(ctx: Any, condition: str, inputs: Mapping[int, Tensor]) -> None:
    """`inputs` are the network's, by their index among the arguments."""
    net = Net(ctx, f"size condition {ctx.net.num_layers}")
    words = in_words(condition, {at: tensor.name for at, tensor in inputs.items()})

    def combined(operation: str, parts: list[ast.expr]) -> Tensor:
        return functools.reduce(functools.partial(net.binary, operation), map(layers, parts))

    def layers(part: ast.expr) -> Tensor:
        match part:
            case ast.Constant(value=bool(truth)):
                return net.scalar(truth, torch.bool, 1)
            case ast.Constant(value=int(number)):
                return net.scalar(number, torch.int64, 1)
            case ast.Subscript(value=ast.Name(), slice=ast.Constant(value=int(at))):
                return net.cast(net.reshape(inputs[at], [1]), torch.int64)
            case ast.Subscript(
                value=ast.Attribute(value=ast.Subscript(slice=ast.Constant(value=int(at)))),
                slice=ast.Constant(value=int(axis)),
            ):
                return net.size(inputs[at], axis)
            case ast.UnaryOp(op=ast.Not()):
                return net.unary("NOT", layers(part.operand))
            case ast.UnaryOp(op=ast.USub()):
                return net.binary("PROD", layers(part.operand), -1)
            case ast.BinOp(op=ast.Mod()):
                left, right = layers(part.left), layers(part.right)
                quotient = net.binary("FLOOR_DIV", left, right)
                return net.binary("SUB", left, net.binary("PROD", quotient, right))
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(power))) if power > 0:
                return combined("PROD", [part.left] * power)
            case ast.BinOp() if type(part.op) in _OPERATIONS:
                return combined(_OPERATIONS[type(part.op)], [part.left, part.right])
            case ast.BoolOp():
                return combined(_OPERATIONS[type(part.op)], part.values)
            case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
                return combined(_FUNCTIONS[name], part.args)
            case ast.Compare(ops=[sign]) if type(sign) in _COMPARISONS:
                return combined(_COMPARISONS[type(sign)], [part.left, *part.comparators])
            case ast.Compare(ops=[sign]) if type(sign) in _NEGATED:
                return net.unary("NOT", combined(_NEGATED[type(sign)], [part.left, *part.comparators]))
        raise ValueError(
            f"torch.export traced the model for {words}, which an engine alone cannot test; compare only "
            "whole numbers in the model, or save it as a .pt2 program"
        )

    holds = layers(ast.parse(condition, mode="eval").body)
    net.named(net.network.add_assertion(holds, f"the model was exported for {words}"), "assertion")
