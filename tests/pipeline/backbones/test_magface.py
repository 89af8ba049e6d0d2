"""MagFace, on seeded checkpoints in its authors' layouts. The trained weights are not available to tests."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from skimage.data import astronaut
from skimage.transform import SimilarityTransform
from support import cosines, one_clip, only_features, write_video
from torch.nn import functional

import egocache
from egocache.cache_schema.clip import Media
from egocache.pipeline.backbones.magface import IResNet, load_face_model, read_checkpoint
from egocache.pipeline.backbones.mtcnn import LandmarkFinder
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.builtin.magface import aligned_crops
from egocache.pipeline.faces import Face
from egocache.pipeline.media.video import pictures_at
from egocache.support.errors import InputError

BOX = np.array([178.0, 68, 94, 110])
TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
CPU = torch.device("cpu")


def published_names(counts):
    norms, weights = ["bn1", "bn2", "features"], ["conv1", "prelu", "fc"]
    for layer, count in enumerate(counts, 1):
        norms += [f"layer{layer}.{block}.bn{index}" for block in range(count) for index in (1, 2, 3)]
        weights += [f"layer{layer}.{block}.{name}" for block in range(count) for name in ("conv1", "prelu", "conv2")]
        norms.append(f"layer{layer}.0.downsample.1")
        weights.append(f"layer{layer}.0.downsample.0")
    parts = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    return {"fc.bias", *(f"{name}.weight" for name in weights), *(f"{name}.{part}" for name in norms for part in parts)}


def save(path, tensors, prefix="features.module."):
    """With the identity classifier and the trainer's other entries."""
    state = {prefix + name: tensor for name, tensor in tensors.items()} | {"module.fc.weight": torch.ones(512, 9)}
    torch.save({"epoch": 25, "arch": "iresnet", "state_dict": state, "optimizer": {"state": {}}}, path)
    return path


@pytest.mark.parametrize(
    ("depth", "counts", "tensor_count", "millions"),
    [(18, (2, 2, 2, 2), 187, 24.0), (50, (3, 4, 14, 3), 475, 43.6), (100, (3, 13, 30, 3), 925, 65.2)],
)
@pytest.mark.parametrize("prefix", ["features.module.", "module.features."])
def test_each_depth_and_layout_loads_with_the_published_tensors(
    tmp_path, depth, counts, tensor_count, millions, prefix
):
    with torch.device("meta"):
        shapes = IResNet(depth).state_dict()
    hollow = {name: torch.ones((), dtype=tensor.dtype).expand(tensor.shape) for name, tensor in shapes.items()}
    model = read_checkpoint(save(tmp_path / "magface.pth", hollow, prefix))
    assert model.state_dict().keys() == published_names(counts)
    assert len(model.state_dict()) == tensor_count
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    torch.manual_seed(0)
    tensors = IResNet(18).state_dict()
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn_like(tensor)
        if name.startswith("bn1.running_var"):  # small enough for epsilon to matter
            tensor *= 1e-4
    return tensors, save(tmp_path_factory.mktemp("magface") / "magface.pth", tensors)


def by_the_description(tensors, images):
    """iResNet-18 from bare operations."""

    def norm(features, name):
        statistics = (tensors[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(features, *statistics, eps=2e-5)

    def convolve(features, name, stride=1, padding=1):
        return functional.conv2d(features, tensors[f"{name}.weight"], None, stride, padding)

    x = functional.prelu(norm(convolve(images, "conv1"), "bn1"), tensors["prelu.weight"])
    for block, stride in [(f"layer{layer}.{index}", 2 - index) for layer in (1, 2, 3, 4) for index in (0, 1)]:
        y = norm(convolve(norm(x, f"{block}.bn1"), f"{block}.conv1"), f"{block}.bn2")
        y = norm(
            convolve(functional.prelu(y, tensors[f"{block}.prelu.weight"]), f"{block}.conv2", stride), f"{block}.bn3"
        )
        x = y + (x if stride == 1 else norm(convolve(x, f"{block}.downsample.0", 2, 0), f"{block}.downsample.1"))
    return norm(functional.linear(norm(x, "bn2").flatten(1), tensors["fc.weight"], tensors["fc.bias"]), "features")


def aligned_by_opencv(picture, points):
    transform = SimilarityTransform.from_estimate(points - 0.5, TEMPLATE)  # OpenCV centres pixels on whole numbers
    return cv2.warpAffine(picture, transform.params[:2], (112, 112))


def landmarks_of(picture):
    face = Face.take(picture, BOX)
    return face, LandmarkFinder(Runtime(CPU, torch.float32))([face])[0]


def test_alignment_equals_opencvs_and_undoes_a_roll():
    crops = []
    for degrees in 0, 20:
        picture = np.asarray(Image.fromarray(astronaut()).rotate(degrees, Image.Resampling.BICUBIC, center=(225, 123)))
        face, points = landmarks_of(picture)
        crops.append(aligned_crops([face], points, np.array([False]))[0].astype(float))
        assert abs(crops[-1] - aligned_by_opencv(picture, points[0])).mean() < 1
    by_box = aligned_crops([face], points, np.array([True]))[0]
    assert abs(crops[1] - crops[0]).mean() < 0.5 * abs(by_box - crops[0]).mean()


def test_the_stage_gives_the_network_bgr_and_keeps_the_magnitude(tmp_path, seeded):
    tensors, weights = seeded
    video = write_video(tmp_path / "v.mkv", [(0, astronaut()), (0.5, np.full_like(astronaut(), 90))])
    data = one_clip(tmp_path / "data", video, 0, 0.52, BOX)
    egocache.extract(data, stages=["magface"], settings={"magface.weights": str(weights)}, float32=True)
    (picture,) = pictures_at(Media(path=str(video)), [0])
    crop = aligned_crops([(found := landmarks_of(picture))[0]], found[1], np.array([False]))
    expected = by_the_description(tensors, torch.from_numpy(crop).flip(-1).permute(0, 3, 1, 2) / 255)[0]
    cached = only_features("cache", "magface")
    np.testing.assert_allclose(cached.values[0], expected, rtol=2e-3, atol=1e-4 * expected.norm().item())
    assert cached.extras["quality"][0] == pytest.approx(expected.norm().item(), rel=1e-4)
    assert cached.present.all()
    assert cached.extras["from_box"].tolist() == [False, True]
    assert cosines(load_face_model(weights, Runtime(CPU, torch.bfloat16))(crop)[0], expected) > 0.999


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.pop("layer3.1.bn2.bias"),
        lambda tensors: tensors.update({"layer4.2.conv2.weight": torch.ones(1)}),
        lambda tensors: tensors.update({"fc.bias": torch.ones(256)}),
        lambda tensors: tensors.update({"fc.bias": np.random.default_rng()}),  # would need pickled code to run
    ],
)
def test_checkpoints_load_strictly(tmp_path, seeded, edit):
    tensors = {name: tensor.new_ones(()).expand(tensor.shape) for name, tensor in seeded[0].items()}
    edit(tensors)
    with pytest.raises(InputError, match=r"edited\.pth is not a MagFace checkpoint"):
        read_checkpoint(save(tmp_path / "edited.pth", tensors))
