"""Generated videos and datasets, and ways to run and compare extractions."""

import csv
import json
import math
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import egocache

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real recordings in ../shared/data")

STAGE_FILES = {path.stem: str(path) for path in (ROOT / "tests/stages").glob("*.py")}
CHEAP = [STAGE_FILES[name] for name in ("loudness", "colour", "grey")]
CHEAP_INPUTS = {"audio": "loudness", "lips": "colour", "pose": "grey", "psa": False}
TINY_WHISPER = {"whisper.model": "openai/whisper-tiny"}


def write_video(path, pictures, sounds=(), rate_hz=48000, codec="libx264", keyframe_interval=15):
    """`pictures` is (seconds, RGB array) pairs, and `sounds` is (seconds, mono waveform) pairs."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        if pictures:
            video = file.add_stream(codec, rate=30, options={"crf": "10", "g": str(keyframe_interval)})
            video.height, video.width = pictures[0][1].shape[:2]
            video.time_base = video.codec_context.time_base = Fraction(1, 30000)
        if sounds:
            audio = file.add_stream("aac" if path.suffix == ".mp4" else "pcm_s16le", rate=rate_hz, layout="mono")
        for time_s, picture in pictures:
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = round(time_s * 30000), Fraction(1, 30000)
            file.mux(video.encode(frame))
        for time_s, waveform in sounds:
            for start in range(0, len(waveform), 1024):
                frame = av.AudioFrame.from_ndarray(waveform[None, start : start + 1024].astype("f4"), "flt", "mono")
                frame.pts, frame.time_base = round(time_s * rate_hz) + start, Fraction(1, rate_hz)
                frame.sample_rate = rate_hz
                file.mux(audio.encode(frame))
        for stream in file.streams:
            file.mux(stream.encode(None))
    return path


def flat(colour, height=48, width=64):
    return np.full((height, width, 3), colour, dtype=np.uint8)


def write_random_video(path, seed, seconds=2):
    rng = np.random.default_rng(seed)
    pictures = [(frame / 30, flat(rng.integers(30, 220, 3))) for frame in range(30 * seconds)]
    return write_video(path, pictures, [(0, rng.normal(0, 0.1, 48000 * seconds))])


def write_tables(folder, clips, utterances, boxes=()):
    """Each table is a list of dicts."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in ("clips", clips), ("utterances", utterances), ("boxes", boxes):
        if rows:
            with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, list(rows[0]))
                writer.writeheader()
                writer.writerows(rows)
    return folder


def still_boxes(clip, start_s, end_s, box=(16, 8, 24, 24), person="a"):
    place = dict(zip(("x", "y", "width", "height"), box, strict=True))
    ticks = range(math.floor(start_s * 4), math.ceil(end_s * 4) + 1)
    return [{"clip": clip, "person": person, "time": tick / 4, **place} for tick in ticks]


def one_clip(folder, media, start_s, end_s, box=(16, 8, 24, 24)):
    utterance = {"clip": "c", "speaker": "a", "start": start_s, "end": end_s}
    return write_tables(folder, [{"clip": "c", "media": media}], [utterance], still_boxes("c", start_s, end_s, box))


class Dataset:
    """Editable tables of short clips, each with two labelled utterances and one of the wearer's."""

    def __init__(self, folder, clip_count=3):
        self.folder, self.clips, self.utterances, self.boxes = folder, [], [], []
        for _ in range(clip_count):
            self.add_clip()
        self.save()

    def add_clip(self, name=None):
        index = len(self.clips)
        name = name or f"clip{index}"
        write_random_video(self.folder / f"{index}.mp4", seed=index)
        self.clips.append({"clip": name, "media": f"{index}.mp4", "split": "train", "wearer": "me"})
        for speaker, start, end, label in ("a", 0.1, 0.7, 1), ("me", 0.7, 0.9, ""), ("a", 0.9, 1.8, 0):
            self.utterances.append({"clip": name, "speaker": speaker, "start": start, "end": end, "label": label})
        self.boxes += still_boxes(name, 0, 1.25)
        return name

    def save(self):
        return write_tables(self.folder, self.clips, self.utterances, self.boxes)


def only_features(cache, stage):
    opened = egocache.open(cache)
    (utterance,) = opened.utterances.id
    return opened.read(stage, utterance)


def snapshot(cache, stages=("loudness", "colour", "grey")):
    """Every feature as bytes, by stage and utterance."""
    opened = egocache.open(cache)
    return {(stage, name): as_bytes(opened.read(stage, name)) for stage in stages for name in opened.utterances.id}


def as_bytes(features):
    return features.values.tobytes(), features.times.tobytes(), features.present.tobytes()


def cosines(left, right):
    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
    return (left * right).sum(-1) / np.linalg.norm(left, axis=-1) / np.linalg.norm(right, axis=-1)


def command_line(*words):
    return [sys.executable, "-m", "egocache", *map(str, words)]


def run_cli(*words, **options):
    return subprocess.run(command_line(*words), capture_output=True, text=True, check=False, **options)


def run_json(*words, status=0, **options):
    result = run_cli(*words, "--json", **options)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def stage_options(stages=CHEAP):
    return [word for stage in stages for word in ("--stage", stage)]
