"""Any open_clip, timm or transformers model as a stage's backbone."""

import json

import numpy as np
import open_clip
import pytest
import timm
import torch
from image_models import save_open_clip, save_timm, save_transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage.data import astronaut
from support import one_clip, only_features, write_video

import egocache
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.video import pictures_at
from egocache.support.errors import InputError

TOWERS = {
    "vit": {"image_size": 48, "patch_size": 16, "width": 64, "layers": 2},
    "resnet": {"image_size": 64, "width": 16, "layers": [1, 1, 1, 1]},
    "timm": {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": ""},
}


@pytest.fixture
def face(tmp_path):
    """Ingests one frame, and gives the pixels of its face box."""
    video = write_video(tmp_path / "v.mkv", [(t, astronaut()[:256, 128:384].copy()) for t in (0, 0.25)])
    egocache.ingest(one_clip(tmp_path / "data", video, 0, 0.03, (40, 60, 120, 120)))
    (picture,) = pictures_at(Media(path=str(video)), [0])
    return Image.fromarray(picture[60:180, 40:160])


def embed(folder, library, stage="clip-face"):
    settings = {f"{stage}.model": str(folder), f"{stage}.library": library, f"{stage}.margin": 0}
    egocache.extract(stages=[stage], settings=settings, float32=True)
    return only_features("cache", stage).values


@pytest.mark.parametrize("tower", TOWERS)
def test_an_open_clip_model_gives_what_open_clip_gives(tmp_path, face, tower):
    save_open_clip(tmp_path / "model", TOWERS[tower])
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{tmp_path / 'model'}")
    with torch.no_grad():
        stock = model.eval().encode_image(preprocess(face)[None])
    np.testing.assert_allclose(embed(tmp_path / "model", "open_clip"), stock, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "options"), [("test_resnet", {}), ("mobilenetv3_small_050", {}), ("test_vit", {"num_classes": 0})]
)
def test_a_timm_model_gives_what_timm_hands_its_classifier(tmp_path, face, architecture, options):
    model = save_timm(tmp_path / "model", architecture, (3, 160, 160), **options)
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1})
    with torch.no_grad():
        stock = model.forward_head(model.forward_features(preprocess(face)[None]), pre_logits=True)
    np.testing.assert_allclose(embed(tmp_path / "model", "timm"), stock, rtol=2e-3, atol=1e-5)
    assert embed(tmp_path / "model", "timm", stage="clip").shape == stock.shape


@pytest.mark.parametrize(
    ("kind", "library", "features"),
    [
        ("Dinov2", "timm", lambda model, pixels: model(pixels).pooler_output),
        ("ViT", "open_clip", lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0]),
        ("CLIP", "transformers", lambda model, pixels: model.get_image_features(pixels).pooler_output),
        ("ResNet", "timm", lambda model, pixels: model(pixels).pooler_output[..., 0, 0]),
    ],
)
def test_a_transformers_model_is_recognised_whichever_library_is_set(tmp_path, face, kind, library, features):
    model, processor = save_transformers(tmp_path / "model", kind)
    resized = face.resize((32, 32), Image.Resampling.BILINEAR)
    with torch.no_grad():
        stock = features(model, processor(resized, return_tensors="pt").pixel_values)
    np.testing.assert_allclose(embed(tmp_path / "model", library), stock, rtol=2e-3, atol=1e-4)


def test_another_normalisation_is_another_recipe(tmp_path, face):
    save_timm(tmp_path / "model")
    before, config = embed(tmp_path / "model", "timm"), json.loads((tmp_path / "model/config.json").read_text())
    config["pretrained_cfg"]["mean"] = [0, 0, 0]
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    assert not np.allclose(embed(tmp_path / "model", "timm"), before, rtol=0.01)


def test_a_model_with_a_missing_tensor_or_of_another_library_is_refused(tmp_path, face):
    save_timm(tmp_path / "model")
    with pytest.raises(InputError, match=r"no open_clip_config\.json.*library=timm"):
        embed(tmp_path / "model", "open_clip")
    tensors = load_file(tmp_path / "model/model.safetensors")
    del tensors["bn1.weight"]
    save_file(tensors, tmp_path / "model/model.safetensors")
    with pytest.raises(InputError, match=r"not an image model that timm can load.*bn1\.weight"):
        embed(tmp_path / "model", "timm")
    (tmp_path / "model/config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(InputError, match="not an image model that timm can load"):
        embed(tmp_path / "model", "timm")
