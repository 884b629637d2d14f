"""A decoder beside its KV cache, and in each weight format, as the builder plans it.

`python -m benchmarks.decoder [cache | part of a format's name]`
"""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

import torch
from torch.export import ExportedProgram
from torchao import quantization as ao
from torchao.prototype import mx_formats
from torchao.quantization.quantize_.common import KernelPreference

import trtparity
from benchmarks import caches, models
from benchmarks.measure import (
    COMPILERS,
    PLAN_COLUMNS,
    compile_each_way,
    compile_program,
    hardware,
    print_table,
    quiet,
    step,
)
from trtparity._host.builder.targets import building_for

Quantize = Callable[[torch.nn.Module, models.Args], ExportedProgram]
HIDDEN, TOKENS = 768, (1, 8)
CACHES = ("in inputs", "in buffers", "transformers' static", "growing")


class Decoder(torch.nn.Module):
    """Qwen2's layers with random weights, from embeddings to hidden states."""

    def __init__(self, hidden: int = HIDDEN, layers: int = 2) -> None:
        import transformers

        super().__init__()
        config = transformers.Qwen2Config(
            vocab_size=8,
            hidden_size=hidden,
            intermediate_size=hidden * 8 // 3,
            num_hidden_layers=layers,
            num_attention_heads=hidden // 64,
            num_key_value_heads=hidden // 192,
        )
        self.model = transformers.Qwen2Model(config).bfloat16()
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(inputs_embeds=x, use_cache=False)[0]


def torchao(config: Any) -> Quantize:
    def quantize(model: torch.nn.Module, args: models.Args) -> ExportedProgram:
        ao.quantize_(model, config)
        return models.export(trtparity.prepare(model), args)

    return quantize


def modelopt(config: str) -> Quantize:
    return lambda model, args: models.with_modelopt(model, config, [args])


def mx(dtype: torch.dtype) -> Quantize:
    types = {"activation_dtype": dtype, "weight_dtype": dtype, "kernel_preference": KernelPreference.EMULATED}
    return torchao(mx_formats.MXDynamicActivationMXWeightConfig(**types))


def calibrated_nvfp4(model: torch.nn.Module, args: models.Args) -> ExportedProgram:
    ao.quantize_(model, mx_formats.NVFP4DynamicActivationNVFP4WeightConfig(step="prepare"))
    model(*args)
    return torchao(mx_formats.NVFP4DynamicActivationNVFP4WeightConfig(step="convert"))(model, args)


def pt2e_weights(model: torch.nn.Module, args: models.Args) -> ExportedProgram:
    from torchao.quantization.pt2e import PerChannelMinMaxObserver, quantizer

    spec = quantizer.QuantizationSpec(
        torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, ch_axis=0
    )

    class WeightsOnly(quantizer.Quantizer):
        def annotate(self, gm: Any) -> Any:
            for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
                node.meta["quantization_annotation"] = quantizer.QuantizationAnnotation({node.args[1]: spec})
            return gm

        def validate(self, gm: Any) -> None:
            """Any linear layer will do."""

    return models.with_pt2e(model, WeightsOnly(), [args])


GROUPS, AFFINE = ao.PerGroup(32), ao.MappingType.ASYMMETRIC
FORMATS: dict[str, Quantize] = {
    "torchao INT8": torchao(ao.Int8WeightOnlyConfig(set_inductor_config=False)),
    "ModelOpt INT8": modelopt("INT8_WEIGHT_ONLY_CFG"),
    "PT2E INT8": pt2e_weights,
    "torchao INT4": torchao(ao.IntxWeightOnlyConfig(torch.int4, GROUPS)),
    "ModelOpt INT4": modelopt("INT4_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "ModelOpt INT4, AWQ": modelopt("INT4_AWQ_CFG"),
    "torchao INT4, zero points": torchao(ao.IntxWeightOnlyConfig(torch.int4, GROUPS, AFFINE)),
    "torchao FP8": torchao(ao.Float8WeightOnlyConfig(set_inductor_config=False)),
    "torchao dynamic INT8": torchao(ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)),
    "ModelOpt NVFP4, both operands": modelopt("NVFP4_DEFAULT_CFG"),
    "torchao NVFP4, both operands": calibrated_nvfp4,
    "torchao NVFP4": torchao(mx_formats.NVFP4WeightOnlyConfig()),
    "torchao INT8, groups": torchao(ao.IntxWeightOnlyConfig(torch.int8, GROUPS)),
    "torchao MXFP4, both operands": mx(torch.float4_e2m1fn_x2),
    "torchao MXFP8, both operands": mx(torch.float8_e4m3fn),
}


def rows(model: torch.nn.Module, names: list[str], tokens: int) -> Iterator[list[Any]]:
    args = (torch.randn(1, tokens, HIDDEN, dtype=torch.bfloat16),)
    floats = compile_program(models.export(model, args), args, plugin=False)
    yield ["bf16", tokens, "stock", *floats.plan_cells(), "1.00", ""]
    for name in names:
        with step(f"{name}, {tokens} token(s)"), redirect_stdout(sys.stderr):
            program = FORMATS[name](copy.deepcopy(model), args)
            built = compile_each_way(program, args)
        floor = f"{built['trtparity'].floor_bytes() / floats.bytes_moved:.2f}"
        for label, each in built.items():
            yield [name, tokens, label, *each.plan_cells(), each.moved_beside(floats), floor]


class Fp8Attention(torch.nn.Module):
    def forward(self, *operands: torch.Tensor) -> torch.Tensor:
        amax = torch.tensor(4.0)
        rounded = (torch.ops.tensorrt.quantize_op(each, amax, 8, 4, False, False) for each in operands)
        return torch.nn.functional.scaled_dot_product_attention(*rounded)


def attention_rows() -> Iterator[list[Any]]:
    import modelopt.torch.quantization  # noqa: F401 - it defines the op

    args = tuple(torch.randn(1, 12, 512, 64, dtype=torch.float16) for _ in range(3))
    program = models.export(Fp8Attention(), args)
    ways = {name: COMPILERS[name] for name in ("stock", "trtparity")}
    ways["trtparity, speed"] = {"plugin": True, "prefer": "speed"}
    built = {label: compile_program(program, args, min_block_size=1, **how) for label, how in ways.items()}
    for label, each in built.items():
        yield [
            label,
            *each.plan_cells(),
            each.moved_beside(built["stock"]),
            f"{each.floor_bytes() / 1e6:.2f}",
        ]


def cached_step(kind: str, is_int4: bool, batch: int, positions: int) -> tuple[ExportedProgram, Any, float]:
    """One token of one layer, its arguments, and its floor: the weights and the cache, each read once."""
    shape = (batch, 4, positions, caches.SIZE)
    if kind == "transformers' static":
        model = caches.from_transformers(batch, positions)
        args: Any = torch.ones(batch, 1, dtype=torch.int64), None, torch.tensor([positions - 1])
    else:
        write = caches.by_growing if kind == "growing" else caches.by_index_copy
        model = layer = caches.Layer(write=write, buffers=shape if kind == "in buffers" else ())
        args, _ = caches.one_token(layer, batch, positions)
    weights = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
    if is_int4:
        ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, GROUPS))
    with torch.no_grad():
        program = torch.export.export(model, args, strict=kind == "transformers' static")
    cache = 2 * math.prod(shape) * 2 * (3 if kind == "growing" else 1)  # which is also read and written
    return program, args, weights * (1 / 2 + 2 / GROUPS.group_size if is_int4 else 2) + cache


def cache_rows() -> Iterator[list[Any]]:
    for kind, batch, positions in itertools.product(CACHES, (1, 8), (512, 4096)):
        row: list[Any] = [kind, batch, positions]
        with step(f"A cache {kind}, batch {batch}, {positions} positions"), building_for("8.6"):
            for is_int4 in (False, True):
                program, args, floor = cached_step(kind, is_int4, batch, positions)
                for plugin in (False, True):
                    built = compile_program(program, [x for x in args if x is not None], plugin=plugin)
                    moved = built.bytes_moved if built.kernels and built.is_whole else None
                    row.append(f"{moved / 1e6:.1f} ({moved / floor:.2f})" if moved else "Not one engine")
        yield row


def main() -> None:
    quiet()
    torch.manual_seed(0)
    if sys.argv[1:] in ([], ["cache"]):
        title = "One token of a layer of 1024, 16 heads on 4: MB moved (of the floor) on 8.6"
        columns = [f"{weights}, {how}" for weights in ("fp16", "INT4") for how in ("stock", "trtparity")]
        print_table(f"{title} ({hardware()})", ["Cache", "Batch", "Positions", *columns], cache_rows())
        if sys.argv[1:]:
            return
    model, names = Decoder(), [name for name in FORMATS if "".join(sys.argv[1:]) in name]
    header = ["Weights", "Tokens", "Compiler", *PLAN_COLUMNS, "Of bf16", "Floor"]
    table = [row for tokens in TOKENS for row in rows(model, names, tokens)]
    print_table(
        f"Two decoder layers of {HIDDEN}; the builder's plan, not a time ({hardware()})", header, table
    )
    header = ["Compiler", *PLAN_COLUMNS, "Of stock", "Floor MB"]
    print_table("FP8 attention, 12 heads of 512 by 64", header, attention_rows())


if __name__ == "__main__":
    main()
