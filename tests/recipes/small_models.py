"""What each recipe downloads, as a small model of the same library with random weights."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

NARROW = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer():
    """A token for each character."""
    letters = Tokenizer(models.WordLevel({chr(code): code for code in range(128)}, unk_token="?"))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="\0", model_max_length=24)


def pipeline():
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        sample_size=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        mid_block_type=None,
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=1,
        cross_attention_dim=32,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(2,) * 4,
        layers_per_block=0,
        norm_num_groups=1,
        mid_block_add_attention=False,
    )
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=128, **NARROW))
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    vae, text, unet = (each.half().eval() for each in (vae, text, unet))
    return diffusers.StableDiffusionPipeline(vae, text, tokenizer(), unet, scheduler, None, None, None, False)


def with_batch_statistics(model, run):
    """Untrained norms would let the activations fade to nothing."""
    for each in model.modules():
        if isinstance(each, torch.nn.BatchNorm2d):
            each.momentum = 1.0
    with torch.no_grad():
        run(model.train())
    return model.eval()


def yolo():
    """One block of each kind that YOLO11 has, on two levels."""
    from ultralytics.nn.tasks import DetectionModel

    backbone = [
        [-1, 1, "Conv", [16, 3, 4]],
        [-1, 1, "C3k2", [32, False, 0.5]],
        [-1, 1, "Conv", [64, 3, 2]],
        [-1, 1, "SPPF", [128, 5]],
        [-1, 1, "C2PSA", [128]],
    ]
    head = [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 1], 1, "Concat", [1]],
        [[-1, 4], 1, "Detect", ["nc"]],
    ]
    model = DetectionModel({"nc": 4, "backbone": backbone, "head": head}, verbose=False)
    for classes in model.model[-1].cv3:
        torch.nn.init.constant_(classes[-1].bias, -1.5)  # so that some boxes pass the threshold
    return with_batch_statistics(model, lambda each: each(torch.rand(4, 3, 64, 64)))


def retinanet():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((16, 32),), ((1.0,),))
    model = RetinaNet(backbone, 3, 64, 96, anchor_generator=anchors, score_thresh=0.5, topk_candidates=50)
    for each in model.head.modules():
        if isinstance(each, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(each.weight)
            torch.nn.init.zeros_(each.bias)
    return model


def faster_rcnn():
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.ops import MultiScaleRoIAlign

    body = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Conv2d(8, 8, 2, 2))
    backbone = BackboneWithFPN(body, {"0": "0", "1": "1"}, [8, 8], 8)
    anchors, pool = AnchorGenerator(((16,),) * 3, ((1.0,),) * 3), MultiScaleRoIAlign(["0", "1"], 3, 2)
    return FasterRCNN(backbone, 3, 64, 96, rpn_anchor_generator=anchors, box_roi_pool=pool).eval()


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        vocab_size=128,
        d_model=32,
        max_source_positions=20,
        init_std=0.3,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def bert():
    return transformers.BertModel(transformers.BertConfig(vocab_size=128, **NARROW)).half().eval()


def causal(kind, **more):
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.3, eos_token_id=None, **{"vocab_size": 128, **NARROW, **more}
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
