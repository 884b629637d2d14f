"""The kernels that the builder planned for an engine: from its log, or from the inspector on a GPU.

Neither format is a stable API, so a plan that does not parse in full is discarded.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

# The builder's name for a type -> our name, and the bits of an element.
_TYPES = {
    **dict.fromkeys(("Float", "FP32"), ("float32", 32)),
    **dict.fromkeys(("Half", "FP16"), ("float16", 16)),
    **dict.fromkeys(("BFloat16", "BF16"), ("bfloat16", 16)),
    **dict.fromkeys(("FP4E2M1", "FP4"), ("fp4", 4)),
    **dict.fromkeys(("FP8UE8M0", "E8M0"), ("e8m0", 8)),
    **{name: (name.lower(), 8) for name in ("Bool", "BOOL", "FP8", "Int8", "UInt8")},
    **{f"{name}{bits}": (f"int{bits}", bits) for name in ("Int", "INT") for bits in (4, 32, 64)},
}
_BITS = dict(_TYPES.values())
_ON_THE_CPU = {"signal", "wait", "shape_call", "NoOp"}
_HEAD = re.compile(r"Name: (?P<Name>.*?), LayerType: (?P<LayerType>\w+).*?(?:Metadata: (?P<Metadata>.*))?$")
_PART = re.compile(r"(Inputs|Constants|Outputs): \[ (\{.*?\})\]")
_STORED = re.compile(r"(Weights|Bias): (\{.*?\})")
_TENSOR = re.compile(r"Name: (.*?), (?:Location: \w+, )?Dimensions: \[([-\d,]*)\].*?Datatype: ([^,}]+)")
_PARTS = ("Inputs", "Constants", "Outputs")


class Operand(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    """A dynamic size is -1."""

    @property
    def bits(self) -> int:
        return _BITS[self.type]


class PlannedKernel(NamedTuple):
    name: str
    kind: str
    inputs: list[Operand]
    constants: list[Operand]
    outputs: list[Operand]
    layers: list[int]
    """The indices of the network's layers that this kernel computes, wholly or in part."""
    profile: int = 0

    @property
    def tensors(self) -> list[Operand]:
        return [*self.inputs, *self.constants, *self.outputs]

    @property
    def multiplies(self) -> bool:
        """False for the generated kernels that only prepare a layer's operands or scale its result."""
        is_generated = self.kind in ("kgen", "runtime_function", "Reformat")
        return not is_generated or "_mha" in self.name or self._sums_products_of_codes

    @property
    def _sums_products_of_codes(self) -> bool:
        """The builder ends a long name with "Etc". A kernel that expands codes writes as many floats."""
        codes = [math.prod(each.shape) for each in self.constants if each.type in ("int4", "int8")]
        is_smaller = all(abs(math.prod(each.shape)) < max(codes, default=0) for each in self.outputs)
        return is_smaller and ("MulSum" in self.name or "Etc_" in self.name)


class KernelPlan(NamedTuple):
    kernels: list[PlannedKernel]
    activation_bytes: int | None


def label_layers(network: Any) -> None:
    """The builder hands a layer's metadata on to each kernel that is made from it."""
    for index in range(network.num_layers):
        network.get_layer(index).metadata = f"<{index}>"


def from_log(messages: Sequence[str]) -> KernelPlan | None:
    text = next((each for each in messages if each.startswith("Layers:")), "")
    memory = re.findall(r"^Total Activation Memory: (\d+)", "\n".join(messages), re.MULTILINE)
    lines = (line for line in text.split("\n") if line.startswith("Name: "))
    return _plan(map(_as_the_inspector_has_it, lines), max(map(int, memory), default=None))


def _as_the_inspector_has_it(line: str) -> dict[str, Any]:
    head: Any = _HEAD.match(line)
    layer = {**head.groupdict(""), **{name: json.loads(text) for name, text in _STORED.findall(line)}}
    for part, text in _PART.findall(line):
        layer[part] = [
            {"Name": name, "Dimensions": json.loads(f"[{sizes}]"), "Datatype": type}
            for name, sizes, type in _TENSOR.findall(text)
        ]
    if sum(len(layer.get(part, ())) for part in _PARTS) != line.count("{ Name: "):
        raise ValueError(f"a tensor is missed in {line}")
    return layer


def from_inspector(information: str, activation_bytes: int) -> KernelPlan | None:
    return _plan(json.loads(information)["Layers"], activation_bytes)


def _plan(layers: Iterable[Any], activation_bytes: int | None) -> KernelPlan | None:
    try:
        kernels = _by_profile([_kernel(layer) for layer in layers if layer["LayerType"] not in _ON_THE_CPU])
    except (AttributeError, LookupError, TypeError, ValueError):  # another wording, or only names
        return None
    return KernelPlan(kernels, activation_bytes) if kernels else None


def _by_profile(kernels: list[PlannedKernel]) -> list[PlannedKernel]:
    """Past the first profile, names at the edge of a fused region end in its number. The others do not."""
    regions = [next(iter(re.findall(r"_myl(\d+)_\d+$", each.name)), each.name) for each in kernels]
    tags = (re.search(r"\[profile (\d+)\]", str(each)) for each in kernels)
    profiles = {region: int(tag[1]) for region, tag in zip(regions, tags, strict=True) if tag}
    return [
        each._replace(profile=profiles.get(region, 0)) for each, region in zip(kernels, regions, strict=True)
    ]


def _kernel(layer: dict[str, Any]) -> PlannedKernel:
    inputs, constants, outputs = ([_operand(each) for each in layer.get(part, ())] for part in _PARTS)
    for name in ("Weights", "Bias"):  # standard TensorRT lists a convolution's apart
        if layer.get(name, {}).get("Count"):
            constants.append(Operand(name, _TYPES[layer[name]["Type"]][0], (layer[name]["Count"],)))
    indices = sorted({int(each) for each in re.findall(r"<(\d+)>", layer.get("Metadata", ""))})
    return PlannedKernel(layer["Name"], layer["LayerType"], inputs, constants, outputs, indices)


def _operand(tensor: dict[str, Any]) -> Operand:
    words = (tensor.get("Datatype") or tensor["Format/Datatype"]).split()
    types = [_TYPES[word][0] for word in words if word in _TYPES]
    return Operand(tensor["Name"], types[0], tuple(tensor["Dimensions"]))
