"""Times reading from the cache and training, on random features of the real stages' shapes."""

import argparse
import json
import math
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import egocache  # isort: skip  # before torch, as the command has it
import h5py
import numpy as np
import open_clip
import torch
import transformers
import zarr
from simulation.measuring import DEVICE, hardware, new_pose_model, timed, warm_up, whisper_small_config
from simulation.processes import run_command
from torch.utils.data import DataLoader

from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import EntryWriter, Steps
from egocache.cache_schema.recipe import in_order
from egocache.cache_schema.timing import frames_of
from egocache.heads.batching import batches, bucket, in_memory_if_small
from egocache.heads.runs.scorer import Scorer
from egocache.heads.training.setup import Setup, set_up
from egocache.pipeline.extraction.graph import resolve

UTTERANCES_PER_CLIP = 70
STAGES = ["whisper", "whisper-noisy", "clip", "landmark-pose"]
SMALL_HEAD = Path(__file__).parents[1] / "examples/average.py"
EPOCHS = {"default": {}, "float32": {"mixed_precision": False}}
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


def seconds_of(ways: dict, rounds: int = 5) -> dict[str, float]:
    """The best time for each way to run through its items. They take turns, as a machine's speed drifts."""
    best_s = dict.fromkeys(ways, math.inf)
    for name in list(ways) * rounds:
        with timed() as taken:
            deque(ways[name](), maxlen=0)
        best_s[name] = min(best_s[name], taken.wall_s)
    return best_s


def time_reading(path: Path) -> None:
    cache = egocache.open(path)
    data, recipe = cache.dataset(["whisper"]), cache.recipe("whisper")
    held = in_memory_if_small(data, CPU)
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
        times_s = seconds_of(ways)
    for name, seconds in times_s.items():
        print(
            f"  Batches of whisper, {name}: {len(data) / seconds:,.0f} utterances/s, {times_s['Zarr'] / seconds:.0f}x"
        )


def usual_epoch(setup: Setup) -> float:
    """The paper's loop in stock PyTorch, on the same model and cache: a batch of 1, Adam and float32."""
    head = Scorer("egoadapt", setup.config.settings, setup.recipes).head.to(DEVICE)
    optimiser = torch.optim.Adam(head.parameters(), 1e-5)
    with timed() as taken:
        for batch in DataLoader(setup.training, shuffle=True, collate_fn=setup.training.collate):
            optimiser.zero_grad()
            head.loss(batch.to(DEVICE)).backward()
            optimiser.step()
        with torch.no_grad():
            for batch in DataLoader(setup.tuning, collate_fn=setup.tuning.collate):
                head.eval()(batch.to(DEVICE))
    return taken.wall_s


def backbones_s() -> float:
    """Stock float32 networks alone, on an average utterance: one Whisper window, and 46 faces in 69 frames."""
    whisper = transformers.WhisperModel(whisper_small_config()).encoder
    lips, pose = open_clip.create_model("ViT-B-32-quickgelu").visual, new_pose_model()
    faces = torch.randn(46, 3, 224, 224)
    work = [(whisper, torch.randn(1, 80, 3000)), (lips, faces), (pose, faces)]
    work = [(network.eval().to(DEVICE), inputs.to(DEVICE)) for network, inputs in work]
    with torch.no_grad():
        return seconds_of({"all": lambda: (network(inputs) for network, inputs in work)}, rounds=2)["all"]


def time_epochs(path: Path) -> None:
    cache, settings = egocache.open(path), {"pose": "landmark-pose", "epochs": 1}
    setup = set_up("egoadapt", cache, settings, 0, False)
    usual_s, uncached_s = usual_epoch(setup), backbones_s() * len(cache.utterances)
    print(f"  An EgoAdapt epoch, usual loop: {usual_s:.1f} s; the backbones would add {uncached_s:,.0f} s")
    for name, changes in EPOCHS.items():
        run = egocache.train_head("egoadapt", out=path.with_name(name), settings=settings | changes, cache=path)
        seconds = json.loads(Path(run.run, "metrics.jsonl").read_text())["seconds"]
        ratios = f"{usual_s / seconds:.1f}x as fast, or {uncached_s / seconds:.0f}x if that ran the backbones"
        print(f"  An epoch, {name}: {seconds:.1f} s, {ratios}")
    sources = {"held": in_memory_if_small(setup.training, DEVICE), "read from the cache": setup.training}
    size, pool_batches = (setup.config.settings[name] for name in ("batch_size", "pool_batches"))
    ways = {
        name: partial(batches, data, size, DEVICE, np.random.default_rng(0), pool_batches)
        for name, data in sources.items()
    }
    for name, seconds in seconds_of(ways, rounds=2).items():
        print(f"  Its batches alone, {name}: {seconds:.2f} s", flush=True)


def time_scale(clip_count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        path = generate(Path(name), clip_count, ["whisper"])
        cost = run_command("train-head", SMALL_HEAD, "--set", "epochs=1", folder=path.parent)
        print(f"train-head with one epoch of a small head on {size_bytes(path) / 1e9:.1f} GB: {cost}", flush=True)


def size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("c.*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, nargs="*", default=[10, 50], help="of 70 utterances each")
    parser.add_argument("--scale", type=int, nargs="*", default=[200, 800], help="numbers of clips, of 12.5 MB each")
    options = parser.parse_args()
    print(hardware())
    warm_up()
    for clip_count in options.clips:
        with tempfile.TemporaryDirectory() as name:
            path = generate(Path(name), clip_count, STAGES)
            print(f"{clip_count * UTTERANCES_PER_CLIP:,} utterances")
            time_reading(path)
            time_epochs(path)
    for clip_count in options.scale:
        time_scale(clip_count)


if __name__ == "__main__":
    main()
