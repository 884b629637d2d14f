"""Architectures of transformers and timm, as small as their configs allow, with random weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves

import trtparity
from benchmarks import models

Inputs = dict[str, torch.Tensor]

# Each config takes those of these settings that it has.
SMALL: dict[str, Any] = {
    name: value
    for value, names in {
        1: "num_hidden_layers num_layers n_layer encoder_layers decoder_layers num_encoder_layers "
        "num_decoder_layers n_groups n_group topk_group num_blocks",
        2: "num_key_value_heads linear_num_key_heads num_experts_per_tok num_conv_pos_embedding_groups",
        4: "num_attention_heads num_heads n_head attention_heads encoder_attention_heads "
        "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
        "linear_num_value_heads num_experts num_local_experts n_routed_experts num_conv_pos_embeddings",
        6: "num_queries",
        8: "head_dim d_kv state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads "
        "mamba_head_dim chunk_size mamba_chunk_size linear_key_head_dim linear_value_head_dim",
        32: "hidden_size d_model n_embd word_embed_proj_dim entity_emb_size",
        48: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
        "shared_intermediate_size shared_expert_intermediate_size",
        100: "vocab_size src_vocab_size tgt_vocab_size entity_vocab_size",
        128: "max_position_embeddings n_positions",
    }.items()
    for name in names.split()
} | {"pad_token_id": 1, "use_cache": False}


def padding(batch: int, length: int) -> torch.Tensor:
    """A mask whose first row lacks its last third."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length - length // 3 :] = 0
    return mask


def text(batch: int, length: int) -> Inputs:
    mask = padding(batch, length)
    return {"input_ids": torch.randint(3, 100, mask.shape).where(mask > 0, 1), "attention_mask": mask}


def prompts(batch: int, length: int) -> Inputs:
    """Padded on the left, so that causal attention has rows that see nothing."""
    return {name: x.flip(1) for name, x in text(batch, length).items()}


def translation(batch: int, length: int) -> Inputs:
    return {**text(batch, length), "decoder_input_ids": torch.randint(3, 100, (batch, 5))}


def waves(batch: int, length: int) -> Inputs:
    return {"input_values": torch.randn(batch, length), "attention_mask": padding(batch, length)}


def spectra(batch: int, length: int) -> Inputs:
    return {"input_features": torch.randn(batch, length, 16), "attention_mask": padding(batch, length)}


def transcription(batch: int, length: int) -> Inputs:
    return {**spectra(batch, length), "decoder_input_ids": torch.randint(3, 100, (batch, 5))}


def padded_images(batch: int, width: int) -> Inputs:
    mask = padding(batch, width)[:, None].repeat(1, 32, 1)
    return {"pixel_values": torch.randn(batch, 3, 32, width), "pixel_mask": mask}


def photos(batch: int, width: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 32, width)}


def clicks(batch: int, count: int) -> Inputs:
    points = {"input_points": 32 * torch.rand(batch, 1, count, 2)}
    return {**points, "input_labels": 2 * padding(batch, count)[:, None] - 1, **photos(batch, 32)}


def images(batch: int, width: int) -> Inputs:
    return {"x": torch.randn(batch, 3, 64, 64)}


class Outputs(torch.nn.Module):
    """A model with one argument, a dict, and one result: its last hidden state, or else its first."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs) -> torch.Tensor:
        results = self.model(**inputs)
        names = ("transformer_decoder_last_hidden_state", "last_hidden_state")
        return tree_leaves([*(getattr(results, name) for name in names if hasattr(results, name)), results])[
            0
        ]


@dataclasses.dataclass
class Architecture:
    build: Callable[[], torch.nn.Module]
    inputs: Callable[[int, int], Inputs]
    """Of a batch size and a length."""
    lengths: tuple[int, int, int] = (5, 12, 60)
    """The least, the example's and the most."""
    quantize: Callable[[torch.nn.Module, Inputs, Any], torch.nn.Module] | None = None
    is_guarded: bool = False
    """Whether its code assumes something of the sizes, so that export takes no named ones."""
    fixed_axis: str | None = None
    """The batch or the length, if its code fixes that, so that export takes no `Dim.DYNAMIC` there."""

    def model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        model = Outputs(self.build()).eval()
        # The usual initial weights are so small, or zero, that a wrong branch would hardly show.
        for weight in model.parameters():
            if weight.dim() > 1:
                torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
            else:
                weight.data += 0.2 * torch.randn_like(weight)
        return model.requires_grad_(False)

    def dynamic_shapes(self, *, named: bool, hint: Any = None) -> tuple[dict[str, Any]]:
        """Without names, export may narrow a range or fix a size, where the model's code demands that.

        A `hint`, such as `Dim.DYNAMIC`, goes as it is on every axis that can take it.
        """
        least, length, most = self.lengths

        def dim(name: str, low: int, high: int) -> Any:
            if hint is Dim.DYNAMIC and name == self.fixed_axis:
                return Dim.STATIC
            return hint or (Dim(name, min=low, max=high) if named else Dim.AUTO(min=max(low, 2), max=high))

        batches, lengths = dim("batch", 1, 8), dim("length", least, most)
        example, longer = self.inputs(2, length), self.inputs(2, length + 1)
        axes = {name: zip(x.shape, longer[name].shape, strict=True) for name, x in example.items()}
        return (
            {
                name: {0: batches, **{axis: lengths for axis, (a, b) in enumerate(pairs) if a != b}}
                for name, pairs in axes.items()
            },
        )

    def export(self, *, dynamic: bool) -> tuple[torch.nn.Module, ExportedProgram]:
        model, example = self.model(), self.inputs(2, self.lengths[1])

        def exported(shapes: Any) -> tuple[torch.nn.Module, ExportedProgram]:
            source = self.quantize(model, example, shapes) if self.quantize else model
            return source, torch.export.export(source, (example,), dynamic_shapes=shapes)

        try:
            return exported(self.dynamic_shapes(named=not self.is_guarded) if dynamic else None)
        except (torch._dynamo.exc.UserError, ValueError):
            return exported(self.dynamic_shapes(named=False))


def configured(kind: str, **settings: Any) -> Any:
    config = transformers.CONFIG_MAPPING[kind]
    fields = {each.name for each in dataclasses.fields(config)}
    return config(**{**{name: SMALL[name] for name in fields & SMALL.keys()}, **settings})


def of(kind: str, inputs: Any = text, lengths: Any = Architecture.lengths, **settings: Any) -> Architecture:
    return Architecture(
        lambda: transformers.AutoModel.from_config(configured(kind, **settings)), inputs, lengths
    )


def guarded(*args: Any, fixed_axis: str | None = None, **settings: Any) -> Architecture:
    return dataclasses.replace(of(*args, **settings), is_guarded=True, fixed_axis=fixed_axis)


def speech(kind: str, **settings: Any) -> Architecture:
    convolutions = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    return guarded(kind, waves, (100, 200, 800), **convolutions, **settings)


def detector(kind: str, stages: tuple[int, ...] = (2,), **settings: Any) -> Architecture:
    widths = [16, *[32] * (stages[-1] - 1)]
    backbone = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=widths,
        depths=[1] * len(widths),
        layer_type="basic",
        out_indices=list(stages),
    )
    return guarded(kind, padded_images, (32, 48, 128), backbone_config=backbone, **settings)


def sam() -> torch.nn.Module:
    image = {"image_size": 32, "patch_size": 8}
    vision = {"output_channels": 32, "num_pos_feats": 16, "window_size": 3, "global_attn_indexes": [1]}
    config = transformers.SamConfig(
        vision_config=configured("sam_vision_model", num_hidden_layers=2, **vision, **image),
        prompt_encoder_config={"hidden_size": 32, **image},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 48, "num_hidden_layers": 1},
    )
    return transformers.SamModel(config)


def with_ptq(model: torch.nn.Module, example: Inputs, shapes: Any) -> torch.nn.Module:
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    return trtparity.ptq.quantize(program, [(example,)]).module()


def with_pt2e(model: torch.nn.Module, example: Inputs, shapes: Any) -> torch.nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    observed = prepare_pt2e(program.module(), models.x86_quantizer())
    observed(example)
    return convert_pt2e(observed)


def convnext() -> torch.nn.Module:
    return timm.create_model("convnext_tiny", depths=(1, 1, 0, 0), dims=(16, 32, 32, 32), num_classes=16)


def nfnet() -> torch.nn.Module:
    from timm.models import nfnet

    small = {"depths": (1,), "channels": (64,), "stem_type": "3x3", "group_size": 8, "num_features": 64}
    return nfnet.NormFreeNet(dataclasses.replace(nfnet.model_cfgs["nfnet_l0"], **small), num_classes=16)


_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}

ARCHITECTURES: dict[str, Architecture] = {
    "BERT": of("bert"),
    "RoBERTa": of("roberta"),
    "XLM-RoBERTa-XL": of("xlm-roberta-xl"),
    "CamemBERT": of("camembert"),
    "data2vec-text": of("data2vec-text"),
    "LayoutLMv3": of("layoutlmv3", hidden_size=48, coordinate_size=8, shape_size=8, visual_embed=False),
    "MPNet": of("mpnet"),
    "ESM": of("esm", position_embedding_type="rotary", token_dropout=True, mask_token_id=3),
    "I-BERT": of("ibert"),
    "LUKE": of("luke"),
    "LiLT": of("lilt", hidden_size=48),
    "MarkupLM": of("markuplm", max_depth=4),
    "GPT-2": of("gpt2", prompts),
    "OPT": of("opt", prompts),
    "BioGPT": of("biogpt", prompts),
    "BLOOM": of("bloom", prompts),
    "Falcon with ALiBi": of("falcon", prompts, alibi=True),
    "Llama": of("llama", prompts),
    "LongT5": guarded(
        "longt5", translation, encoder_attention_type="transient-global", local_radius=4, global_block_size=4
    ),
    "ProphetNet": of("prophetnet", translation),
    "Mamba": guarded("mamba", prompts, fixed_axis="length"),
    "Mamba2": guarded("mamba2", prompts, num_heads=8),
    "Nemotron-H": guarded("nemotron_h", prompts, layers_block_type=["mamba", "attention", "mlp"]),
    "Qwen3.5": guarded("qwen3_5_text", prompts, head_dim=32, **_HYBRID),
    "xLSTM": guarded("xlstm", prompts, fixed_axis="length", hidden_size=128),
    "wav2vec2": speech("wav2vec2"),
    "HuBERT": speech("hubert"),
    "WavLM": speech("wavlm"),
    "SEW-D": speech("sew-d", position_buckets=8),
    "wav2vec2-BERT": of("wav2vec2-bert", spectra, feature_projection_input_dim=16),
    "Speech2Text": guarded(
        "speech_to_text", transcription, (9, 24, 60), input_feat_per_channel=16, conv_channels=32
    ),
    "DETR": detector("detr"),
    "Table Transformer": detector("table-transformer"),
    "Deformable DETR": detector("deformable_detr", num_feature_levels=2),
    "RT-DETR": detector(
        "rt_detr",
        (1, 2),
        fixed_axis="batch",
        **dict.fromkeys(("encoder_in_channels", "decoder_in_channels"), (32, 32)),
        encoder_hidden_dim=32,
        feat_strides=(4, 8),
        encode_proj_layers=(1,),
        num_feature_levels=2,
    ),
    "Mask2Former": detector(
        "mask2former",
        (1, 2, 3, 4),
        **dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"), 32),
        decoder_layers=2,
    ),
    "SAM": Architecture(sam, clicks),
    "ConvNeXt, ptq.quantize": Architecture(convnext, images, quantize=with_ptq),
    "ConvNeXt, PT2E": Architecture(convnext, images, quantize=with_pt2e),
    "NFNet, ptq.quantize": Architecture(nfnet, images, quantize=with_ptq),
    "NFNet, PT2E": Architecture(nfnet, images, quantize=with_pt2e),
    "X-MOD": of("xmod", default_language="en_XX"),
    "Mixtral": of("mixtral", prompts),
    "Qwen3-MoE": of("qwen3_moe", prompts),
    "DeepSeek-V3.2": guarded(
        "deepseek_v32",
        prompts,
        first_k_dense_replace=0,
        num_key_value_heads=4,
        v_head_dim=8,
        index_topk=8,
        index_head_dim=8,
        index_n_heads=32,  # with few, scores tie at 0, and topk may take any of those
        **_LATENT,
    ),
}
