"""A generated clip with Ego4D's codec and density: 2.3 s of speech in every 4.3 s, a third of it without a face."""

import shutil
from importlib.resources import files
from pathlib import Path

import av
import numpy as np
import pandas as pd
from PIL import Image
from skimage.data import astronaut

import egocache
from egocache.cache_schema.catalog import read_boxes

UTTERANCE_S, PERIOD_S = 2.3, 4.3
_FACE_BOX = np.array([178, 68, 94, 110])  # in the portrait
_PORTRAIT_SCALE = 2
_GRAIN_FRAMES = 7
_BOX_COLUMNS = "x", "y", "width", "height"


def read_sound(path: Path) -> np.ndarray:
    """16 kHz mono. It goes through integers, or a downmix could exceed full scale."""
    with av.open(path) as file:
        resampler = av.AudioResampler("s32", "mono", 16000)
        pieces = [out.to_ndarray()[0] for frame in file.decode(audio=0) for out in resampler.resample(frame)]
    return np.hstack(pieces).astype(np.float32) / np.float32(2**31)


def generate(folder: Path, seconds: int, height: int) -> None:
    """Tables and `clip.mp4`: a portrait that drifts over moving scenery, with grain, and the demo's speech."""
    width, rng = 1920, np.random.default_rng(0)
    scenery = Image.fromarray(rng.integers(40, 215, (150, 700, 3), dtype=np.uint8)).resize((6000, height))
    portrait = Image.fromarray(astronaut().clip(8, 247)).resize((512 * _PORTRAIT_SCALE,) * 2).crop((0, 0, 900, 700))
    grain = rng.integers(0, 6, (_GRAIN_FRAMES, height, width, 1), dtype=np.uint8).repeat(3, axis=3)
    corners = np.rint((500, 200) + 90 * np.sin(np.arange(30 * seconds)[:, None] / (23, 37))).astype(int)
    clips = sorted(Path(str(files("egocache.demo")), "sample/v2/clips").glob("*.mp4"))
    speech = np.resize(np.hstack([read_sound(path) for path in clips[:4]]), 16000 * seconds)

    folder.mkdir(parents=True, exist_ok=True)
    with av.open(folder / "clip.mp4", "w") as file:
        options = {"crf": "18", "g": "128", "deadline": "realtime", "cpu-used": "8", "tile-columns": "2"}
        video = file.add_stream("libvpx-vp9", rate=30, width=width, height=height, bit_rate=0, options=options)
        audio = file.add_stream("aac", rate=48000, layout="mono")
        for frame, corner in enumerate(corners.tolist()):
            picture = scenery.crop((3 * frame % 4000, 0, 3 * frame % 4000 + width, height))
            picture.paste(portrait, corner)
            file.mux(video.encode(av.VideoFrame.from_ndarray(np.asarray(picture) + grain[frame % _GRAIN_FRAMES])))
        sound = av.AudioFrame.from_ndarray(speech[None], "flt", "mono")
        sound.sample_rate, sound.pts = 16000, 0
        file.mux([*audio.encode(sound), *audio.encode(None), *video.encode(None)])

    write_tables(folder, _PORTRAIT_SCALE * _FACE_BOX + np.pad(corners, ((0, 0), (0, 2))))


def adopt(folder: Path, video: Path) -> None:
    """The same tables for real footage, with the largest face that is detected as the speaker's."""
    folder.mkdir(parents=True, exist_ok=True)
    egocache.extract(shutil.copyfile(video, folder / "clip.mp4"), stages=["faces"], cache=folder / "detected")
    cache = egocache.open(folder / "detected")
    found = read_boxes(cache.store, cache.clip("clip.mp4").annotations["faces"])
    faces = pd.DataFrame(found.xywh, found.time_ms / 1000, _BOX_COLUMNS).sort_values("width").groupby(level=0).last()
    times_s = np.arange(0, faces.index[-1], 1 / 30)
    write_tables(folder, np.column_stack([np.interp(times_s, faces.index, faces[name]) for name in faces]))


def write_tables(folder: Path, boxes: np.ndarray) -> None:
    """`boxes` has a row for every frame."""
    starts_s = np.arange(1, len(boxes) / 30 - UTTERANCE_S, PERIOD_S).round(1)
    seen = [
        round(30 * start_s) + np.arange(round(30 * UTTERANCE_S)) for i, start_s in enumerate(starts_s) if i % 3 != 1
    ]
    frames = np.concatenate(seen)
    tables = {
        "clips": {"media": ["clip.mp4"]},
        "utterances": {"speaker": "a", "start": starts_s, "end": (starts_s + UTTERANCE_S).round(1)},
        "boxes": {"person": "a", "time": frames / 30, **dict(zip(_BOX_COLUMNS, boxes[frames].T, strict=True))},
    }
    for name, columns in tables.items():
        pd.DataFrame({"clip": "c", **columns}).to_csv(folder / f"{name}.csv", index=False)
