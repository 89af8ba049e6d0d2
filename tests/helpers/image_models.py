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


def save_open_clip(folder, vision):
    import open_clip

    torch.manual_seed(0)
    text = {"layers": 1, "width": 16, "heads": 1, "vocab_size": 8}
    config = {"embed_dim": 24, "vision_cfg": vision, "text_cfg": text}
    inputs = {"mean": [0.5, 0.4, 0.3], "std": [0.5, 0.4, 0.3], "interpolation": "bilinear"}
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": inputs}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
