"""Runs a file from `trtparity build` with TensorRT's own runtime. PyTorch only holds the GPU's memory.

python -m examples.run_engine model.engine    runs it on random inputs, at the largest shapes
"""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch

# An engine loads only in the flavour and the version of TensorRT that built it.
trt = importlib.import_module("tensorrt_rtx" if importlib.util.find_spec("tensorrt_rtx") else "tensorrt")

DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    **{name: getattr(torch, name.lower()) for name in ("BOOL", "UINT8", "INT8", "INT32", "INT64")},
}


class Engine:
    def __init__(self, serialized: bytes) -> None:
        self.runtime = trt.Runtime(trt.Logger(trt.Logger.WARNING))
        self.engine = self.runtime.deserialize_cuda_engine(serialized)
        if self.engine is None:
            raise RuntimeError("the engine was built for another GPU, or by another TensorRT")
        self.context = self.engine.create_execution_context()
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.dtypes = {name: DTYPES[self.engine.get_tensor_dtype(name).name] for name in names}
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]

    def __call__(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Takes and returns tensors by the names that `trtparity build` printed."""
        tensors = {name: inputs[name].to("cuda", self.dtypes[name]).contiguous() for name in self.inputs}
        for name, tensor in tensors.items():
            if not self.context.set_input_shape(name, tuple(tensor.shape)):
                raise ValueError(f"the engine takes no {name} of shape {tuple(tensor.shape)}")
        for name in self.outputs:
            shape = tuple(self.context.get_tensor_shape(name))
            tensors[name] = torch.empty(shape, dtype=self.dtypes[name], device="cuda")
        for name, tensor in tensors.items():
            self.context.set_tensor_address(name, tensor.data_ptr())
        stream = torch.cuda.current_stream()
        if not self.context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError("the engine did not run; see TensorRT's log")
        stream.synchronize()
        return {name: tensors[name] for name in self.outputs}

    def largest_shape(self, name: str) -> tuple[int, ...]:
        shape = tuple(self.engine.get_tensor_shape(name))
        return tuple(self.engine.get_tensor_profile_shape(name, 0)[2]) if -1 in shape else shape


if __name__ == "__main__":
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit(f"This needs a CUDA device, and an engine's file.\n\n{__doc__}")
    engine = Engine(Path(sys.argv[1]).read_bytes())
    for name, output in engine(
        **{name: torch.rand(engine.largest_shape(name)) for name in engine.inputs}
    ).items():
        print(f"{name}: {output.dtype} {tuple(output.shape)}")
