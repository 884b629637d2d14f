"""Small language models with random weights, quantized and loaded as those on the Hugging Face Hub are."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import torch
import transformers
from torch import Tensor, nn

VOCABULARY = 64
"""Small, so that the embedding and the output layer, which checkpoints leave in floats, hardly count."""


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids, use_cache=False).logits


def language_model(hidden: int, layers: int = 1, dtype: torch.dtype = torch.bfloat16) -> Any:
    config = transformers.Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=hidden * 8 // 3 // 128 * 128,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=max(hidden // 192, 1),
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tokens(count: int) -> Tensor:
    return torch.randint(VOCABULARY, (1, count))


def _loaded(save: Callable[[str], object], **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):  # progress bars
        save(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def calibrate(model: nn.Module, example: Tensor, scheme: Any, **options: Any) -> None:
    """Gives `model` a compressed-tensors scheme, or the preset of that name, with scales from min and max."""
    from compressed_tensors import quantization as ct

    group = ct.preset_name_to_scheme(scheme, ["Linear"]) if isinstance(scheme, str) else scheme
    config = ct.QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"], **options)
    ct.apply_quantization_config(model, config, show_progress=False)
    layers = [each for each in model.modules() if hasattr(each, "quantization_scheme")]

    def observe(layer: Any, inputs: Any, output: Any) -> None:
        own = layer.quantization_scheme
        _set_scales(layer, "weight", layer.weight, own.weights)
        _set_scales(layer, "input", inputs[0], own.input_activations)
        _set_scales(layer, "output", output, own.output_activations)

    hooks = [each.register_forward_hook(observe) for each in layers if hasattr(each, "weight")]
    model.apply(ct.disable_quantization)
    with torch.no_grad():
        model(example)
    model.apply(ct.enable_quantization)
    for hook in hooks:
        hook.remove()
    for layer in layers:
        layer.quantization_status = ct.QuantizationStatus.FROZEN
        for name in {"q_scale", "k_scale", "v_scale"}.intersection(layer._parameters):
            getattr(layer, name).data.uniform_(0.002, 0.004)


def _set_scales(layer: Any, name: str, values: Tensor, args: Any) -> None:
    from compressed_tensors.quantization import utils

    if args is None or args.dynamic is True:
        return
    outer = getattr(layer, f"{name}_global_scale", None)
    if outer is not None:
        outer.data = utils.generate_gparam(values.min(), values.max())
    if args.dynamic:
        return
    shape = getattr(layer, f"{name}_scale").shape
    if args.block_structure:
        rows, columns = args.block_structure
        padded = utils.maybe_pad_tensor_for_block_quant(values, (rows, columns))
        values = padded.reshape(shape[0], rows, shape[1], columns).transpose(1, 2)
    low, high = values.reshape(*shape, -1).aminmax(dim=-1)
    for suffix, value in zip(
        ("scale", "zero_point"), utils.calculate_qparams(low, high, args, outer), strict=True
    ):
        parameter = getattr(layer, f"{name}_{suffix}")
        parameter.data = value.to(parameter.dtype)


def save_compressed_tensors(model: Any, folder: str, example: Tensor, scheme: Any, **options: Any) -> None:
    """The steps of llm-compressor's `oneshot` and `save_pretrained`, rounding to nearest. Changes `model`."""
    from compressed_tensors.compressors import ModelCompressor

    calibrate(model, example, scheme, **options)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def compressed_tensors(model: Any, scheme: Any, **options: Any) -> Any:
    return _loaded(
        lambda folder: save_compressed_tensors(copy.deepcopy(model), folder, tokens(32), scheme, **options)
    )


def bitsandbytes(model: Any, **options: Any) -> Any:
    config = transformers.BitsAndBytesConfig(**options)
    quantized = _loaded(model.save_pretrained, quantization_config=config, device_map="cpu")
    return _loaded(quantized.save_pretrained, device_map="cpu")


def nf4(model: Any, *, nested: bool) -> Any:
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": model.dtype}
    return bitsandbytes(model, load_in_4bit=True, bnb_4bit_use_double_quant=nested, **options)


AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
"""The column that each nibble of a word holds."""


class PackedLinear(nn.Module):
    """A layer that unpacks GPTQ's or AWQ's tensors in its own forward, as their plain PyTorch layers do.

    GPTQ packs the inputs of `qweight` into int32, stores each zero point less one, and lists each input's
    group in `g_idx`. AWQ packs the outputs, interleaved.
    """

    def __init__(
        self, linear: nn.Linear, layout: str, order: Tensor, group: int = 128, bits: int = 4
    ) -> None:
        super().__init__()
        self.layout, self.group, self.bits, self.bias = layout, group, bits, linear.bias
        weight, top = linear.weight.detach().t().float(), 2**bits - 1
        g_idx = order.argsort() // group
        low, high = (
            torch.stack([f(each, 0) for each in weight[order].split(group)]) for f in (torch.amin, torch.amax)
        )
        scales = (high - low) / top
        zeros = (-low / scales).round().clamp(1, top)
        codes = (weight / scales[g_idx] + zeros[g_idx]).round().clamp(0, top)
        self.register_buffer("shifts", torch.arange(0, 32, bits, dtype=torch.int32))
        self.register_buffer("scales", scales.to(linear.weight.dtype))
        self.register_buffer("g_idx", g_idx.int())
        is_gptq = layout == "gptq"
        self.register_buffer(
            "qweight", self._packed(codes.t()).t().contiguous() if is_gptq else self._packed(codes)
        )
        self.register_buffer("qzeros", self._packed(zeros - 1 if is_gptq else zeros))

    def _packed(self, codes: Tensor) -> Tensor:
        words = codes.int().unflatten(1, (-1, len(self.shifts)))
        return ((words if self.layout == "gptq" else words[..., AWQ_ORDER]) << self.shifts).sum(2).int()

    def _columns(self, words: Tensor) -> Tensor:
        codes = (words[:, :, None] >> self.shifts) & (2**self.bits - 1)
        codes = codes if self.layout == "gptq" else codes[..., [AWQ_ORDER.index(each) for each in range(8)]]
        return codes.flatten(1).to(torch.int16)

    def forward(self, x: Tensor) -> Tensor:
        if self.layout == "gptq":
            codes = ((self.qweight[:, None] >> self.shifts[:, None]) & (2**self.bits - 1)).flatten(0, 1)
            zeros, groups = self._columns(self.qzeros) + 1, self.g_idx.long()
            weight = self.scales[groups] * (codes.to(torch.int16) - zeros[groups])
        else:
            zeros, scales = (
                each.repeat_interleave(self.group, 0) for each in (self._columns(self.qzeros), self.scales)
            )
            weight = (self._columns(self.qweight) - zeros) * scales
        y = x @ weight.to(x.dtype)
        return y if self.bias is None else y + self.bias


def packed(model: Any, layout: str, *, activation_order: bool = False) -> Any:
    model = copy.deepcopy(model)
    for block in model.model.layers:
        orders: dict[Any, Tensor] = {}
        for name, linear in [each for each in block.named_modules() if isinstance(each[1], nn.Linear)]:
            # The order comes from the layer's input, so layers on one input share it.
            source = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
            kind = name.rpartition(".")[2]
            order = (torch.randperm if activation_order else torch.arange)(linear.in_features)
            block.set_submodule(
                name, PackedLinear(linear, layout, orders.setdefault(source.get(kind, kind), order))
            )
    return model
