"""CPU time to read every utterance of one recording, at 6 and at 60 minutes, in each kind of view.

The recording is generated: every 2 s has a new face track and an utterance.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from egocache.cache_schema.annotations import Boxes, Span
from egocache.cache_schema.entry import Entry, EntryWriter, Steps
from egocache.cache_schema.recipe import Column, Recipe, Tracks
from egocache.cache_schema.timing import frames_of
from egocache.cache_schema.views import View

VIEWS = {
    "plain": View(),
    "window": View(window_s=10, rate_hz=2),
    "everyone": View(people="all", pool="mean"),
    "everyone, window": View(window_s=10, people="all", rate_hz=2),
}
RATE_HZ = 10


def write_entry(path: Path, tracks: Tracks, spans: list[Span]) -> Entry:
    columns = {"values": Column.of("float16", feature=64), "word": Column("str")}
    layout = {"tracks": tracks, "rate_hz": RATE_HZ, "columns": columns}
    recipe = Recipe(stage="made-up", version=0, settings={}, files={}, upstream={}, reads=(), **layout)
    writer = EntryWriter(path, recipe, spans if tracks == "utterance" else [span.speaker for span in spans])
    count = 2 * RATE_HZ * len(spans)
    steps = np.arange(count)
    values = {"values": np.ones((count, 64)), "word": ["so"] * count}
    writer.append(Steps(steps // (2 * RATE_HZ), steps / RATE_HZ, np.ones(count, bool), values))
    writer.seal({})
    return Entry(path, recipe)


def cpu_s(read: Callable[[Span], object], spans: list[Span]) -> float:
    started_s = time.process_time()
    for span in spans:
        read(span)
    return time.process_time() - started_s


def measure(minutes: int) -> dict[str, float]:
    spans = [Span(f"face{index}", 2000 * index, 2000 * index + 2000) for index in range(30 * minutes)]
    people = np.repeat([span.speaker for span in spans], 2 * RATE_HZ)
    boxes = Boxes.of(people, np.arange(len(people)) / RATE_HZ, np.ones((len(people), 4)))

    def boxes_in_view(span: Span) -> list:
        frames = frames_of(span.start_ms, span.end_ms)
        return [boxes.at(person, np.array(frames)) for person in boxes.people_near(frames)]

    times_s = {"boxes in view": cpu_s(boxes_in_view, spans)}
    with tempfile.TemporaryDirectory() as folder:
        for tracks in "person", "utterance":
            entry = write_entry(Path(folder, tracks), tracks, spans)
            times_s[f"{tracks} tracks, text"] = cpu_s(lambda span, e=entry: e.read(e.rows_of(span)), spans)
            for name, view in VIEWS.items():
                times_s[f"{tracks} tracks, {name}"] = cpu_s(lambda span, v=view, e=entry: v.read(e, span), spans)
    return times_s


def main() -> None:
    short, long = measure(6), measure(60)
    print("| Read | 6 min, s | 60 min, s | Ratio |\n|---|---|---|---|")
    for name in short:
        print(f"| {name} | {short[name]:.3f} | {long[name]:.3f} | {long[name] / short[name]:.1f} |")


if __name__ == "__main__":
    main()
