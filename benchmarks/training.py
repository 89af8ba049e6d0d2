"""Times reading from the cache and an EgoAdapt epoch, on random features of the real stages' shapes."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import egocache
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import EntryWriter, Steps
from egocache.cache_schema.recipe import in_order
from egocache.cache_schema.timing import frames_of
from egocache.pipeline.graph import resolve

UTTERANCES_PER_CLIP = 70
STAGES = ["whisper", "whisper-noisy", "clip", "landmark-pose"]


def generate(folder: Path, clip_count: int) -> None:
    rng = np.random.default_rng(0)
    rows = ["clip,speaker,start,end,label"]
    for clip in range(clip_count):
        seconds = rng.lognormal(0.55, 0.75, UTTERANCES_PER_CLIP).clip(0.2, 29)  # 2.3 s on average
        rows += [f"{clip},a,{30 * n},{30 * n + length:.2f},{n % 2}" for n, length in enumerate(seconds)]
    (folder / "clips.csv").write_text("\n".join(["clip", *map(str, range(clip_count))]))
    (folder / "utterances.csv").write_text("\n".join(rows))
    egocache.ingest(folder, cache=folder / "cache")

    cache, recipes = egocache.open(folder / "cache"), in_order(resolve(STAGES, {}))
    for recipe in recipes:
        cache.store.add_recipe(recipe)
        is_audio = recipe.tracks == "utterance"
        for clip in cache.catalog.clips.values():
            spans = [utterance.span for utterance in cache.catalog.utterances[clip.id]]
            writer = EntryWriter(entry_path(cache.store, recipe, clip), recipe, spans if is_audio else ["a"])
            for index, (_, *times_ms) in enumerate(spans):
                time_s = np.arange(*times_ms, 20) / 1000 if is_audio else np.array(frames_of(*times_ms)) / 30
                columns = {name: rng.random(rows.shape) for name, rows in writer.blank(len(time_s)).items()}
                writer.append(Steps(np.full(len(time_s), index * is_audio), time_s, time_s >= 0, columns))
            writer.seal({})
    cache.store.choose(recipes)


def time_reading(cache) -> None:
    table = cache.utterances.sample(frac=1, random_state=0)
    entries = {clip: cache.entry(cache.recipe("whisper"), clip) for clip in cache.catalog.clips}
    arrays = {
        clip: zarr.open_array(entry_path(cache.store, entry.recipe, cache.clip(clip)) / "values", mode="r")
        for clip, entry in entries.items()
    }
    started_s = time.perf_counter()
    lengths = [len(cache.read("whisper", name).values) for name in table.id]
    ours_s = time.perf_counter() - started_s
    for clip, length in zip(table["clip"], lengths, strict=True):
        arrays[clip][:length]
    zarr_s = time.perf_counter() - started_s - ours_s
    print(
        f"Shuffled whisper utterances per second: {len(table) / ours_s:,.0f}; through Zarr {len(table) / zarr_s:,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=7)
    clip_count = parser.parse_args().clips
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        generate(folder, clip_count)
        time_reading(egocache.open(folder / "cache"))
        for preset in "default", "paper":
            settings = {"preset": preset, "pose": "landmark-pose", "epochs": 1}
            egocache.train_head("egoadapt", out=folder / preset, settings=settings, cache=folder / "cache")
            seconds = json.loads((folder / preset / "metrics.jsonl").read_text())["seconds"]
            print(f"An epoch of {clip_count * UTTERANCES_PER_CLIP} utterances, preset={preset}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
