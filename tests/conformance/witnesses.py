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
    # attention.py
    "zero_fully_masked_rows": Witness(lambda x: attend(x, x, x, x > 2), HEAD),
    "attention_in_float32": Witness(lambda x: attend(x, x, x, x.float() * -1e9), HEAD.half()),
    "attention_as_matmuls": Witness(lambda x: attend(x, x, x[..., :1]), HEAD, falls_back=True),
    "explicit_causal_mask": Witness(
        lambda x: functional.scaled_dot_product_attention(x[:, :, :1], x, x, is_causal=True),
        SQUARE[None, None].float(),
    ),
    # casts.py
    "drop_copy_without_dtype": Witness(lambda x: torch.ops.aten._to_copy(x + 1), ODD, falls_back=True),
    "convert_element_type_as_cast": Witness(lambda x: x.var(0), SQUARE.half(), dynamic=True, falls_back=True),
    "dequantize_fp8": Witness(lambda x: x.half() * 2, HALVES.to(torch.float8_e4m3fn)),
    "quantize_to_uint8": Witness(lambda x: (x * 100).to(torch.uint8), HALVES, falls_back=True),
    "broadcast_copy": Witness(lambda x: x.clone().copy_(x[0]), SQUARE),
    # convolution.py
    "refuse_integer_convolution": Witness(
        lambda x: functional.conv1d(x[None] + 1, x[None]), SQUARE, "no integer convolution"
    ),
    "conv_transpose1d_as_2d": Witness(lambda x: functional.conv_transpose1d(x, x), HALVES[None, None]),
    "conv_transpose_in_float32": Witness(
        lambda x: functional.conv_transpose2d(x, KERNEL), SQUARE[None, None].bfloat16()
    ),
    "append_output_padding": Witness(
        lambda x: functional.conv_transpose2d(x[None], HEAD, None, 2, 0, 1), NINE.float(), dynamic=True
    ),
    "dilate_transposed_weight": Witness(
        lambda x: functional.conv_transpose2d(x, HEAD, stride=2, dilation=2), HEAD + 1, falls_back=True
    ),
    # creation.py
    "arange_from_zero": Witness(lambda x: torch.arange(x.shape[0] - 1, -1, -1) + x, ODD, dynamic=True),
    "full_as_expand": Witness(lambda x: torch.full_like(x, x.shape[0]), ODD, dynamic=True),
    "empty_as_zeros": Witness(
        lambda x: x.new_empty(x.shape[0], 1).scatter(1, x[:, None] * 0, 2), ODD, dynamic=True, falls_back=True
    ),
    # indexing.py
    "normalize_negative_indices": Witness(lambda x: x[[1, 2], [-1, -2]], NINE),
    "select_as_gather": Witness(lambda x: x[-1], ODD, dynamic=True),
    "clamp_slice_bounds": Witness(lambda x: x[-5::2] + 1, ODD),
    "slice_as_gather": Witness(lambda x: (x[:, None] * x)[-2:], ODD, dynamic=True),
    "embedding_bag_as_gather": Witness(
        lambda x: functional.embedding_bag(x, WEIGHT, padding_idx=1), SQUARE, falls_back=True
    ),
    # matmul.py
    "addmm_in_float32": Witness(
        lambda x: torch.addmm(x, x, x, alpha=0.125), torch.full((2, 2), 200.0).half()
    ),
    "addmm_without_addend": Witness(lambda x: torch.addmm(x / 0, x, x, beta=0), SQUARE.float()),
    "addmm_without_product": Witness(lambda x: torch.addmm(x, x / 0, x, alpha=0), SQUARE.float()),
    "integer_matmul_as_sum": Witness(lambda x: (x + 2**40) @ x, SQUARE),
    "bilinear_as_matmul": Witness(
        lambda x: functional.bilinear(x, x, HEAD[0]), SQUARE.float(), falls_back=True
    ),
    # norms.py
    "decompose_batch_norm": Witness(
        lambda x: functional.batch_norm(x, None, None, training=True),
        torch.tensor([[10.0], [20], [30], [40]]),
    ),
    "norm_in_float32": Witness(
        lambda x: functional.batch_norm(x, *STATISTICS, eps=1e-8), torch.tensor([[0.0], [1]]).half()
    ),
    "decompose_group_norm": Witness(lambda x: functional.group_norm(x[None], 1), NINE.float(), dynamic=True),
    "unsqueeze_group_norm": Witness(lambda x: functional.group_norm(x, 1), HALVES[None]),
    "unsqueeze_softmax": Witness(lambda x: x.softmax(0), HALVES),
    "stable_log_softmax": Witness(lambda x: x.log_softmax(1), torch.tensor([[0.0, 200.0]])),
    # pointwise/bitwise.py
    "bitwise_as_arithmetic": Witness(lambda x: x ^ 6, ODD, falls_back=True),
    "shift_as_arithmetic": Witness(lambda x: x << 2, ODD, falls_back=True),
    # pointwise/float_division.py
    "exact_float_remainder": Witness(lambda x: x % 0.1, torch.tensor([1.0, 1000.0])),
    "scalar_remainder": Witness(lambda x: 7.5 % x, torch.tensor([2.0, -4.0]), falls_back=True),
    "exact_floor_divide": Witness(lambda x: x // 0.1, torch.tensor([1.0, 2.0])),
    "trunc_divide_floats": Witness(
        lambda x: x.div(x / 4, rounding_mode="trunc"), torch.tensor([2.0**-13]).half()
    ),
    # pointwise/functions.py
    "softplus_with_threshold": Witness(lambda x: functional.softplus(x, threshold=1), HALVES),
    "sign_of_bools": Witness(lambda x: (x > 1).sign(), ODD),
    "glu_in_float32": Witness(lambda x: functional.glu(x) * 4096, torch.tensor([4096.0, -18.0]).half()),
    "decompose_atan2": Witness(
        lambda x: x[:, None].atan2(x), torch.tensor([-0.0, 0.0, -2.0, 1e-8, torch.inf, -torch.inf, torch.nan])
    ),
    "pow_as_sqrt": Witness(lambda x: x**0.5, torch.tensor([-torch.inf, 4.0])),
    # pointwise/half_precision.py
    "scalar_op_in_float32": Witness(lambda x: x / 1e5, torch.tensor([60000.0, 30000.0]).half()),
    "where_in_float32": Witness(lambda x: torch.where(x > 1, x, -x), HALVES.bfloat16(), fixed_in=(2, 14)),
    "scale_by_0d_in_float32": Witness(lambda x: x.half() / x.sum(), torch.tensor([40000, 40000])),
    "trunc_in_float32": Witness(lambda x: x.trunc(), HALVES.bfloat16()),
    # pointwise/integers.py
    "where_in_int64": Witness(lambda x: torch.where(x > 0, x, -x), torch.tensor([2**40 + 7, -3])),
    "skip_integer_rounding": Witness(lambda x: x.floor(), ODD),
    "isinf_in_float32": Witness(lambda x: x.isinf(), ODD),
    "trunc_divide_integers": Witness(
        lambda x: (x % 1009, x.fmod(1009), x.div(1009, rounding_mode="trunc")),
        torch.tensor([-(2**55) - 3, 5]),
    ),
    # pointwise/promotion.py
    "compute_int8_in_int32": Witness(lambda x: x + 100, BYTES),
    "promote_operands": Witness(lambda x: (x * 0.5, x / 3), ODD),
    "compare_in_int32": Witness(lambda x: x > 5, PIXELS),
    "promote_before_alpha": Witness(lambda x: x.sub(x, alpha=2**33), ODD),
    "keep_empty_result": Witness(lambda x: x + 1, torch.ones(0, 2)),
    "widen_large_scalars": Witness(lambda x: (x + 2**40, x.clamp(0, 2**33), x.float() * 2**33), ODD),
    # pooling.py
    "refuse_integer_pooling": Witness(
        lambda x: functional.max_pool2d(x[None, None], 2), SQUARE, "no pooling"
    ),
    "adaptive_avg_pool_as_gather": Witness(
        lambda x: functional.adaptive_avg_pool1d(x, 5), torch.arange(8.0)[None]
    ),
    "pad_before_avg_pool": Witness(
        lambda x: functional.avg_pool2d(x, 2, ceil_mode=True), NINE[None, None].float(), falls_back=True
    ),
    "pad_before_max_pool": Witness(
        lambda x: functional.max_pool2d(x, 2, ceil_mode=True), -NINE[None, None].float(), falls_back=True
    ),
    "unsqueeze_pooling": Witness(lambda x: functional.max_pool2d(x, 2), NINE[None].float()),
    "max_pool_as_gather": Witness(
        lambda x: functional.adaptive_max_pool2d(x, 2), NINE[None].float(), falls_back=True
    ),
    # reductions.py
    "max_min_with_indices": Witness(lambda x: x.max(1), SQUARE, falls_back=True),
    "argmin_as_argmax": Witness(lambda x: x.argmin(1), torch.tensor([[1.0, torch.nan]])),
    "normalize_argmax_axis": Witness(lambda x: x.argmax(-1), HALVES),
    "reduce_in_float32": Witness(lambda x: x.argmax(1), PIXELS),
    "promote_reduction": Witness(lambda x: x.mean(1, dtype=torch.float32), SQUARE),
    "any_as_sum": Witness(lambda x: (x[:, 2:] > x[:, :0]).any(1), SQUARE),
    "decompose_cdist": Witness(lambda x: torch.cdist(x, x), SQUARE.float(), dynamic=True, falls_back=True),
    # resize.py
    "resize_as_gather": Witness(
        lambda x: functional.interpolate(x[:, None], size=x.shape[0] + 2), NINE.float(), dynamic=True
    ),
    "resize_with_antialiasing": Witness(
        lambda x: functional.interpolate(x, (2, 2), mode="bilinear", antialias=True),
        NINE[None, None].float(),
        falls_back=True,
    ),
    # scatter/elements.py
    "scatter_reduce_as_comparisons": Witness(
        lambda x: torch.zeros(4).scatter_add(0, x, torch.ones_like(x).float()).cumsum(0), IDS, dynamic=True
    ),
    "lengthen_scatter_destination": Witness(lambda x: x[:2].scatter(0, x % 2, 7), IDS),
    "fit_scatter_source": Witness(lambda x: x.scatter(0, x[:1], 2**40), ODD),
    # scatter/index_put.py
    "flatten_index_put": Witness(lambda x: x.index_put([x[:1, :2] - 1], x[2]), NINE),
    "index_put_as_scatter_add": Witness(lambda x: x.index_add(0, x, x), IDS, falls_back=True),
    "index_put_as_where": Witness(lambda x: x.index_put([x > 1], HALVES[0]), HALVES, falls_back=True),
    # scatter/slices.py
    "write_out_of_place": Witness(lambda x: x.slice_scatter(x[:, :, :2] + 1, 2, 0, 2) - x, CACHE),
    "slice_scatter_as_scatter": Witness(lambda x: x.slice_scatter(x[:1] + 1, 0, 2, 2**63 - 1), ODD),
    "index_copy_as_scatter": Witness(lambda x: x.index_copy(-1, x[0] % 2, x + 1), SQUARE),
    "cast_slice_scatter_source": Witness(lambda x: torch.slice_scatter(x.float(), x[1:], 0, 0, 2), ODD),
    # shared.py
    "decompose_op": Witness(
        lambda x: (x.hypot(x), x.all(), functional.glu(x.repeat(2), 0)), HALVES, dynamic=True, falls_back=True
    ),
    "unsqueeze_0d_operands": Witness(lambda x: x.sum().amax(0), HALVES),
    "cast_bools_to_float": Witness(lambda x: (x > 1).amax(), ODD),
    "compute_in_int64": Witness(lambda x: (-x, x.amax()), torch.tensor([2**24 + 1, 3], dtype=torch.int32)),
    "write_int8_in_int32": Witness(lambda x: functional.pad(x, (1, 1), value=2), BYTES),
    "unsqueeze_bias": Witness(
        lambda x: [
            each.reshape(2, 4, 2, 4).transpose(1, 2)
            for each in torch.addmm(WEIGHT[0], x, WEIGHT).reshape(2, 4, 24).split(8, 2)
        ],
        torch.eye(8),
    ),
    "refuse_random_numbers": Witness(lambda x: x + torch.randn(3), HALVES, "no random numbers"),
    # sorting.py
    "top_k_with_dynamic_k": Witness(lambda x: (-x).sort(), ODD, dynamic=True, falls_back=True),
    "unsqueeze_top_k": Witness(lambda x: x.sort()[0] + 1, HALVES),
    "stable_sort": Witness(lambda x: x.sort(stable=True, descending=True), IDS, falls_back=True),
    "searchsorted_as_comparisons": Witness(lambda x: torch.bucketize(x, HALVES), HALVES, falls_back=True),
    "decompose_repeat_interleave": Witness(
        lambda x: x.repeat_interleave(x, output_size=9), ODD, falls_back=True
    ),
    "histc_as_comparisons": Witness(lambda x: x.histc(2, 0, 2), HALVES, falls_back=True),
    # views.py
    "split_as_slices": Witness(lambda x: x.repeat(2).split([x.shape[0]] * 2), IDS, dynamic=True),
    "cat_without_empty_vectors": Witness(lambda x: torch.cat([x, ODD[:0]]), SQUARE, falls_back=True),
    "promote_cat_constants": Witness(lambda x: torch.cat([x, PIXELS[0]]), HALVES),
    "pad_with_large_integer": Witness(lambda x: functional.pad(x, (1, 0), value=2**24 + 1), ODD),
    "expand_only_unit_axes": Witness(
        lambda x: (x[0] + IDS[:2]).expand((x.shape[0] + 20) // 10) + 1, ODD, dynamic=True
    ),
    "wrap_roll_shifts": Witness(lambda x: x.roll(-4), ODD),
    "repeat_as_expand": Witness(lambda x: HALVES.repeat(x.shape[0], 2) + x[:, None], ODD, dynamic=True),
    "diagonal_as_gather": Witness(
        lambda x: x.diagonal(0, 1, 2), HEAD[0].repeat(2, 1, 1), dynamic=True, falls_back=True
    ),
    "broadcast_in_dim_as_expand": Witness(
        lambda x: x.var(1, keepdim=True), SQUARE.float(), dynamic=True, falls_back=True
    ),
    "view_copy_as_view": Witness(lambda x: torch.permute_copy(x, [1, 0]), SQUARE, falls_back=True),
    "squeeze_static_axes": Witness(lambda x: x.squeeze(), PIXELS.int(), falls_back=True),
    # strided_views.py
    "copy_strided_as_clone": Witness(
        lambda x: x.t().index_fill(0, torch.tensor([1]), 9), SQUARE, falls_back=True
    ),
    "as_strided_in_storage_order": Witness(lambda x: x.t().as_strided([2], [1]), SQUARE),
    "as_strided_scatter_as_scatter": Witness(lambda x: (x + 1).fill_diagonal_(0), SQUARE, falls_back=True),
}
