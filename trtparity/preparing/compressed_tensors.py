"""Layers of compressed-tensors, the format that llm-compressor writes.

The library expands all weights on the first call, and swaps tensors' data in each forward, which does not
export. Here it expands one weight at a time, whatever the packing, and the codes are read off the result.
Of packed INT4, the usual format of large models, it expands only a few rows, to confirm the layout.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch
from torch import Tensor

from trtparity.preparing.origins import is_from
from trtparity.preparing.stored_weights import Dequantized, in_whole_blocks, owned, store_weight
from trtparity.quant import FORMATS, ROUND_TO_BLOCKS, Format, Rounding, dequantize, quantize

_FLOAT_FORMATS = {4: "fp4", 6: "fp6_e2m3", 8: "fp8"}
_ELEMENTS_AT_ONCE = 2**17
_CODES_IN_A_WORD = 8
_PARAMETERS = ("scale", "zero_point", "global_scale", "shape", "g_idx")


def applies_to(module: torch.nn.Module) -> bool:
    has_scheme = is_from(vars(module).get("quantization_scheme"), "compressed_tensors")
    return has_scheme or _is_offloaded(module) or "ct_decompress_hook" in vars(module)


def prepared(module: Any) -> torch.nn.Module:
    from compressed_tensors.offload.module import remove_module_offload

    remove_module_offload(module, onload_tensors=True)
    if hook := vars(module).pop("ct_decompress_hook", None):
        hook.remove()
    if (scheme := vars(module).get("quantization_scheme")) is None:
        return module
    if any(each.is_meta for each in module.parameters(recurse=False)):
        raise ValueError("its weights are offloaded or not loaded; load the model onto one device")

    is_on = getattr(module, "quantization_enabled", True)
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
        vars(module).pop("forward", None)
        is_narrow = scheme.weights and (is_on or module.quantization_status in ("compressed", "decompressed"))
        if is_narrow and not _take_packed_int4(module, scheme.weights):
            _narrow_weight(module, scheme.weights)
        if is_on:
            _quantize_around_layer(module, scheme)
    elif is_on and scheme.input_activations:
        _quantize_attention(module, scheme.input_activations)
    for tensor in ("weight", "input", "output", "q", "k", "v"):
        for parameter in _PARAMETERS:
            module._parameters.pop(f"{tensor}_{parameter}", None)
    del module.quantization_scheme
    return module


def _is_offloaded(module: torch.nn.Module) -> bool:
    """As every module is after the first call, even if to the device that it was on."""
    return is_from(module._parameters, "compressed_tensors")


def _format_and_range(args: Any) -> tuple[Format, float, float]:
    if args.type == "float" and args.num_bits in _FLOAT_FORMATS:
        format = FORMATS[_FLOAT_FORMATS[args.num_bits]]
        return format, format.lowest, format.highest
    if args.type != "int" or args.num_bits > 8:
        raise ValueError(
            f"trtparity does not know compressed-tensors' {args.num_bits}-bit {args.type} format; "
            "use a checkpoint with integers or floats of at most 8 bits"
        )
    half = 2 ** (args.num_bits - 1)
    return FORMATS["int4" if args.num_bits <= 4 else "int8"], -half, half - 1


def _has_mx_scales(args: Any) -> bool:
    return bool(args.type == "float" and args.group_size == 32 and args.scale_dtype == torch.uint8)


def _zero_point(module: Any, tensor: str) -> Tensor | None:
    zero_point = getattr(module, f"{tensor}_zero_point", None)
    if zero_point is None or not zero_point.float().any():
        return None
    return zero_point.float() if zero_point.is_floating_point() else zero_point


def _take_packed_int4(module: Any, args: Any) -> bool:
    """False, with the module as it was, unless its words hold each code plus 8, the lowest nibble first."""
    words = module._parameters.get("weight_packed")
    is_int4 = (args.type, args.num_bits) == ("int", 4) and args.strategy in ("group", "channel")
    if words is None or not is_int4 or words.dtype != torch.int32 or hasattr(module, "weight_g_idx"):
        return False
    scale, (rows, columns) = module.weight_scale.detach(), module.weight_shape.tolist()
    is_whole = words.shape == (rows, columns / _CODES_IN_A_WORD) and columns % (args.group_size or 1) == 0
    if not is_whole or len(scale) != rows or not scale.isfinite().all():
        return False
    zero_point = module._parameters.get("weight_zero_point")
    if zero_point is not None:  # packed along the rows
        if zero_point.shape != (-(-rows // _CODES_IN_A_WORD), scale.shape[1]):
            return False
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)[:, None]
        zero_point = ((zero_point[:, None] >> shifts & 15) - 8).flatten(0, 1)[:rows].to(torch.int8)
        zero_point = zero_point if zero_point.any() else None
    codes = words.detach().contiguous().view(torch.uint8) ^ 0x88

    wanted = _first_rows(module, count := min(rows, _CODES_IN_A_WORD))
    own_zero_point = None if zero_point is None else zero_point[:count]
    if not torch.equal(
        Dequantized("int4", wanted.dtype, scale[:count], own_zero_point)(codes[:count]), wanted
    ):
        return False
    del module._parameters["weight_packed"]
    store_weight(module, codes, Dequantized("int4", wanted.dtype, scale, zero_point))
    return True


def _first_rows(module: Any, count: int) -> Tensor:
    """As the library expands them."""
    from compressed_tensors.compressors import decompress_module

    part = copy.copy(module)
    part._buffers, part._parameters = {}, {}
    tensors = {name: getattr(module, name)[:count] for name in ("weight_packed", "weight_scale")}
    tensors["weight_shape"] = torch.tensor([count, int(module.weight_shape[1])])
    if module._parameters.get("weight_zero_point") is not None:
        tensors["weight_zero_point"] = module.weight_zero_point[:1]
    for name, value in tensors.items():
        part.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))
    decompress_module(part)
    weight: Tensor = part.weight.detach()
    return weight


def _narrow_weight(module: Any, args: Any) -> None:
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    format, lowest, highest = _format_and_range(args)
    if module.quantization_status == "compressed":
        others = {name: each for name, each in module._parameters.items() if not name.startswith("weight")}
        decompress_module(module)
        module._parameters.update(others)  # it wraps them anew, which would hide that they are the caller's
    weight = forward_quantize(module, module.weight.detach(), "weight", args)
    groups = getattr(module, "weight_g_idx", None)  # activation order, which only early releases have
    order = None if groups is None else groups.argsort(stable=True)
    weight = weight if order is None else weight[:, order]

    def laid_out(parameter: Tensor) -> Tensor:
        parameter = parameter.detach().reshape(len(parameter) if parameter.dim() else 1, -1)
        block = args.block_structure
        return in_whole_blocks(parameter, weight.shape, block) if block else parameter

    scale, zero_point = laid_out(module.weight_scale), _zero_point(module, "weight")
    zero_point = None if zero_point is None else laid_out(zero_point)
    divisor = getattr(module, "weight_global_scale", None)
    divisor = None if divisor is None else divisor.detach().float().reshape(1, 1)
    step = scale.float() if divisor is None else scale.float() / divisor

    def stored(scales: Tensor, scale_divisor: Tensor | None) -> Tensor | None:
        """None unless they decode to the weight. A few rows at a time, to save memory."""
        height, parts = len(weight) // len(step) if len(step) > 1 else 1, []
        count = max(_ELEMENTS_AT_ONCE // weight.shape[1] // height, 1)
        for index, rows in enumerate(weight.split(count * height)):
            own: list[Any] = [
                each if each is None or len(each) == 1 else each[index * count :][:count]
                for each in (step, zero_point, scales)
            ]
            decoder = Dequantized(format.name, weight.dtype, own[2], own[1], scale_divisor)
            codes = quantize(rows, own[0], own[1], format=format.name, qmin=lowest, qmax=highest)
            if format.name == "int8":  # bf16 rounds a few weights nearer to the next code than to their own
                codes += (rows - decoder(codes)).sign().to(codes.dtype)
            parts.append(decoder.stored(codes))
            if not torch.equal(decoder(parts[-1]), rows):
                return None
        return torch.cat(parts)

    narrowest = torch.float8_e8m0fnu if _has_mx_scales(args) else scale.dtype
    narrowest = narrowest if divisor is None else torch.float8_e4m3fn
    for scales, scale_divisor in [(scale.to(narrowest), divisor), (step, None)]:
        if (codes := stored(scales, scale_divisor)) is not None:
            decoder = Dequantized(format.name, weight.dtype, scales, zero_point, scale_divisor)
            store_weight(module, codes, decoder, order)
            return
    raise ValueError(
        "its weight is not its codes times its scales, as when the model was cast or trained after its "
        "first call, or never calibrated; prepare it straight after from_pretrained"
    )


class ActivationQuantizer(torch.nn.Module):
    """The library's rounding of an activation, which it computes in that activation's own dtype."""

    scale: Tensor | None
    zero_point: Tensor | None
    global_scale: Tensor | None

    def __init__(self, owner: Any, tensor: str, args: Any) -> None:
        super().__init__()
        self.format, self.lowest, self.highest = _format_and_range(args)
        self.strategy, self.group, self.symmetric = args.strategy, args.group_size, args.symmetric
        self.first_axis = _first_axis_of_a_token(owner, args) if args.strategy == "token" else 0
        parameters = {
            "scale": None if args.dynamic else getattr(owner, f"{tensor}_scale"),
            "zero_point": None if args.dynamic else _zero_point(owner, tensor),
            "global_scale": getattr(owner, f"{tensor}_global_scale", None),
        }
        for name, value in parameters.items():
            self.register_buffer(name, None if value is None else owned(value))

        self.block_rule = None
        if args.dynamic and args.symmetric and self.group and args.scale_dtype == torch.float8_e4m3fn:
            self.block_rule = "compressed_tensors_fp8" if self.global_scale is not None else None
        elif args.dynamic and _has_mx_scales(args):
            self.block_rule = "compressed_tensors"
        has_two_levels = self.global_scale is not None or (args.dynamic and args.scale_dtype is not None)
        has_float_zero_point = not (self.symmetric or self.format.is_integer)
        if not self.block_rule and (has_two_levels or has_float_zero_point or args.strategy == "block"):
            raise ValueError(
                f"trtparity does not know how compressed-tensors rounds its {tensor} ({args!r}); "
                "quantize the model with one of the library's preset schemes"
            )

    def forward(self, x: Tensor) -> Tensor:
        if self.block_rule:
            return ROUND_TO_BLOCKS(x, self.global_scale, self.format.name, self.group, self.block_rule)
        scale, zero_point = self._measured(x) if self.scale is None else (self.scale, self.zero_point)
        scale, zero_point = _with_rank(scale, x), None if zero_point is None else _with_rank(zero_point, x)
        rule = Rounding(torch.promote_types(x.dtype, scale.dtype), zero_point="before")
        format = "int8" if self.format.is_integer else self.format.name
        codes = quantize(
            x, scale, zero_point, format=format, qmin=self.lowest, qmax=self.highest, rounding=rule
        )
        return dequantize(codes, scale, zero_point, format=format, dtype=x.dtype)

    def _measured(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.group:
            values, axes = x.unflatten(-1, (-1, self.group)), [-1]
        else:
            values, axes = x, list(range(x.dim()))[self.first_axis :] or list(range(x.dim()))
        keep, levels = not self.group, float(self.highest - self.lowest)
        if self.symmetric:
            scale = values.abs().amax(axes, keep) / (levels / 2)
            return scale.masked_fill(scale == 0, torch.finfo(scale.dtype).eps), None
        low, high = values.amin(axes, keep).clamp(max=0), values.amax(axes, keep).clamp(min=0)
        scale = (high - low) / levels
        scale = scale.masked_fill(scale == 0, torch.finfo(scale.dtype).eps)
        steps = low / scale
        is_whole = keep and len(axes) == x.dim() and self.first_axis >= 0
        steps = steps.float() if is_whole else steps  # the library's is 0-d then, and so is promoted
        return scale, (self.lowest - steps).clamp(self.lowest, self.highest).round().int()

    def extra_repr(self) -> str:
        return f"{self.format.name}, {'dynamic' if self.scale is None else 'static'}, per {self.strategy}"


def _first_axis_of_a_token(owner: Any, args: Any) -> int:
    """Early releases measure all axes after the second together, and so a matrix as a whole."""
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    scale, _ = compute_dynamic_scales_and_zp(value=torch.ones(2, 2), args=args, module=owner)
    return -1 if scale.numel() == 2 else 2


def _with_rank(parameter: Tensor, x: Tensor) -> Tensor:
    missing = x.dim() - parameter.dim()
    return parameter.reshape(*[1] * missing, *parameter.shape) if missing else parameter


def _quantize_around_layer(layer: Any, scheme: Any) -> None:
    if scheme.input_activations:
        layer.input_quantizer = ActivationQuantizer(layer, "input", scheme.input_activations)
        layer.register_forward_pre_hook(_quantize_input, with_kwargs=True)
    if scheme.output_activations:
        layer.output_quantizer = ActivationQuantizer(layer, "output", scheme.output_activations)
        layer.register_forward_hook(_quantize_output, prepend=True)


def _quantize_input(layer: Any, args: Any, kwargs: Any) -> Any:
    return (layer.input_quantizer(*args, *kwargs.values()),), {}


def _quantize_output(layer: Any, args: Any, result: Tensor) -> Any:
    return layer.output_quantizer(result)


def _quantize_attention(attention: Any, args: Any) -> None:
    """The library routes keys and values through `kv_cache`, and queries through `impl`."""
    if cache := attention._modules.get("kv_cache"):
        cache.attn_module = weakref.ref(attention)  # a copy still refers to the caller's
        cache.key_quantizer = ActivationQuantizer(attention, "k", args)
        cache.value_quantizer = ActivationQuantizer(attention, "v", args)
        cache.register_forward_pre_hook(_quantize_keys_and_values)
    if impl := attention._modules.get("impl"):
        impl.query_quantizer = ActivationQuantizer(attention, "q", args)
        impl.register_forward_pre_hook(_quantize_queries)


def _quantize_keys_and_values(cache: Any, args: Any) -> Any:
    return cache.key_quantizer(args[0]), cache.value_quantizer(args[1]), *args[2:]


def _quantize_queries(impl: Any, args: Any) -> Any:
    return args[0], impl.query_quantizer(args[1]), *args[2:]
