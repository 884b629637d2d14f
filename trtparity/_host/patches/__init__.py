"""Every change to Torch-TensorRT and to PyTorch, with one file and one wrapper for each thing changed.

A file's `patch` is a context that undoes itself. No two change the same thing, so their order is free.
"""

from trtparity._host.patches import (
    axis_ranges,
    binding_facts,
    builder_config,
    call_function,
    complex_numbers,
    cuda_graphs,
    dynamic_shape_support,
    exporter,
    fake_tensor_updater,
    held_back_nodes,
    interpret_module,
    lift_mutated_buffers,
    mutable_module,
    post_lowering,
    pre_export_lowering,
    refit_error,
    refit_weight_map,
    run_decompositions,
    run_node,
    size_comparisons,
    tracer,
    transformer_encoder,
    view_decomposition,
)

SELF_CONTAINED = (
    tracer.patch,
    mutable_module.patch,
    size_comparisons.patch,
    transformer_encoder.patch,
    pre_export_lowering.patch,
    run_decompositions.patch,
    view_decomposition.patch,
    lift_mutated_buffers.patch,
    post_lowering.patch,
    fake_tensor_updater.patch,
    complex_numbers.patch,
    dynamic_shape_support.patch,
    held_back_nodes.patch,
    axis_ranges.patch,
    interpret_module.patch,
    binding_facts.patch,
    run_node.patch,
    call_function.patch,
    builder_config.patch,
    refit_weight_map.patch,
    refit_error.patch,
    exporter.patch,
    cuda_graphs.patch,
)
"""The patches that take no arguments. `plugin.py` lists those that need the lowering or the converters."""
