"""Image models at their real widths, with few blocks and random weights, in fp16."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import torchvision
from diffusers.models.autoencoders.vae import Decoder
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


class FirstResult(nn.Module):
    """Calls a model of diffusers with its arguments by these names."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args: Tensor) -> Any:
        return self.model(**dict(zip(self.names, args, strict=True)), return_dict=False)[0]


def halves(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape).half() for shape in shapes)


def unet(side: int = 32) -> Built:
    """The first two levels of Stable Diffusion's."""
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
    )
    inputs = halves((2, 4, side, side), (2,), (2, 77, 768))
    return FirstResult(model, "sample", "timestep", "encoder_hidden_states"), inputs


def flux() -> Built:
    """One block of each kind, at a third of Flux's width."""
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=8)
    names = "hidden_states", "encoder_hidden_states", "pooled_projections", "timestep", "img_ids", "txt_ids"
    inputs = halves((1, 1024, 64), (1, 128, 4096), (1, 768), (1,), (1024, 3), (128, 3))
    return FirstResult(model, *names), inputs


def vae() -> Built:
    """Stable Diffusion's decoder, at 256 pixels."""
    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=0)
    return model, halves((1, 4, 32, 32))


def convolution(given: int, made: int, side: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(given, made, side, stride, side // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(made), nn.SiLU())


class CrossStage(nn.Module):
    def __init__(self, given: int, made: int) -> None:
        super().__init__()
        half = made // 2
        self.first, self.last = convolution(given, made), convolution(3 * half, made)
        self.inner = nn.Sequential(convolution(half, half, 3), convolution(half, half, 3))

    def forward(self, x: Tensor) -> Any:
        kept, changed = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, changed, changed + self.inner(changed)], 1))


class Detector(nn.Module):
    """In the style of YOLOv8n: cross-stage blocks, a pooling pyramid, a top-down path, and boxes as bins."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()
        self.stem = convolution(3, widths[0], 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(convolution(a, b, 3, 2), CrossStage(b, b)) for a, b in itertools.pairwise(widths)
        )
        self.pyramid = convolution(3 * widths[-1], widths[-1])
        self.merges = nn.ModuleList(CrossStage(a + b, b) for a, b in itertools.pairwise(widths[:1:-1]))
        self.heads = nn.ModuleList(
            nn.Sequential(convolution(each, 64, 3), nn.Conv2d(64, 4 * 16 + 80, 1)) for each in widths[:1:-1]
        )

    def forward(self, x: Tensor) -> Tensor:
        x, levels = self.stem(x), []
        for stage in self.stages:
            levels.append(x := stage(x))
        pooled = nn.functional.max_pool2d(levels.pop(), 5, 1, 2)
        features = [self.pyramid(torch.cat([x, pooled, nn.functional.max_pool2d(pooled, 5, 1, 2)], 1))]
        for merge in self.merges:
            larger = nn.functional.interpolate(features[-1], scale_factor=2.0)
            features.append(merge(torch.cat([larger, levels.pop()], 1)))
        found = torch.cat([head(each).flatten(2) for head, each in zip(self.heads, features, strict=True)], 2)
        bins = found[:, :64].unflatten(1, (4, 16)).softmax(2)
        boxes = (bins * torch.arange(16, dtype=x.dtype)[:, None]).sum(2)
        return torch.cat([boxes, found[:, 64:].sigmoid()], 1)


IMAGE_MODELS: dict[str, Callable[[], Built]] = {
    "U-Net": unet,
    "Flux": flux,
    "VAE decoder": vae,
    "YOLO-style detector": lambda: (Detector(), halves((1, 3, 640, 640))),
    "ResNet-18": lambda: (torchvision.models.resnet18(), halves((8, 3, 224, 224))),
    "MobileNetV3": lambda: (torchvision.models.mobilenet_v3_large(), halves((8, 3, 224, 224))),
}
