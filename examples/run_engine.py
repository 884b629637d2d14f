"""Runs a bare engine from `trtparity build` with TensorRT's own runtime. PyTorch only holds the memory.

python -m examples.run_engine model.engine    runs it on zeros, at each profile's usual shapes

A .pt2 from `trtparity build` needs none of this: `trtparity.load` gives a module.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch
from torch import Tensor

# An engine loads only in the flavour and the version of TensorRT that built it.
trt = importlib.import_module("tensorrt_rtx" if importlib.util.find_spec("tensorrt_rtx") else "tensorrt")

DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    **{name: getattr(torch, name.lower()) for name in ("BOOL", "UINT8", "INT8", "INT32", "INT64")},
}


class Output(trt.IOutputAllocator):
    """Gives an output its memory during the call, since its size may depend on the data."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.shape = dtype, torch.Size()

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        self.memory = torch.empty(size // self.dtype.itemsize + 1, dtype=self.dtype, device="cuda")
        return self.memory.data_ptr()

    def notify_shape(self, name: str, shape: tuple[int, ...]) -> None:
        self.shape = torch.Size(tuple(shape))

    def tensor(self) -> Tensor:
        return self.memory[: self.shape.numel()].view(self.shape)


class Engine:
    """Takes and returns tensors by the names that `trtparity build` printed.

    An input that has an `updated_` output is state, such as a KV cache or its position. The engine keeps it
    between calls: pass it once, or leave it out to start from zeros.
    """

    def __init__(self, serialized: bytes) -> None:
        self.runtime = trt.Runtime(trt.Logger(trt.Logger.WARNING))
        self.engine = engine = self.runtime.deserialize_cuda_engine(serialized)
        if engine is None:
            raise RuntimeError("the engine was built for another GPU, or by another TensorRT")
        self.context = engine.create_execution_context()
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.dtypes = {name: DTYPES[engine.get_tensor_dtype(name).name] for name in names}
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.state = {name: self.zeros(name) for name in self.inputs if f"updated_{name}" in names}

    def __call__(self, **inputs: Tensor | int) -> dict[str, Tensor]:
        given = self.state | inputs
        tensors = {name: self.placed(name, given[name]) for name in self.inputs}
        stream = torch.cuda.current_stream()
        self.context.set_optimization_profile_async(self.profile_for(tensors), stream.cuda_stream)
        for name, tensor in tensors.items():
            self.context.set_input_shape(name, tuple(tensor.shape))
            self.context.set_tensor_address(name, tensor.data_ptr())
        allocators = {}
        for name in self.outputs:
            shape = tuple(self.context.get_tensor_shape(name))
            if -1 in shape:
                allocators[name] = Output(self.dtypes[name])
                self.context.set_output_allocator(name, allocators[name])
                continue
            alias = name.startswith("updated_") and self.engine.get_aliased_input_tensor(name)
            tensors[name] = tensors[alias] if alias else torch.empty(shape, **self.kind_of(name))
            self.context.set_tensor_address(name, tensors[name].data_ptr())
        if not self.context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError("the engine did not run; see TensorRT's log")
        stream.synchronize()
        tensors |= {name: each.tensor() for name, each in allocators.items()}
        self.state = {name: tensors[f"updated_{name}"] for name in self.state}
        return {name: tensors[name] for name in self.outputs}

    def kind_of(self, name: str) -> dict:
        """TensorRT reads and writes a size in the CPU's memory."""
        is_on_gpu = self.engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
        return {"dtype": self.dtypes[name], "device": "cuda" if is_on_gpu else "cpu"}

    def placed(self, name: str, value: Tensor | int) -> Tensor:
        tensor = torch.as_tensor(value, **self.kind_of(name)).contiguous()
        return tensor.view(1) if tensor.dim() < len(self.engine.get_tensor_shape(name)) else tensor

    def limits(self, name: str, profile: int) -> list[tuple[int, ...]]:
        """The smallest, the usual and the largest shape; or value, for a size."""
        if self.engine.is_shape_inference_io(name):
            return [tuple(each) for each in self.engine.get_tensor_profile_values(profile, name)]
        shape = tuple(self.engine.get_tensor_shape(name))
        ends = self.engine.get_tensor_profile_shape(name, profile) if -1 in shape else [shape] * 3
        return [tuple(each) for each in ends]

    def profile_for(self, tensors: dict[str, Tensor]) -> int:
        def fits(name: str, profile: int) -> bool:
            is_size, (low, _, high) = self.engine.is_shape_inference_io(name), self.limits(name, profile)
            sizes = tensors[name].flatten().tolist() if is_size else tensors[name].shape
            return len(sizes) == len(low) and all(
                a <= n <= b for a, n, b in zip(low, sizes, high, strict=True)
            )

        for profile in range(self.engine.num_optimization_profiles):
            if all(fits(name, profile) for name in tensors):
                return profile
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"the engine takes no inputs of the shapes {shapes}")

    def zeros(self, name: str, profile: int = 0) -> Tensor:
        """Of the usual shape; for a size, its usual value."""
        usual = self.limits(name, profile)[1]
        make = torch.tensor if self.engine.is_shape_inference_io(name) else torch.zeros
        return make(usual, **self.kind_of(name))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit(f"This needs a CUDA device, and an engine's file.\n\n{__doc__}")
    engine = Engine(Path(sys.argv[1]).read_bytes())
    for profile in range(engine.engine.num_optimization_profiles):
        for name, output in engine(**{name: engine.zeros(name, profile) for name in engine.inputs}).items():
            print(f"profile {profile}, {name}: {output.dtype} {tuple(output.shape)}")
