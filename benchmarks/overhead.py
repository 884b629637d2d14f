"""What trtparity itself costs: the guards of a call, its passes, and `check` beyond the compile."""

from __future__ import annotations

import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import trtparity
from benchmarks import caches, decoder, image_models, models
from benchmarks.measure import Cost, compile_program, cost, hardware, print_table, quiet, step
from trtparity._host.loading import host, upstream
from trtparity._host.patching import replaced
from trtparity.checking import api, trials
from trtparity.lowering import pipeline
from trtparity.lowering.assertions.flags import state_assertions
from trtparity.lowering.placement.self_test import holding_back
from trtparity.testing import without_gpu

DECODER_WIDTH = 384
BERT = "google-bert/bert-base-uncased"


@contextmanager
def timing(*places: tuple[Any, str]) -> Iterator[Cost]:
    """Adds up the CPU time spent in the named functions."""
    spent = Cost()

    def timed(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                spent.seconds += time.process_time() - start

        return call

    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(replaced(owner, name, timed(getattr(owner, name))))
        yield spent


def our_passes() -> Any:
    return timing((pipeline, "run"), (pipeline, "stays_narrow"))


def float_models() -> Iterator[list[str]]:
    text = (models.text_model(models.DISTILBERT), models.tokens(models.DISTILBERT, "test"))
    for name, (model, args) in {
        "ResNet-18": (models.resnet18(), models.photos("test", 1)[0]),
        "DistilBERT": text,
    }.items():
        with step(f"Passes on {name}"), our_passes() as ours:
            program, start = models.export(model, args), time.process_time()
            compile_program(program, args, plugin=True)
            total = time.process_time() - start
        yield [name, f"{total:.1f}", f"{ours.seconds * 1e3:.1f}", f"{ours.seconds / total:.2%}"]


class QuantizedStack(torch.nn.Module):
    """Linear layers as PT2E leaves them: affine uint8 activations, per-channel INT8 weights."""

    def __init__(self, depth: int, width: int = 16) -> None:
        super().__init__()
        self.codes = [torch.randint(-127, 128, (width, width), dtype=torch.int8) for _ in range(depth)]
        self.scales = torch.full((width,), 0.005)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        ops, grid = torch.ops.quantized_decomposed, (0.05, 97, 0, 255, torch.uint8)
        for codes in self.codes:
            weight = ops.dequantize_per_channel(codes, self.scales, None, 0, -128, 127, torch.int8)
            x = torch.nn.functional.linear(
                ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid), weight
            )
        return x


def lowering() -> Iterator[list[str]]:
    args = (torch.randn(2, 16),)
    for depth in (10, 100, 1000):
        program = models.export(QuantizedStack(depth), args)
        with (
            step(f"Lowering {depth} layers"),
            our_passes() as ours,
            timing((upstream("dynamo._compiler"), "post_lowering")) as all_,
            redirect_stdout(StringIO()),
        ):
            compile_program(program, args, plugin=True, dryrun=True)
        if depth > 10:  # the first only warms up
            yield [
                f"{depth:,}",
                f"{ours.seconds:.2f}",
                f"{ours.seconds / depth * 1e3:.1f}",
                f"{all_.seconds:.2f}",
            ]


def beyond_the_compile(model: torch.nn.Module, args: models.Args) -> tuple[float, int]:
    """The seconds of a passing check outside export and compile, and the most memory that it adds there."""
    peaks = []

    def metered(function: Any) -> Any:
        def call(*arguments: Any, **named: Any) -> Any:
            with cost() as spent:
                result = function(*arguments, **named)
            peaks.append(spent.peak_bytes)
            return result

        return call

    steps = (api.Subject, "eager"), (api.Compiled, "calls"), (trials, "judge")
    with ExitStack() as stack:
        spent = stack.enter_context(timing(*steps, (api, "Sizes"), (api._Check, "_describe")))
        for owner, name in steps:
            stack.enter_context(replaced(owner, name, metered(getattr(owner, name))))
        report = trtparity.check(model, args)
    assert report.ok, report
    return spent.seconds, max(peaks)


class ChainedScans(torch.nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.rand(depth, 4096) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            x = (x * weight).cumsum(1).sin()
        return x


def eager_seconds(model: torch.nn.Module, args: models.Args) -> float:
    times = []
    for _ in range(4):
        start = time.process_time()
        with torch.no_grad():
            model(*args)
        times.append(time.process_time() - start)
    return sorted(times)[1]


def checking() -> Iterator[list[str]]:
    from transformers import BertConfig, BertModel

    def narrow(depth: int) -> torch.nn.Module:
        config = BertConfig(
            hidden_size=128, num_attention_heads=4, intermediate_size=512, num_hidden_layers=depth
        )
        return models.FirstOutput(BertModel(config)).eval()

    tokens, rows = models.tokens(BERT, "test", count=4, length=128), (torch.randn(16, 4096),)
    for name, (model, args) in {
        "BERT-base": (models.text_model(BERT), tokens),
        "4 narrow layers": (narrow(4), tokens),
        "40 narrow layers": (narrow(40), tokens),
        "10 chained scans": (ChainedScans(10), rows),
        "100 chained scans": (ChainedScans(100), rows),
    }.items():
        with step(f"Checking {name}"):
            eager, start = eager_seconds(model, args), time.process_time()
            seconds, peak = beyond_the_compile(model, args)
            whole = f"{time.process_time() - start:.1f}"
        size = sum(each.nbytes for each in model.parameters())
        yield [
            name,
            f"{seconds:.2f}",
            f"{seconds / eager:.1f}",
            f"{peak / 1e6:.0f}",
            f"{peak / size:.2f}",
            whole,
        ]


def whole_checks(depths: Sequence[int] = (4, 16, 40)) -> Iterator[list[str]]:
    """Of one exported program: the compile alone, and a check at its four sizes."""
    torch.manual_seed(0)
    x = torch.randn(1, 16, DECODER_WIDTH, dtype=torch.bfloat16)
    shapes = ({1: torch.export.Dim("tokens", min=1, max=256)},)
    for depth in (1, *depths):
        torch.manual_seed(0)
        model = decoder.Decoder(DECODER_WIDTH, depth)
        quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
        with step(f"Checking an INT4 decoder of {depth} layers"), torch.no_grad():
            program = torch.export.export(trtparity.prepare(model), (x,), dynamic_shapes=shapes)
            start = time.process_time()
            report = trtparity.check(program, (x,))
            middle = time.process_time()
            with trtparity.enabled(), without_gpu():
                host().dynamo.compile(program, arg_inputs=[x])
            compiling, checking = time.process_time() - middle, middle - start
        assert report.ok, report
        if depth in depths:  # the first only warms up
            yield [str(depth), f"{compiling:.1f}", f"{checking:.1f}", f"{checking / compiling:.2f}"]


def self_tests() -> Iterator[list[str]]:
    """The share of a plain compile in which it tests its own conversions."""
    tokens, batch = torch.export.Dim("tokens", min=1, max=256), torch.export.Dim("batch", min=1, max=8)
    text, (unet, image) = (torch.randn(1, 16, DECODER_WIDTH).bfloat16(),), image_models.unet(side=128)
    (own,) = (each for each in pipeline.PASSES if each.run is holding_back.hold_back_wrong_conversions)
    for name, (model, args, shapes) in {
        "The first compile, which only warms up": (decoder.Decoder(DECODER_WIDTH, 1), text, [{1: tokens}]),
        "A decoder of 12 layers": (decoder.Decoder(DECODER_WIDTH, 12), text, [{1: tokens}]),
        "A U-Net at 1,024 pixels": (unet.half().eval(), image, [({0: batch},) * 3]),
    }.items():
        parts = []

        def metered(graph: Any, parts: list[Cost] = parts) -> None:
            with cost() as spent:
                start = time.process_time()
                own.run(graph)
                seconds = time.process_time() - start
            parts.append(Cost(seconds, spent.peak_bytes))

        passes = [each._replace(run=metered) if each is own else each for each in pipeline.PASSES]
        with step(f"Self-testing {name.lower()}"), torch.no_grad(), replaced(pipeline, "PASSES", passes):
            program, start = torch.export.export(model, args, dynamic_shapes=shapes), time.process_time()
            with trtparity.enabled(), without_gpu():
                host().dynamo.compile(program, arg_inputs=list(args))
            total, (spent,) = time.process_time() - start, parts
        if "warms up" not in name:
            share, memory = f"{spent.seconds / total:.1%}", f"{spent.peak_bytes / 1e6:.0f}"
            yield [name, f"{total:.1f}", f"{spent.seconds:.2f}", share, memory]


class Keyed(torch.nn.Module):
    def __init__(self, counts: bool) -> None:
        super().__init__()
        self.counts = counts
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x: torch.Tensor, cache: Sequence[torch.Tensor] = (), factor: int | None = None) -> Any:
        for each in [*cache, self.calls][: len(cache) + self.counts]:
            each.add_(x.sum())
        return x.relu() * (factor or 2)


def call_microseconds(model: torch.nn.Module, args: Any, plugin: bool) -> float:
    compiled = compile_program(models.export(model, args), args, plugin=plugin, min_block_size=1)
    return microseconds(compiled.module, args)


def microseconds(module: torch.nn.Module, args: Any) -> float:
    """Of the code around the engine, which is replaced by its first results."""

    def keep_results(engine: Any, _: Any, results: Any) -> None:
        engine.forward = lambda *_: results

    for _, engine in module.named_children():
        engine.register_forward_hook(keep_results)
    module(*args)
    for _, engine in module.named_children():
        engine._forward_hooks.clear()
    return min(timeit.repeat(lambda: module(*args), timer=time.process_time, number=1000, repeat=7)) * 1e3


def calls() -> Iterator[list[str]]:
    x = torch.ones(4)
    for name, (counts, args) in {
        "Tensors only": (False, (x,)),
        "A frozen Python argument": (False, (x, [], 3)),
        "A written buffer": (True, (x,)),
        "60 written inputs": (False, (x, [torch.ones(4) for _ in range(60)])),
    }.items():
        with step(f"Calling with {name.lower()}"):
            yield [name, *(f"{call_microseconds(Keyed(counts), args, each):.1f}" for each in (False, True))]


class Lookup(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = torch.nn.Embedding(1000, 256), torch.nn.Linear(256, 256)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.table(ids))


def assertions() -> Iterator[list[str]]:
    """Each model with and without its tests of indices. Both keep their writes inside their tensors."""
    layer, token = caches.Layer(), (torch.tensor([[3]]), None, torch.tensor([4095]))
    untested = [each for each in pipeline.PASSES if each.run is not state_assertions]
    for name, (model, args) in {
        "An embedding of 128 ids": (Lookup(), (torch.arange(128),)),
        "A token in a decoder layer with a cache": (layer, caches.one_token(layer, 1, 4096)[0]),
        "A token in transformers' Llama": (caches.from_transformers(1, 4096), token),
    }.items():
        with step(f"Testing the indices of {name.lower()}"), torch.no_grad():
            program = torch.export.export(model, args, strict=True)
            with replaced(pipeline, "PASSES", untested):
                without = compile_program(program, args, plugin=True, min_block_size=1)
            tested = compile_program(program, args, plugin=True, min_block_size=1)
            pairs = [
                [f"{microseconds(each.module, args):.0f}", len(each.kernels), f"{each.bytes_moved:,}"]
                for each in (without, tested)
            ]
        flags = tested.module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg)
        yield [name, str(len(flags)), *(f"{a} to {b}" for a, b in zip(*pairs, strict=True))]


def main() -> None:
    quiet()
    print(hardware())
    print_table("A call, without its engine", ["The call has", "Stock µs", "trtparity µs"], calls())
    header = ["Model", "Assertions", "Call µs", "Kernels", "Bytes moved"]
    print_table("The tests of indices", header, assertions())
    print_table(
        "Our passes on float models", ["Model", "Compile s", "Our passes ms", "Share"], float_models()
    )
    header = ["Model", "Compile s", "Self-test s", "Share", "Added memory MB"]
    print_table("The self-test of a plain compile", header, self_tests())
    header = ["Quantized layers", "Our passes s", "Per layer ms", "With Torch-TensorRT's passes s"]
    print_table("Lowering", header, lowering())
    header = ["Model", "Seconds", "Eager runs", "Added memory MB", "Of the model's", "Whole check s"]
    print_table("A passing check, beyond the compile", header, checking())
    header = ["Layers", "Compile s", "Check s", "Of the compile"]
    print_table(
        f"A whole check of an INT4 decoder of {DECODER_WIDTH}, with a dynamic length", header, whole_checks()
    )


if __name__ == "__main__":
    main()
