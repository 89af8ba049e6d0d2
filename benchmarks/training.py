"""Times reading from the cache and training, on random features of the real stages' shapes."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
import zarr

import egocache
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import EntryWriter, Steps
from egocache.cache_schema.recipe import in_order
from egocache.cache_schema.timing import frames_of
from egocache.heads.batching import batches, bucket
from egocache.heads.resident import held_if_small
from egocache.heads.training import set_up
from egocache.pipeline.graph import resolve
from egocache.support.hardware import choose_device

UTTERANCES_PER_CLIP = 70
STAGES = ["whisper", "whisper-noisy", "clip", "landmark-pose"]
SMALL_HEAD = Path(__file__).parents[1] / "examples/average.py"
CPU = torch.device("cpu")


def generate(folder: Path, clip_count: int, stages: list[str]) -> Path:
    rng = np.random.default_rng(0)
    rows = ["clip,speaker,start,end,label"]
    for clip in range(clip_count):
        seconds = rng.lognormal(0.55, 0.75, UTTERANCES_PER_CLIP).clip(0.2, 29)  # 2.3 s on average
        rows += [f"{clip},a,{30 * n},{30 * n + length:.2f},{n % 2}" for n, length in enumerate(seconds)]
    (folder / "clips.csv").write_text("\n".join(["clip", *map(str, range(clip_count))]))
    (folder / "utterances.csv").write_text("\n".join(rows))
    egocache.ingest(folder, cache=folder / "cache")

    cache, recipes = egocache.open(folder / "cache"), in_order(resolve(stages, {}))
    for recipe in recipes:
        cache.store.add_recipe(recipe)
        is_audio = recipe.tracks == "utterance"
        pool = {name: rng.random((1500, *column.shape)).astype(column.dtype) for name, column in recipe.columns.items()}
        for clip in cache.catalog.clips.values():
            spans = [utterance.span for utterance in cache.catalog.utterances[clip.id]]
            writer = EntryWriter(entry_path(cache.store, recipe, clip), recipe, spans if is_audio else ["a"])
            for index, (_, *times_ms) in enumerate(spans):
                time_s = np.arange(*times_ms, 20) / 1000 if is_audio else np.array(frames_of(*times_ms)) / 30
                columns = {name: values[: len(time_s)] for name, values in pool.items()}
                writer.append(Steps(np.full(len(time_s), index * is_audio), time_s, time_s >= 0, columns))
            writer.seal({})
    cache.store.choose(recipes)
    return folder / "cache"


def seconds_of(work) -> float:
    """The best of three."""
    times_s = []
    for _ in range(3):
        started_s = time.perf_counter()
        for _ in work():
            pass
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def time_reading(path: Path) -> None:
    cache = egocache.open(path)
    data, recipe = cache.dataset(["whisper"]), cache.recipe("whisper")
    held = held_if_small(data, CPU)
    stored = {
        c: zarr.open_array(entry_path(cache.store, recipe, cache.clip(c)) / "values", mode="r") for c in data.clips
    }
    rows = [cache.entry(recipe, clip).rows_of(span) for clip, span, _ in data.examples]
    slices = [(example.clip, slice(own[0], own[-1] + 1)) for example, own in zip(data.examples, rows, strict=True)]
    buckets = bucket([len(own) for own in rows], 32, np.random.default_rng(0))

    def sliced(arrays):
        for chosen in buckets:
            pieces = [torch.from_numpy(arrays[clip][steps]) for clip, steps in map(slices.__getitem__, chosen)]
            yield torch.nn.utils.rnn.pad_sequence(pieces, batch_first=True).float()

    with h5py.File(path.with_name("features.h5"), "w") as file:
        copies = {clip: file.create_dataset(clip, data=array[:]) for clip, array in stored.items()}
        ways = {
            "held in memory": lambda: map(held.batch, buckets),
            "read from the cache": lambda: (data.collate([data[row] for row in chosen]) for chosen in buckets),
            "h5py": lambda: sliced(copies),
            "Zarr": lambda: sliced(stored),
        }
        for name, work in ways.items():
            print(
                f"Shuffled, padded float32 batches of whisper, {name}: {len(data) / seconds_of(work):,.0f} utterances/s"
            )


def time_epochs(path: Path, device: str) -> None:
    for preset in "default", "paper":
        settings = {"preset": preset, "pose": "landmark-pose", "epochs": 2 if preset == "default" else 1}
        run = egocache.train_head("egoadapt", out=path.with_name(preset), settings=settings, cache=path, device=device)
        seconds = json.loads(Path(run.run, "metrics.jsonl").read_text().splitlines()[-1])["seconds"]
        print(
            f"An EgoAdapt epoch of {len(egocache.open(path).utterances):,} utterances, preset={preset}: {seconds:.1f} s"
        )
    data, target = set_up("egoadapt", egocache.open(path), settings, 0, False).training, choose_device(device)
    for name, source in ("held", held_if_small(data, target)), ("read from the cache", data):
        seconds = seconds_of(lambda source=source: batches(source, 16, target, np.random.default_rng(0)))
        print(f"Its batches alone, {name}: {seconds:.2f} s")


def time_scale(clip_count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        path = generate(Path(name), clip_count, ["whisper"])
        size_gb = size_bytes(path) / 1e9
        command = ["train-head", SMALL_HEAD, "--set", "epochs=1", "--cache", path, "--out", path.with_name("run")]
        started_s = time.perf_counter()
        subprocess.run([sys.executable, "-m", "egocache", *command], check=True, capture_output=True)
        seconds, peak_gb = time.perf_counter() - started_s, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        print(f"train-head with one epoch of a small head on {size_gb:.1f} GB: {seconds:.0f} s, peak {peak_gb:.1f} GB")


def size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("c.*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=7)
    parser.add_argument("--scale", type=int, nargs="*", default=[], help="rising numbers of clips, of 12.5 MB each")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        path = generate(Path(name), options.clips, STAGES)
        time_reading(path)
        time_epochs(path, options.device)
    for clip_count in options.scale:
        time_scale(clip_count)


if __name__ == "__main__":
    main()
