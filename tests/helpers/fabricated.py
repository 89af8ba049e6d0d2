"""A small cache of synthetic features in the built-in stages' layouts. It needs no backbone."""

import numpy as np
from support import write_tables, write_video

import egocache
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import EntryWriter, Steps
from egocache.cache_schema.recipe import Column, Recipe
from egocache.cache_schema.sealed import TEXT
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.pipeline.backbones.rotations import POSE_COLUMNS

EMBEDDING, NUMBER, FLAG = Column.of("float16", feature=12), Column("float32"), Column("bool")

# Tracks, steps a second and columns. Embeddings are narrower than the real ones.
LAYOUTS = {
    "whisper": ("utterance", 50, {"values": EMBEDDING}),
    "whisper-noisy": ("utterance", 50, {"values": Column.of("float16", variant=2, feature=12)}),
    "roberta": ("utterance", None, {"values": EMBEDDING, "context": Column(TEXT)}),
    "landmarks": ("person", 30, {"values": Column.of("float32", feature=10), "confidence": NUMBER}),
    "clip": ("person", 30, {"values": EMBEDDING, "from_box": FLAG}),
    "sixdrepnet": ("person", 30, POSE_COLUMNS),
    "landmark-pose": ("person", 30, POSE_COLUMNS),
    "magface": ("person", 2, {"values": EMBEDDING, "quality": NUMBER, "from_box": FLAG}),
    "clip-face": ("person", 2, {"values": EMBEDDING, "quality": NUMBER}),
    "body": ("person", 2, {"values": EMBEDDING, "box": Column.of("float32", xywh=4), "from_face": FLAG}),
}

# Speaker, start, end and label. One is shorter than a frame, one has no face, and two overlap.
TURNS = [
    ("a", 0.01, 0.02, 0),
    ("a", 0.2, 1.03, 1),
    ("me", 1.1, 1.6, ""),
    ("b", 1.5, 5.9, 0),
    ("a", 5.4, 7.41, 1),
    ("unseen", 7.5, 7.9, 0),
    ("b", 8, 8.6, 1),
]


def build(folder, splits=("train", "train", "train", "val"), turns=TURNS, stages=LAYOUTS, with_sound=False):
    """Makes `folder/data` and `folder/cache`. Positives' values are higher, so heads can learn them."""
    clips = [{"clip": f"clip{index}", "split": split, "wearer": "me"} for index, split in enumerate(splits)]
    for index, clip in enumerate(clips if with_sound else ()):
        clip["media"] = f"{index}.wav"
        noise = np.random.default_rng(index).normal(0, 0.1, 9 * 16000)
        write_video(folder / "data" / clip["media"], [], [(0, noise)], rate_hz=16000)
    fields = "speaker", "start", "end", "label"
    rows = [{"clip": c["clip"], "text": "Hi.", **dict(zip(fields, t, strict=True))} for c in clips for t in turns]
    egocache.ingest(write_tables(folder / "data", clips, rows), cache=folder / "cache")
    cache, rng = egocache.open(folder / "cache"), np.random.default_rng(0)
    for stage in stages:
        tracks, rate_hz, columns = LAYOUTS[stage]
        layout = {"tracks": tracks, "rate_hz": rate_hz, "columns": columns}
        recipe = Recipe(stage=stage, version=0, settings={}, files={}, upstream={}, reads=("id", "spans"), **layout)
        cache.store.add_recipe(recipe)
        for clip in cache.catalog.clips.values():
            _write_entry(entry_path(cache.store, recipe, clip), recipe, clip, cache.catalog.utterances[clip.id], rng)
        cache.store.choose([recipe])
    return folder / "cache"


def _write_entry(path, recipe, clip, utterances, rng):
    is_by_person = recipe.tracks == "person"
    tracks = sorted({u.span.speaker for u in utterances}) if is_by_person else [u.span for u in utterances]
    writer = EntryWriter(path, recipe, tracks)
    for index, (span, _, label) in enumerate(utterances):
        if is_by_person:
            frames = np.array(frames_of(span.start_ms, span.end_ms))
            time_s = frames[frames % (GRID_HZ // recipe.rate_hz) == 0] / GRID_HZ
        else:
            time_s = np.arange(span.start_ms, span.end_ms, 1000 / (recipe.rate_hz or 1e-6)) / 1000
        present = (rng.random(len(time_s)) < 0.9) & (span.speaker != "unseen") if is_by_person else time_s >= 0
        columns = {name: rng.uniform(0.7, 1, (len(time_s), *column.shape)) for name, column in recipe.columns.items()}
        columns |= {name: ["Hi."] * len(time_s) for name, column in recipe.columns.items() if column.dtype == TEXT}
        columns["values"] = rng.normal(label or 0, 1, columns["values"].shape)
        track = tracks.index(span.speaker) if is_by_person else index
        writer.append(Steps(np.full(len(time_s), track), time_s, present, columns))
    writer.seal({"clip": clip.id, "inputs": recipe.inputs(clip.facets), "created": "", "warnings": []})
