"""What `check` found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from trtparity.graph.marks import Outcome

REPAIRED = "repaired by"
"""The start of the reason of a node that a repair made."""
OFFSETS_CANCEL = "a second matmul takes out the weight's zero points, and these inputs cancel in the two"
"""The reason of a first divergence that no converter is at fault for."""
WIDEST_SPREAD = 0.1
"""Outputs that rounding alone moves by more than this share cannot tell right from wrong."""


@dataclass(frozen=True)
class NodeReport:
    name: str
    op: str
    outcome: Outcome
    reason: str = ""
    source_op: str = ""
    """The model's own op, where a frontend or pass replaced it."""
    module: str = ""
    line: str = ""
    partition: str = ""
    """The engine that holds the node; empty in PyTorch."""
    layers: list[str] = field(default_factory=list)
    """The types of the TensorRT layers that it became."""
    error: float | None = None
    """The node's own error, as relative RMS. None where it was not compared on its own."""


@dataclass(frozen=True)
class LayerReport:
    """What feeds a matmul, a convolution or a residual add."""

    name: str
    op: str
    operands: list[str]
    quantization: Literal["native", "emulated", "weights only", "partial", "float"]
    advice: str = ""
    module: str = ""
    reads: list[str] = field(default_factory=list)
    """The types in which its kernel reads those operands. Empty where the plan is unknown."""


@dataclass(frozen=True)
class Kernel:
    """A kernel in the builder's plan."""

    name: str
    kind: str
    reads: list[str]
    """The types of its inputs and constants."""
    writes: list[str]
    bytes_moved: int | None
    """Each of those tensors, counted once. A scatter or a gather counts the rows that it touches."""
    nodes: list[str] = field(default_factory=list)
    partition: str = ""
    multiply_adds: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    where: str
    rule: str
    """The condition that the values broke."""
    count: int = 0
    total: int = 0
    index: list[int] = field(default_factory=list)
    """The index of the worst element."""
    got: Any = None
    wanted: Any = None
    steps: float | None = None
    """The worst error in quantization steps, for quantized values."""
    input_shapes: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class Failure:
    """Something that kept a model from being compiled or run."""

    stage: Literal["export", "compile", "convert", "build", "run"]
    message: str
    node: str = ""
    partition: str = ""
    line: str = ""


@dataclass(frozen=True)
class Exemption:
    """Values that may differ from eager's, as at a rounding tie, with all that is computed from them."""

    reason: str
    count: int
    node: str
    op: str
    module: str = ""
    line: str = ""


@dataclass(frozen=True)
class Run:
    """One set of inputs, from the model's input to its output."""

    input_shapes: list[list[int]]
    error: float
    """The worst output's RMS distance from eager's, over eager's RMS. NaN if only one of them has a NaN."""
    spread: float | None = None
    """The same for eager against itself under rounding noise; measured only where the error needs it."""

    @property
    def hides_outputs(self) -> bool:
        """Whether a run without a difference still says nothing of its outputs."""
        return not self.error <= WIDEST_SPREAD or (self.spread or 0) > WIDEST_SPREAD


@dataclass(frozen=True)
class Binding:
    """An input or an output of the engine that `build` gives."""

    name: str
    role: Literal["input", "output"]
    dtype: str
    shape: list[int]
    """A dynamic size is -1."""
    smallest: list[int] = field(default_factory=list)
    largest: list[int] = field(default_factory=list)
    """The min and max shape of a dynamic input, or the min and max value of a shape tensor."""
    alias: str = ""
    """The binding that must have the same memory: a cache's output for its input, and the reverse."""


@dataclass(frozen=True)
class Profile:
    """An optimization profile, and the builder's plan for its opt shapes."""

    shapes: dict[str, list[list[int]]]
    """The min, opt and max shape of each dynamic input."""
    kernels: list[Kernel] = field(default_factory=list)
    bytes_moved: int | None = None
    multiply_adds: dict[str, int] = field(default_factory=dict)


@dataclass
class Findings:
    """The fields of a `Report`."""

    runner: Literal["engine", "reference"]
    engines: int = 0
    engine_bytes: int = 0
    nodes: list[NodeReport] = field(default_factory=list)
    layers: list[LayerReport] = field(default_factory=list)
    first_divergence: NodeReport | None = None
    differences: list[Difference] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    constants: dict[str, int] = field(default_factory=dict)
    """How many elements the networks' constant layers hold, by TensorRT's name for their type."""
    versions: dict[str, str] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    """The builder's plan. It is empty, and the next two are None, where this TensorRT does not give it."""
    bytes_moved: int | None = None
    activation_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)
    """What is wrong although the model matches eager, such as an overflow, and the way out."""
    exemptions: list[Exemption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was not checked, such as a size that was skipped or capped."""
    gpu: str = ""
    """The compute capability that the engines were built for."""
    bindings: list[Binding] = field(default_factory=list)
    """Filled by `build` alone."""
    first_overflow: NodeReport | None = None
    """The first node whose result left its dtype's range. Its `reason` says how far, and what to do."""
    multiply_adds: dict[str, int] = field(default_factory=dict)
    """The work of the matmuls, convolutions and attentions, by the type that their kernels compute in."""
    float_bytes_moved: int | None = None
    """With `against_float`, this and the next two are those of the same model without quantization."""
    float_multiply_adds: dict[str, int] = field(default_factory=dict)
    float_engine_bytes: int | None = None
    profiles: list[Profile] = field(default_factory=list)
    compared: Literal["outputs", "nodes", "nothing"] = "nothing"
    """What was compared with eager: only "nodes" if rounding or an overflow hid the outputs of any run."""
    untested_nodes: int = 0
    """How many nodes in the engines a plain compile could not try on the evaluator by itself."""
    time_against_float: float | None = None
    """With `against_float`: an estimate from both plans, as a share of the float model's time."""

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        return self.engines > 0 and not self.differences and not self.failures
