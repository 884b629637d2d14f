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
    dynamic: bool = False
    """The input's first axis is."""
    falls_back: bool = False
    """Stock is right, but runs the op in PyTorch."""

    @property
    def dynamic_shapes(self):
        return ({0: torch.export.Dim("rows", min=2, max=8)},) if self.dynamic else None


ODD = torch.tensor([1, 3, 5])
SQUARE = torch.tensor([[1, 2], [3, 4]])
BYTES = torch.tensor([100, -3, 7], dtype=torch.int8)
PIXELS = torch.tensor([[200, 3, 7]], dtype=torch.uint8)
HALVES = torch.tensor([0.5, 1.5, 2.5])
KERNEL = torch.ones(1, 1, 2, 2, dtype=torch.bfloat16)

NINE = torch.arange(1, 10).reshape(3, 3)
CACHE = torch.zeros(1, 1, 6, 1)
IDS = torch.tensor([0, 1, 1, 3])
WEIGHT = torch.arange(192.0).reshape(8, 24)
HEAD = SQUARE[None, None].float()
STATISTICS = tuple(torch.tensor([each]).half() for each in (0, 0, 1, 0))
"""A batch norm's mean, variance, weight and bias."""
attend = functional.scaled_dot_product_attention

WITNESSES = {
    # promotion.py
    "promote_operands": Witness(lambda x: (x * 0.5, x / 3), ODD),
    "promote_reduction": Witness(lambda x: x.mean(1, dtype=torch.float32), SQUARE),
    "cast_source": Witness(lambda x: torch.slice_scatter(x.float(), x[1:], 0, 0, 2), ODD),
    "promote_constant_parts": Witness(lambda x: torch.cat([x, PIXELS[0]]), HALVES),
    "scale_by_alpha_first": Witness(lambda x: x.sub(x, alpha=2**33), ODD),
    "order_bools_as_numbers": Witness(lambda x: (x > 1).amax(), ODD),
    # wide_integers.py
    "pad_with_zeros_and_shift": Witness(lambda x: functional.pad(x, (1, 0), value=2**24 + 1), ODD),
    "fill_by_broadcasting": Witness(lambda x: torch.full_like(x, x.shape[0]), ODD, dynamic=True),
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
    "dequantize_fp8": Witness(lambda x: x.half() * 2, HALVES.to(torch.float8_e4m3fn)),
    "quantize_to_uint8": Witness(lambda x: (x * 100).to(torch.uint8), HALVES, falls_back=True),
    # integer_layers.py
    "multiply_and_sum": Witness(lambda x: (x + 2**40) @ x, SQUARE),
    "refuse_integer_convolution": Witness(
        lambda x: functional.conv1d(x[None] + 1, x[None]), SQUARE, "convolves no"
    ),
    "refuse_integer_pooling": Witness(lambda x: functional.max_pool2d(x[None, None], 2), SQUARE, "pools no"),
    # half_precision.py
    "scale_in_float32": Witness(lambda x: x / 1e5, torch.tensor([60000.0, 30000.0]).half()),
    "select_in_float32": Witness(lambda x: torch.where(x > 1, x, -x), HALVES.bfloat16(), fixed_in=(2, 14)),
    "scale_by_a_tensor_in_float32": Witness(lambda x: x.half() / x.sum(), torch.tensor([40000, 40000])),
    "scale_a_product_in_float32": Witness(
        lambda x: torch.addmm(x, x, x, alpha=0.125), torch.full((2, 2), 200.0).half()
    ),
    "truncate_in_float32": Witness(lambda x: x.trunc(), HALVES.bfloat16()),
    "gate_in_float32": Witness(lambda x: functional.glu(x) * 4096, torch.tensor([4096.0, -18.0]).half()),
    # transposed_convolution.py
    "convolve_in_two_dimensions": Witness(lambda x: functional.conv_transpose1d(x, x), HALVES[None, None]),
    "convolve_in_float32": Witness(
        lambda x: functional.conv_transpose2d(x, KERNEL), SQUARE[None, None].bfloat16()
    ),
    # pooling.py
    "pool_a_batch_of_one": Witness(lambda x: functional.max_pool2d(x, 2), NINE[None].float()),
    "average_uneven_windows": Witness(
        lambda x: functional.adaptive_avg_pool1d(x, 5), torch.arange(8.0)[None]
    ),
    # activations.py
    "apply_the_threshold": Witness(lambda x: functional.softplus(x, threshold=1), HALVES),
    # causal_attention.py
    "mask_from_the_first_key": Witness(
        lambda x: functional.scaled_dot_product_attention(x[:, :, :1], x, x, is_causal=True),
        SQUARE[None, None].float(),
    ),
    "average_over_padding": Witness(
        lambda x: functional.avg_pool2d(x, 2, ceil_mode=True), NINE[None, None].float(), falls_back=True
    ),
    "take_the_maximum_over_padding": Witness(
        lambda x: functional.max_pool2d(x, 2, ceil_mode=True), -NINE[None, None].float(), falls_back=True
    ),
    # attention.py
    "zero_rows_that_see_no_key": Witness(lambda x: attend(x, x, x, x > 2), HEAD),
    "attend_in_float32": Witness(lambda x: attend(x, x, x, x.float() * -1e9), HEAD.half()),
    "attend_by_matmuls": Witness(lambda x: attend(x, x, x[..., :1]), HEAD, falls_back=True),
    # dynamic_sizes.py
    "split_into_slices": Witness(lambda x: x.repeat(2).split([x.shape[0]] * 2), IDS, dynamic=True),
    "repeat_by_broadcasting": Witness(lambda x: HALVES.repeat(x.shape[0], 2) + x[:, None], ODD, dynamic=True),
    "gather_the_diagonal": Witness(
        lambda x: x.diagonal(0, 1, 2), HEAD[0].repeat(2, 1, 1), dynamic=True, falls_back=True
    ),
    "broadcast_by_expanding": Witness(
        lambda x: x.var(1, keepdim=True), SQUARE.float(), dynamic=True, falls_back=True
    ),
    "count_from_zero": Witness(lambda x: torch.arange(x.shape[0] - 1, -1, -1) + x, ODD, dynamic=True),
    "measure_all_pairs": Witness(lambda x: torch.cdist(x, x), SQUARE.float(), dynamic=True, falls_back=True),
    # resizing.py
    "resize_with_antialiasing": Witness(
        lambda x: functional.interpolate(x, (2, 2), mode="bilinear", antialias=True),
        NINE[None, None].float(),
        falls_back=True,
    ),
    "resize_by_gathering": Witness(
        lambda x: functional.interpolate(x[:, None], size=x.shape[0] + 2), NINE.float(), dynamic=True
    ),
    # indexing.py
    "count_indices_from_the_start": Witness(lambda x: x[[1, 2], [-1, -2]], NINE),
    "select_from_the_start": Witness(lambda x: x[-1], ODD, dynamic=True),
    "slice_by_position": Witness(lambda x: (x[:, None] * x)[-2:], ODD, dynamic=True),
    "read_strides_in_storage_order": Witness(lambda x: x.t().as_strided([2], [1]), SQUARE),
    # writes.py
    "write_strides_in_storage_order": Witness(lambda x: (x + 1).fill_diagonal_(0), SQUARE, falls_back=True),
    "write_out_of_place": Witness(lambda x: x.slice_scatter(x[:, :, :2] + 1, 2, 0, 2) - x, CACHE),
    "write_slice_by_position": Witness(lambda x: x.slice_scatter(x[:1] + 1, 0, 2, 2**63 - 1), ODD),
    "copy_by_scattering": Witness(lambda x: x.index_copy(-1, x[0] % 2, x + 1), SQUARE),
    "scatter_in_the_shape_of_the_index": Witness(lambda x: x.scatter(0, x[:1], 2**40), ODD),
    "put_rows": Witness(lambda x: x.index_put([x[:1, :2] - 1], x[2]), NINE),
    # shapes.py
    "count_what_may_be_empty": Witness(lambda x: (x[:, 2:] > x[:, :0]).any(1), SQUARE),
    "give_0d_tensors_an_axis": Witness(lambda x: x.sum().amax(0), HALVES),
    "sort_a_vector_as_a_row": Witness(lambda x: x.sort()[0] + 1, HALVES),
    "take_the_softmax_of_a_row": Witness(lambda x: x.softmax(0), HALVES),
    "normalize_groups_of_one_position": Witness(lambda x: functional.group_norm(x, 1), HALVES[None]),
    "pass_on_what_is_empty": Witness(lambda x: x + 1, torch.ones(0, 2)),
    "broadcast_a_copy": Witness(lambda x: x.clone().copy_(x[0]), SQUARE),
    "give_the_bias_every_axis": Witness(
        lambda x: [
            each.reshape(2, 4, 2, 4).transpose(1, 2)
            for each in torch.addmm(WEIGHT[0], x, WEIGHT).reshape(2, 4, 24).split(8, 2)
        ],
        torch.eye(8),
    ),
    "refuse_random_numbers": Witness(lambda x: x + torch.randn(3), HALVES, "no random numbers"),
    # accumulation.py
    "scatter_by_comparing": Witness(
        lambda x: torch.zeros(4).scatter_add(0, x, torch.ones_like(x).float()).cumsum(0), IDS, dynamic=True
    ),
    "add_rows": Witness(lambda x: x.index_add(0, x, x), IDS, falls_back=True),
    "fill_by_mask": Witness(lambda x: x.index_put([x > 1], HALVES[0]), HALVES, falls_back=True),
    # normalization.py
    "normalize_each_channel": Witness(
        lambda x: functional.batch_norm(x, None, None, training=True),
        torch.tensor([[10.0], [20], [30], [40]]),
    ),
    "normalize_in_float32": Witness(
        lambda x: functional.batch_norm(x, *STATISTICS, eps=1e-8), torch.tensor([[0.0], [1]]).half()
    ),
    "normalize_each_group": Witness(lambda x: functional.group_norm(x[None], 1), NINE.float(), dynamic=True),
    # bags.py
    "reduce_each_bag": Witness(
        lambda x: functional.embedding_bag(x, WEIGHT, padding_idx=1), SQUARE, falls_back=True
    ),
    # bitwise.py
    "combine_bits_by_arithmetic": Witness(lambda x: x ^ 6, ODD, falls_back=True),
    "shift_by_powers_of_two": Witness(lambda x: x << 2, ODD, falls_back=True),
    # maxima.py
    "gather_each_window": Witness(
        lambda x: functional.adaptive_max_pool2d(x, 2), NINE[None].float(), falls_back=True
    ),
    # ordering.py
    "pick_with_its_index": Witness(lambda x: x.max(1), SQUARE, falls_back=True),
    "find_the_largest_negative": Witness(lambda x: x.argmin(1), torch.tensor([[1.0, torch.nan]])),
    "search_along_axis_0": Witness(lambda x: x.argmax(-1), HALVES),
    "sort_ties_by_index": Witness(lambda x: x.sort(stable=True, descending=True), IDS, falls_back=True),
    "search_by_counting": Witness(lambda x: torch.bucketize(x, HALVES), HALVES, falls_back=True),
    "repeat_by_searching": Witness(lambda x: x.repeat_interleave(x, output_size=9), ODD, falls_back=True),
    "sort_a_dynamic_count": Witness(lambda x: (-x).sort(), ODD, dynamic=True, falls_back=True),
    "count_by_comparing": Witness(lambda x: x.histc(2, 0, 2), HALVES, falls_back=True),
    # formulas.py
    "compute_by_formula": Witness(
        lambda x: (x.hypot(x), x.all(), functional.glu(x.repeat(2), 0)), HALVES, dynamic=True, falls_back=True
    ),
    # missing_ops.py
    "view_without_copying": Witness(lambda x: torch.permute_copy(x, [1, 0]), SQUARE, falls_back=True),
    "squeeze_each_axis": Witness(lambda x: x.squeeze(), PIXELS.int(), falls_back=True),
    "fill_with_zeros": Witness(
        lambda x: x.new_empty(x.shape[0], 1).scatter(1, x[:, None] * 0, 2), ODD, dynamic=True, falls_back=True
    ),
    "cast_by_copying": Witness(lambda x: x.var(0), SQUARE.half(), dynamic=True, falls_back=True),
    "multiply_one_side_first": Witness(
        lambda x: functional.bilinear(x, x, HEAD[0]), SQUARE.float(), falls_back=True
    ),
    "copy_without_a_cast": Witness(lambda x: torch.ops.aten._to_copy(x + 1), ODD, falls_back=True),
    "join_without_empty_vectors": Witness(lambda x: torch.cat([x, ODD[:0]]), SQUARE, falls_back=True),
    "log_softmax_from_the_maximum": Witness(lambda x: x.log_softmax(1), torch.tensor([[0.0, 200.0]])),
}
