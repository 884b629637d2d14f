"""Builds small real networks for the evaluator's tests."""

import importlib
import importlib.util

import torch

from trtparity import reference

trt = importlib.import_module("tensorrt_rtx" if importlib.util.find_spec("tensorrt_rtx") else "tensorrt")

LOGGER = trt.Logger(trt.Logger.INTERNAL_ERROR)
TRT_DTYPES = {
    torch.float32: trt.float32,
    torch.float16: trt.float16,
    torch.bfloat16: trt.bfloat16,
    torch.float8_e4m3fn: trt.fp8,
    torch.float8_e8m0fnu: getattr(trt, "e8m0", None),
    torch.int8: trt.int8,
    torch.uint8: trt.uint8,
    torch.int32: trt.int32,
    torch.int64: trt.int64,
    torch.bool: trt.bool,
}


def new_network():
    return trt.Builder(LOGGER).create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


class Net:
    """A network and the values of its inputs. `net.cast(...)` is the output of `add_cast(...)`."""

    def __init__(self, notes=None):
        self.network = new_network()
        self.notes = notes
        self.inputs = {}
        self.alive = []  # TensorRT borrows weights

    def __getattr__(self, name):
        def add(*args, **attributes):
            layer = getattr(self.network, f"add_{name}")(*args)
            for slot, tensor in attributes.pop("inputs", {}).items():
                layer.set_input(slot, tensor)
            for attribute, value in attributes.items():
                setattr(layer, attribute, value)
            outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
            return outputs[0] if len(outputs) == 1 else outputs

        return add

    def input(self, value, shape=None):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = value
        return self.network.add_input(name, TRT_DTYPES[value.dtype], shape or tuple(value.shape))

    def weights(self, value, dtype=None, count=None):
        self.alive.append(value := value.contiguous())
        dtype = TRT_DTYPES[value.dtype] if dtype is None else dtype
        return trt.Weights(dtype, value.data_ptr(), value.numel() if count is None else count)

    def const(self, value):
        value = torch.as_tensor(value)
        return self.constant(tuple(value.shape), self.weights(value))

    def binary(self, op, a, b):
        return self.elementwise(a, b, getattr(trt.ElementWiseOperation, op))

    def evaluator(self, *outputs):
        for output in outputs:
            self.network.mark_output(output)
        return reference.Evaluator(self.network, self.notes)

    def run(self, *outputs, tap=None):
        results = self.evaluator(*outputs).run(self.inputs, tap)
        values = [results[output.name] for output in outputs]
        return values[0] if len(values) == 1 else values


def assert_same(got, wanted):
    """Equal in dtype, shape and every value."""
    assert got.dtype == wanted.dtype
    if got.is_floating_point():
        got, wanted = got.float(), wanted.float()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def masked_attention(net, operands, masking, mask):
    """`masking` names a causal kind, or is "bool" or "float" for `mask` as a tensor."""
    causal = getattr(trt.CausalMaskKind, masking, trt.CausalMaskKind.NONE)
    inputs = map(net.input, operands)
    attention = net.network.add_attention_v2(*inputs, trt.AttentionNormalizationOp.SOFTMAX, causal)
    if masking in ("bool", "float"):
        attention.mask = net.input(mask)
    return attention
