"""Every node that a case may leave in PyTorch. `make conformance` also fails on an entry that none needs."""

import re
from typing import NamedTuple


class Row(NamedTuple):
    reason: str
    """A pattern in the reason that the report gives."""
    why: str
    ops: str = ""
    """Names without their overloads. Empty for any op."""


ROWS = [
    Row("TensorRT cannot compute on u?int(8|16)", "TensorRT only holds these types, or lacks them."),
    Row("TensorRT has no float64", "truncate_double=True converts them."),
    Row("TensorRT has no complex numbers", "Torch-TensorRT splits only some ops into real ones."),
    Row(
        "depends on data|cannot compute the dynamic size u", "TensorRT-RTX has no size that depends on data."
    ),
    Row("sorts at most 3840", "The limit of TensorRT's top-k layer.", "sort"),
    Row("stays in PyTorch takes this size", "An engine would hand it over as a vector."),
    Row(
        "no integer convolution|no pooling of int32",
        "TensorRT has these layers only for floats.",
        "avg_pool2d convolution max_pool2d max_pool3d",
    ),
    Row(
        "has no converter",
        "Rare in models, or without a layer in TensorRT.",
        """_batch_norm_with_update_functional _chunk_cat _histogramdd_bin_edges
        _histogramdd_from_bin_cts _histogramdd_from_bin_tensors _linalg_det _linalg_eigh _linalg_slogdet
        _linalg_solve_ex _linalg_svd _linear_cross_entropy_batch_chunked
        _linear_cross_entropy_batch_chunked_no_reduction _local_scalar_dense _safe_softmax
        _scaled_dot_product_flash_attention_for_cpu _unique2 _unsafe_masked_index
        _unsafe_masked_index_put_accumulate angle bincount
        block_diag cholesky_inverse cholesky_solve copysign digamma dist
        embedding_renorm erfc erfinv frexp gcd geqrf grid_sampler_3d hash_tensor histogram i0 igamma
        igammac index_reduce kthvalue lcm ldexp lgamma linalg_cholesky_ex linalg_eig
        linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lu
        linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_matrix_sqrth linalg_pinv
        linalg_polar linalg_qr linalg_solve_triangular lu_unpack masked_select
        median mode nanmedian nextafter nonzero_static ormqr polygamma put repeat_interleave
        segment_reduce special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0
        special_bessel_y1 special_chebyshev_polynomial_t special_chebyshev_polynomial_u
        special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_erfcx
        special_hermite_polynomial_h special_hermite_polynomial_he special_i0e special_i1 special_i1e
        special_laguerre_polynomial_l special_legendre_polynomial_p special_modified_bessel_i0
        special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
        special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
        special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
        special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
        special_spherical_bessel_j0 special_zeta triangular_solve unique_consecutive unique_dim""",
    ),
    Row(
        "converter gives only the op's first result|does not compute a result",
        "Only training uses the others.",
        """native_group_norm native_layer_norm""",
    ),
    Row(
        "converter (does not take|takes no|declines)|a number computed at run time",
        "Torch-TensorRT's validator declines these arguments.",
        """_to_copy avg_pool2d avg_pool3d convolution index max_pool3d sort std_mean""",
    ),
    Row(
        "its converter raised|the builder refused",
        "An empty tensor, or a dynamic channel axis.",
        """_cdist_forward _reshape_copy convolution dequantize flip gather ge index linear
        log10 log2 matmul nonzero repeat roll""",
    ),
]


def name_of(op):
    """`aten.add.Tensor` is `add`, and a function of Python's has its own name."""
    return re.search(r"(?:function |^\w+\.)(\w+)", op)[1]


def row_of(op, reason):
    row = next((each for each in ROWS if re.search(each.reason, reason)), None)
    return row if row and (not row.ops or name_of(op) in row.ops.split()) else None


def unused(results):
    refused = [pair for result in results for pair in result["refusals"]]
    needed = {(row_of(op, reason), name) for op, reason in refused for name in (name_of(op), "")}
    return [
        f"{row.reason!r} {op}" for row in ROWS for op in row.ops.split() or [""] if (row, op) not in needed
    ]
