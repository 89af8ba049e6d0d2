"""Times EgoAdapt's features from video to a committed cache, beside OpenVINO, with Ego4D's density of speech and faces.

The peer's time is that of PyAV decoding the clip, plus that of OpenVINO on the same faces and utterances. It pays
nothing for landmarks, crops or storage. Loading the models is left out on both sides. 6DRepNet's weights are seeded.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import egocache  # isort: skip  # before torch, as the command has it
import av
import numpy as np
import pandas as pd
import torch
from simulation.ego4d_like import adopt, generate
from simulation.measuring import (
    CLIP,
    DEVICE,
    SHARED,
    WHISPER,
    Time,
    cosines,
    hardware,
    published_or_seeded,
    save_seeded_pose_model,
    timed,
)
from simulation.peer import HAS_PEER, Stock, openvino_time, stock_clip, stock_pose, stock_whisper

from egocache.pipeline.extraction.worker import Worker

INPUTS = ["1080p-13s", "1080p-60s", *SHARED.glob("video/windy_selfie_rotated.mp4")]
STAGES = ["whisper", "clip", "sixdrepnet"]  # and `landmarks`, which `clip` builds on
ROWS = {  # settings, and whether to be exact
    "exact": ({}, True),
    "default": ({"whisper.padding_stride": 5}, False),  # as it is by default, unless the weights are seeded
    "precision=int8": ({"whisper.padding_stride": 5, "whisper.precision": "int8", "clip.precision": "int8"}, False),
}


def stock_time(stock: Stock, batches: list[torch.Tensor]) -> Time:
    with torch.no_grad():
        stock(batches[0].to(DEVICE))
        with timed() as taken:
            for batch in batches:
                stock(batch.to(DEVICE)).cpu()
    return taken


def peer_time(name: str, time_of: Callable[[Stock, list], Time], data: Path, models: dict[str, str]) -> Time:
    """A network's time does not depend on its input's values, so those are random."""
    face_count, utterance_count = (len(pd.read_csv(data / table)) for table in ("boxes.csv", "utterances.csv"))
    print(f"{data.name}: {utterance_count} utterances, {face_count} faces")
    with timed() as decoding, av.open(data / "clip.mp4") as file:
        file.streams.video[0].thread_type = "AUTO"
        for _ in file.decode(video=0, audio=0):
            pass
    faces, mels = torch.randn(face_count, 3, 224, 224), torch.randn(utterance_count, 80, 3000)
    even = max(size for size in range(1, 25) if face_count % size == 0) if DEVICE.type == "cpu" else 256
    parts = {
        "decoding": decoding,
        "Whisper": time_of(stock_whisper(models["whisper.model"]), list(mels.split(1 if DEVICE.type == "cpu" else 32))),
        "CLIP": time_of(stock_clip(models["clip.model"]), list(faces.split(even))),
        "6DRepNet": time_of(stock_pose(models["sixdrepnet.weights"]), list(faces.split(even))),
    }
    total = sum(parts.values(), Time())
    print(f"{name}: {total}; " + "; ".join(f"{part} {taken}" for part, taken in parts.items()), flush=True)
    return total


def our_time(data: Path, cache: Path, settings: dict, exact: bool) -> Time:
    loads, load = [], Worker.load

    def timed_load(*arguments):
        with timed() as taken:
            loaded = load(*arguments)
        loads.append(taken)
        return loaded

    egocache.ingest(data, cache=cache)
    with patch.object(Worker, "load", timed_load), timed() as whole:
        report = egocache.extract(stages=STAGES, settings=settings, exact=exact, cache=cache)
    assert not report.failed, report
    return whole - sum(loads, Time())


def first_moment(data: Path, folder: Path) -> Path:
    """A tenth of a second of the clip. Extracting it pays for imports, and for the one check against float32."""
    folder.mkdir()
    pd.DataFrame({"clip": ["c"], "media": (data / "clip.mp4").absolute()}).to_csv(folder / "clips.csv", index=False)
    pd.read_csv(data / "boxes.csv").to_csv(folder / "boxes.csv", index=False)
    first = pd.read_csv(data / "utterances.csv")[:1]
    first.assign(end=first.start + 0.1).to_csv(folder / "utterances.csv", index=False)
    return folder


def cached(cache: Path, stage: str) -> np.ndarray:
    opened = egocache.open(cache)
    features = [opened.read(stage, utterance) for utterance in opened.utterances.id]
    return np.concatenate([each.values[each.present] for each in features])


def measure(data: Path, scratch: Path, rows: list[str], with_stock: bool) -> None:
    models = {
        "whisper.model": published_or_seeded(WHISPER, scratch),
        "clip.model": published_or_seeded(CLIP, scratch),
        "sixdrepnet.weights": str(save_seeded_pose_model(scratch / "pose.pth")),
    }
    peers = {"OpenVINO": openvino_time} if HAS_PEER else {}
    if with_stock or not peers:
        peers["stock float32"] = stock_time
    theirs = {name: peer_time(name, time_of, data, models) for name, time_of in peers.items()}
    moment = first_moment(data, scratch / "moment")
    for row in rows:
        settings, exact = ROWS[row]
        our_time(moment, scratch / f"{row}, moment", models | settings, exact)
        ours = our_time(data, scratch / row, models | settings, exact)
        results = [f"{taken.ratio_to(ours)} {name}" for name, taken in theirs.items()]
        if not exact and (scratch / "exact").exists():
            for stage in "whisper", "clip":
                agreement = cosines(cached(scratch / row, stage), cached(scratch / "exact", stage)).mean()
                results.append(f"{stage} {agreement:.4f} of exact")
        print(f"{row}: {ours}; {'; '.join(results)}", flush=True)


def prepare(data: Path, given: Path) -> None:
    if size := re.fullmatch(r"(\d+)p-(\d+)s", given.name):
        generate(data, seconds=int(size[2]), height=int(size[1]))
    else:
        adopt(data, given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=INPUTS, help="HEIGHTp-SECONDSs to generate, or a video file")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--stock", action="store_true", help="also time the stock libraries in float32")
    parser.add_argument("--clips", type=Path, help="a folder in which prepared clips are kept for the next run")
    options = parser.parse_args()
    print(hardware())
    for given in map(Path, options.inputs):
        with tempfile.TemporaryDirectory() as name:
            data = (options.clips or Path(name)) / given.stem
            if not (data / "boxes.csv").exists():
                prepare(data, given)
            measure(data, Path(name), options.rows, options.stock)


if __name__ == "__main__":
    main()
