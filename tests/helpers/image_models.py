"""Tiny seeded image models, saved as their libraries publish them."""

import json

import timm
import torch
from safetensors.torch import save_file


def save_timm(folder, architecture="test_resnet", size=(3, 64, 48), **options):
    torch.manual_seed(0)
    inputs = {"input_size": size, "mean": (0.3, 0.5, 0.6), "std": (0.2, 0.3, 0.4), "interpolation": "bilinear"}
    model = timm.create_model(architecture, pretrained_cfg_overlay=inputs, **options).eval()
    timm.models.save_for_hf(model, folder, model_args=options or None, safe_serialization=True)
    return model


def save_transformers(folder, kind):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vit = sizes | {"image_size": 32, "patch_size": 16}
    model = {
        "Dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**vit)),
        "ViT": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**vit)),
        "CLIP": lambda: transformers.CLIPModel(
            transformers.CLIPConfig(text_config=sizes, vision_config=vit, projection_dim=8)
        ),
        "ResNet": lambda: transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8, 12], depths=[1, 1])),
    }[kind]().eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.2, 0.4, 0.6])
    for part in model, processor:
        part.save_pretrained(folder)
    return model, processor


def save_open_clip(folder, vision):
    import open_clip

    torch.manual_seed(0)
    text = {"layers": 1, "width": 16, "heads": 1, "vocab_size": 8}
    config = {"embed_dim": 24, "vision_cfg": vision, "text_cfg": text}
    inputs = {"mean": [0.5, 0.4, 0.3], "std": [0.5, 0.4, 0.3], "interpolation": "bilinear"}
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": inputs}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
