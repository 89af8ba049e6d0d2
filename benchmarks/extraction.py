"""Times `egocache extract` beside its `--dry-run` estimate and the usual pipeline, on a generated clip.

The clip is 1080p VP9 with Ego4D's density: an utterance of 2.3 s every 4.3 s, and a third of the faces
missing. The usual pipeline dumps every frame as JPEG and runs stock float32 models in batches of 32.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import open_clip
import torch
import transformers
from PIL import Image
from skimage.data import astronaut

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import still_boxes, write_tables

import egocache

FACE_BOX = (878, 368, 94, 110)
LIP_CORNERS = (897, 420, 951, 474)
BATCH = 32


def generate(folder: Path, seconds: int) -> None:
    rng = np.random.default_rng(0)
    scenery = Image.fromarray(rng.integers(0, 255, (40, 200, 3), dtype=np.uint8)).resize((6000, 1080))
    with av.open(folder / "clip.mp4", "w") as file:
        options = {"crf": "18", "g": "128", "deadline": "realtime", "cpu-used": "8", "tile-columns": "2"}
        video = file.add_stream("libvpx-vp9", rate=30, width=1920, height=1080, bit_rate=0, options=options)
        audio = file.add_stream("aac", rate=48000, layout="mono")
        for frame in range(30 * seconds):
            picture = scenery.crop((frame % 4000, 0, frame % 4000 + 1920, 1080))
            picture.paste(Image.fromarray(astronaut()), (700, 300))
            file.mux(video.encode(av.VideoFrame.from_image(picture)))
        sound = av.AudioFrame.from_ndarray(rng.normal(0, 0.05, (1, 48000 * seconds)).astype("f4"), "flt", "mono")
        sound.sample_rate, sound.pts = 48000, 0
        file.mux([*audio.encode(sound), *audio.encode(None), *video.encode(None)])
    starts = np.arange(1, seconds - 2.3, 4.3).round(1)
    utterances = [{"clip": "c", "speaker": "a", "start": start, "end": round(start + 2.3, 1)} for start in starts]
    seen = [start for index, start in enumerate(starts) if index % 3 != 2]
    boxes = [box for start in seen for box in still_boxes("c", start, start + 2.3, FACE_BOX)]
    write_tables(folder, [{"clip": "c", "media": "clip.mp4"}], utterances, boxes)


@torch.no_grad()
def usual_whisper(folder: Path, cache) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-small").encoder.eval()
    extractor = transformers.WhisperFeatureExtractor()
    with av.open(folder / "clip.mp4") as file:
        resampler = av.AudioResampler("flt", "mono", 16000)
        sound = np.hstack([out.to_ndarray()[0] for frame in file.decode(audio=0) for out in resampler.resample(frame)])
    waveforms = [sound[int(row.start * 16000) : int(row.end * 16000)] for row in cache.utterances.itertuples()]
    for start in range(0, len(waveforms), BATCH):
        model(extractor(waveforms[start : start + BATCH], sampling_rate=16000, return_tensors="pt").input_features)


@torch.no_grad()
def usual_clip(folder: Path, cache) -> None:
    """It is given the lips' place, so it pays nothing for landmarks."""
    model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
    with av.open(folder / "clip.mp4") as file:
        file.streams.video[0].thread_type = "AUTO"
        for index, frame in enumerate(file.decode(video=0)):
            frame.to_image().save(folder / f"{index}.jpg", quality=95)
    lips = [cache.read("clip", name) for name in cache.utterances.id]
    frames = [round(30 * time_s) for each in lips for time_s in each.times[each.present]]
    for start in range(0, len(frames), BATCH):
        crops = [Image.open(folder / f"{index}.jpg").crop(LIP_CORNERS) for index in frames[start : start + BATCH]]
        model.eval().encode_image(torch.stack([preprocess(crop) for crop in crops]))


def timed(*arguments: object) -> tuple[float, str]:
    started_s = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started_s, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="the clip's length")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        generate(folder, seconds)
        for stage, usual in ("whisper", usual_whisper), ("clip", usual_clip):
            extract = "-m", "egocache", "extract", folder, "--stage", stage, "--cache", folder / "cache", "--json"
            estimate = json.loads(timed(*extract, "--dry-run")[1])
            ours_s, _ = timed(*extract)
            started_s = time.perf_counter()
            usual(folder, egocache.open(folder / "cache"))
            usual_s = time.perf_counter() - started_s
            recipes = {each["recipe"] for each in estimate["stages"]}
            size_bytes = sum(r.size_bytes for r in egocache.status(folder / "cache").recipes if r.recipe in recipes)
            print(
                f"{stage}: {ours_s:.1f} s (estimated {estimate['seconds']:.1f} s), usual pipeline {usual_s:.1f} s; "
                f"{size_bytes / 1e6:.2f} MB (estimated {estimate['size_bytes'] / 1e6:.2f} MB)",
                flush=True,
            )


if __name__ == "__main__":
    main()
