"""From 2.14 on, Torch-TensorRT turns the buffers that a model writes into inputs and hidden outputs."""

from __future__ import annotations

from torch.fx import GraphModule


def among_the_outputs(compiled: GraphModule) -> list[str]:
    """The buffers whose new values the compiled module computes, as its last outputs."""
    return list(getattr(compiled, "meta", {}).get("_copyback_mutation_buffers", ()))
