"""For each built-in repair, the smallest model that Torch-TensorRT alone gets wrong."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional


class Witness(NamedTuple):
    model: Callable
    input: torch.Tensor
    refusal: str = ""
    """Part of the reason, for a repair that keeps its node in PyTorch."""
    fixed_in: tuple[int, int] | None = None
    """The first Torch-TensorRT without the fault."""


ODD = torch.tensor([1, 3, 5])
SQUARE = torch.tensor([[1, 2], [3, 4]])
BYTES = torch.tensor([100, -3, 7], dtype=torch.int8)
PIXELS = torch.tensor([[200, 3, 7]], dtype=torch.uint8)
HALVES = torch.tensor([0.5, 1.5, 2.5])
KERNEL = torch.ones(1, 1, 2, 2, dtype=torch.bfloat16)

WITNESSES = {
    # promotion.py
    "promote_operands": Witness(lambda x: (x * 0.5, x / 3), ODD),
    "promote_reduction": Witness(lambda x: x.mean(1, dtype=torch.float32), SQUARE),
    "cast_source": Witness(lambda x: torch.slice_scatter(x.float(), x[1:], 0, 0, 2), ODD),
    "promote_constant_parts": Witness(lambda x: torch.cat([x, PIXELS[0]]), HALVES),
    # wide_integers.py
    "select_in_int64": Witness(lambda x: torch.where(x > 0, x, -x), torch.tensor([2**40 + 7, -3])),
    "widen_numbers": Witness(lambda x: (x + 2**40, x.clamp(0, 2**33), x.float() * 2**33), ODD),
    "compute_in_int64": Witness(lambda x: (-x, x.amax()), torch.tensor([2**24 + 1, 3], dtype=torch.int32)),
    "skip_rounding": Witness(lambda x: x.floor(), ODD),
    "look_for_infinity_in_floats": Witness(lambda x: x.isinf(), ODD),
    "divide_without_overflow": Witness(
        lambda x: (x % 1009, x.fmod(1009), x.div(1009, rounding_mode="trunc")),
        torch.tensor([-(2**55) - 3, 5]),
    ),
    # narrow_integers.py
    "compare_in_int32": Witness(lambda x: x > 5, PIXELS),
    "compute_int8_in_int32": Witness(lambda x: x + 100, BYTES),
    "write_int8_in_int32": Witness(lambda x: functional.pad(x, (1, 1), value=2), BYTES),
    "search_in_float32": Witness(lambda x: x.argmax(1), PIXELS),
    # integer_layers.py
    "refuse_integer_product": Witness(lambda x: (x + 1) @ x, SQUARE, "integer matrices"),
    "refuse_integer_pooling": Witness(lambda x: functional.max_pool2d(x[None, None], 2), SQUARE, "pools no"),
    # half_precision.py
    "scale_in_float32": Witness(lambda x: x / 1e5, torch.tensor([60000.0, 30000.0]).half()),
    "select_in_float32": Witness(lambda x: torch.where(x > 1, x, -x), HALVES.bfloat16(), fixed_in=(2, 14)),
    # transposed_convolution.py
    "convolve_in_two_dimensions": Witness(lambda x: functional.conv_transpose1d(x, x), HALVES[None, None]),
    "convolve_in_float32": Witness(
        lambda x: functional.conv_transpose2d(x, KERNEL), SQUARE[None, None].bfloat16()
    ),
}
