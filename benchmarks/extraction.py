"""Times `egocache.extract` beside the usual pipeline, on generated VP9 and on real footage, with Ego4D's density.

The usual pipeline dumps every frame as JPEG and runs stock float32 models in batches of 32. It is given the crops'
places, so it pays nothing for landmarks. Both sides include loading their models, and neither includes imports.
"""

import argparse
import re
import tempfile
from pathlib import Path

import egocache  # isort: skip  # before torch, as the command has it; the baseline gets the same thread setting
import av
import numpy as np
import open_clip
import pandas as pd
import torch
from PIL import Image
from simulation.ego4d_like import adopt, generate, read_sound
from simulation.measuring import (
    BATCH,
    CLIP,
    DEVICE,
    SHARED,
    WHISPER,
    cosines,
    hardware,
    in_batches,
    new_pose_model,
    published_or_seeded,
    stock_whisper_steps,
    timed,
    warm_up,
)
from torchvision import transforms

from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Steps
from egocache.pipeline.backbones.image_model import ImageModel, ImageSettings
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.builtin.clip import ClipLips, lip_squares
from egocache.pipeline.builtin.landmarks import MIN_CONFIDENCE
from egocache.pipeline.builtin.sixdrepnet import head_squares
from egocache.pipeline.faces import Face, crop_all
from egocache.pipeline.media.video import pictures_at
from egocache.support.hardware import fastest_dtype

INPUTS = ["1080p-13s", "1080p-60s", "1440p-60s", *SHARED.glob("video/windy_selfie_rotated.mp4")]
ALL = ["whisper", "clip", "sixdrepnet"]
EXACT = {"whisper.padding_stride": 1}
ROWS = {  # stages, settings, float32
    "all, thinned Whisper": (ALL, {"whisper.padding_stride": 5}, False),
    "all, exact Whisper": (ALL, EXACT, False),
    "clip": (["clip"], {}, False),
    "all, exact Whisper, float32": (ALL, EXACT, True),
}


def save_seeded_pose_model(path: Path) -> Path:
    torch.manual_seed(0)
    model = new_pose_model()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(model.state_dict(), path)
    return path


def usual_whisper(model: str, video: Path, utterances: pd.DataFrame) -> list[np.ndarray]:
    sound = read_sound(video)
    spans = (16000 * utterances[["start", "end"]].to_numpy()).round().astype(int)
    return stock_whisper_steps(model, [sound[start:stop] for start, stop in spans])


def dump_frames(video: Path, folder: Path) -> None:
    with av.open(video) as file:
        file.streams.video[0].thread_type = "AUTO"
        for index, frame in enumerate(file.decode(video=0)):
            picture = frame.to_image().rotate(frame.rotation, expand=True) if frame.rotation else frame.to_image()
            picture.save(folder / f"{index}.jpg", quality=95)


def usual_clip(model: str, crops: list, read) -> list[np.ndarray]:
    name, tag = ("ViT-B-32-quickgelu", "openai") if model == CLIP else (f"local-dir:{model}", None)
    network, _, preprocess = open_clip.create_model_and_transforms(name, pretrained=tag, device=DEVICE)
    encode = network.eval().encode_image
    return in_batches(crops, lambda batch: encode(torch.stack([preprocess(read(each)) for each in batch]).to(DEVICE)))


def usual_pose(weights: Path, crops: list, read) -> list[np.ndarray]:
    network = new_pose_model().to(DEVICE)
    network.load_state_dict(torch.load(weights))
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    preprocess = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])
    return in_batches(crops, lambda batch: network(torch.stack([preprocess(read(each)) for each in batch]).to(DEVICE)))


def cached(cache: Path, stage: str, column: str = "values") -> np.ndarray:
    """The steps that are present, in order of time."""
    opened = egocache.open(cache)
    features = [opened.read(stage, each) for each in opened.utterances.sort_values("start").id]
    return np.concatenate([{"values": each.values, **each.extras}[column][each.present] for each in features])


def measure(data: Path, scratch: Path) -> None:
    video, boxes = data / "clip.mp4", pd.read_csv(data / "boxes.csv")
    utterances, frames = pd.read_csv(data / "utterances.csv"), (30 * boxes.time).round().astype(int).tolist()
    whisper, clip = (published_or_seeded(name, scratch) for name in (WHISPER, CLIP))
    pose_weights = save_seeded_pose_model(scratch / "pose.pth")
    models = {"whisper.model": whisper, "clip.model": clip, "sixdrepnet.weights": str(pose_weights)}
    with av.open(video) as file:
        print(f"{data.name}: {file.bit_rate / 1e6:.0f} Mbit/s, {len(utterances)} utterances, {len(frames)} faces")

    with timed() as decoding:
        pictures = pictures_at(Media(path=str(video)), frames)
        faces = list(map(Face.take, pictures, boxes[["x", "y", "width", "height"]].to_numpy()))
    egocache.extract(data, stages=["landmarks"], settings={"landmarks.min_confidence": 0}, cache=scratch / "places")
    points, confidence = (cached(scratch / "places", "landmarks", column) for column in ("values", "confidence"))
    landmarks = Steps(None, None, confidence >= MIN_CONFIDENCE, {"values": points})
    lips, heads = lip_squares(faces, landmarks, margin=0.2), head_squares(faces, margin=0.2)
    lip_crops = crop_all(faces, lips, 224, Image.Resampling.BICUBIC)
    with timed() as model_alone:
        runtime = Runtime(DEVICE, fastest_dtype(DEVICE), ClipLips.batch_sizes[DEVICE.type])
        encoder = ImageModel.of(ImageSettings(model=clip)).load(runtime)
        runtime.in_batches(len(faces), lambda batch: encoder(lip_crops[batch]))
    print(f"decoding alone {decoding}; CLIP alone {model_alone}")

    def read_jpeg(place: tuple) -> Image.Image:
        frame, (x, y, side) = place
        return Image.open(scratch / f"{frame}.jpg").crop((x - side / 2, y - side / 2, x + side / 2, y + side / 2))

    with timed() as dump:
        dump_frames(video, scratch)
    with timed() as hearing:
        stock_steps = usual_whisper(whisper, video, utterances)
    with timed() as lip_reading:
        usual_clip(clip, list(zip(frames, lips, strict=True)), read_jpeg)
    with timed() as posing:
        usual_pose(pose_weights, list(zip(frames, heads, strict=True)), read_jpeg)
    usual = {"clip": dump + lip_reading, "all": dump + hearing + lip_reading + posing}
    print(f"usual: JPEG dump {dump}; Whisper {hearing}; CLIP {lip_reading}; 6DRepNet {posing}; all {usual['all']}")

    # Agreement is on crops that have not been through JPEG.
    sample = np.linspace(0, len(faces) - 1, BATCH).astype(int)
    stock_lips = usual_clip(clip, lip_crops[sample], Image.fromarray)
    head_crops = crop_all([faces[index] for index in sample], heads[sample], 224, Image.Resampling.BILINEAR)
    stock_rotations = np.array(usual_pose(pose_weights, head_crops, Image.fromarray))
    for name, (stages, settings, float32) in ROWS.items():
        own_models = {key: model for key, model in models.items() if key.partition(".")[0] in stages}
        with timed() as ours:
            egocache.extract(data, stages=stages, settings=own_models | settings, float32=float32, cache=scratch / name)
        line = f"{name}: {ours.against(usual['all' if stages == ALL else 'clip'])}"
        line += f"; CLIP cosine {cosines(cached(scratch / name, 'clip')[sample], stock_lips).mean():.4f}"
        if stages == ALL:
            rotations = cached(scratch / name, "sixdrepnet", "rotation")[sample]
            degrees = np.degrees(np.linalg.norm(rotations - stock_rotations, axis=(1, 2)) / 2**0.5)  # for small angles
            line += f", Whisper {cosines(cached(scratch / name, 'whisper'), stock_steps).mean():.4f}"
            line += f", pose off by {degrees.mean():.2f} degrees"
        else:
            line += f"; {ours.wall_s / (model_alone + decoding).wall_s:.2f} of the model's time plus decoding's"
        print(line, flush=True)


def prepare(data: Path, given: Path) -> None:
    if size := re.fullmatch(r"(\d+)p-(\d+)s", given.name):
        generate(data, seconds=int(size[2]), height=int(size[1]))
    else:
        adopt(data, given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=INPUTS, help="HEIGHTp-SECONDSs to generate, or a video file")
    parser.add_argument("--clips", type=Path, help="a folder in which prepared clips are kept for the next run")
    options = parser.parse_args()
    print(hardware())
    warm_up()
    for given in map(Path, options.inputs):
        with tempfile.TemporaryDirectory() as name:
            data = (options.clips or Path(name)) / given.stem
            if not (data / "boxes.csv").exists():
                prepare(data, given)
            measure(data, Path(name))


if __name__ == "__main__":
    main()
