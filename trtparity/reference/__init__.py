"""Evaluates a TensorRT network definition on the CPU.

It shows what a network means, not what a GPU's kernels do.
"""

from . import layers as layers  # registers the built-in layers
from .errors import EvaluationError, UnknownLayerError
from .evaluator import Evaluator
from .registry import layer
from .reuse import reusing_runs
from .shapes_only import ShapesOnly
from .steps import TapInLoops
from .weights import Notes, recording

__all__ = [
    "EvaluationError",
    "Evaluator",
    "Notes",
    "ShapesOnly",
    "TapInLoops",
    "UnknownLayerError",
    "layer",
    "recording",
    "reusing_runs",
]
