"""Times `report` on a generated cache of Ego4D's size, and measures the file and the memory.

Clips last 5 minutes and have 75 utterances with text, by three people with boxes at 30 Hz. The video is a
test pattern in 1080p VP9, with a keyframe every 4 s. Clips share files and entries, so reads are warm.
"""

import argparse
import os
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from simulation.processes import run_command

import egocache
from egocache.cache_schema.annotations import Boxes, Span, Utterance
from egocache.cache_schema.catalog import Catalog, write_boxes
from egocache.cache_schema.clip import Clip, Media, digest_annotations
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import EntryWriter, Steps
from egocache.cache_schema.recipe import in_order
from egocache.cache_schema.store import Store
from egocache.cache_schema.timing import frames_of
from egocache.pipeline.extraction.graph import resolve

TRAIN_CLIPS, VAL_CLIPS = 4, 50
PEOPLE = ["1", "2", "3"]
SPANS = [Span(PEOPLE[n % 3], 4000 * n + 1000, 4000 * n + 3300) for n in range(75)]
WORDS = "can you pass me the blue one over there I think we should try it again now".split()  # noqa: SIM905
HEAD = {"audio": None, "lips": None, "pose": "landmark-pose", "epochs": 1}


def write_videos(paths: list[Path]) -> None:
    """Four seconds are encoded, and repeated. The files differ in length, as train and val must not share one."""
    short = paths[0].with_name("short.mp4")
    with av.open("testsrc2=s=1920x1080:r=30:d=4", format="lavfi") as pattern, av.open(short, "w") as file:
        stream = file.add_stream("libvpx-vp9", 30, {"deadline": "realtime", "cpu-used": "8", "b": "4M", "g": "120"})
        stream.width, stream.height = 1920, 1080
        for frame in pattern.decode():
            frame.pict_type = 0
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    for extra, path in enumerate(paths):
        with av.open(path, "w") as file, av.open(short) as source:
            stream = file.add_stream_from_template(source.streams.video[0])
            packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
            for number, (data, is_keyframe) in enumerate(packets * (len(SPANS) + extra)):
                packet = av.Packet(data)
                packet.stream, packet.is_keyframe, packet.time_base = stream, is_keyframe, Fraction(1, 30)
                packet.pts = packet.dts = number
                file.mux(packet)


def generate(folder: Path, clip_count: int) -> None:
    rng = np.random.default_rng(0)
    write_videos(videos := [folder / "train.mp4", folder / "val.mp4"])
    media = [Media(path=str(path), box_only=True).refreshed() for path in videos]
    frames = np.flatnonzero(np.repeat(rng.random(300) < 0.67, 30))
    faces = Boxes.of(np.repeat(PEOPLE, len(frames)), np.tile(frames / 30, 3), [(1200, 700, 200, 240)] * 3 * len(frames))
    store, catalog = Store(folder / "cache"), Catalog()
    store.create()
    for index in range(clip_count):
        split = "train" if index < TRAIN_CLIPS else "val" if index < TRAIN_CLIPS + VAL_CLIPS else "other"
        utterances = [Utterance(span, " ".join(rng.choice(WORDS, 8)), int(rng.integers(2))) for span in SPANS]
        annotations, name = digest_annotations(utterances, faces, Boxes.of()), rng.bytes(18).hex()
        clip = Clip(
            id=name,
            source="",
            split=split,
            group=name,
            wearer="0",
            media=media[split == "val"],
            annotations=annotations,
        )
        catalog.put(clip, utterances)
    with store.workspace() as workspace, store.changing_state() as state:
        write_boxes(store, workspace, annotations["faces"], faces)
        state.catalog = catalog.write(store, workspace)

    recipes = in_order(resolve(["clip", "landmark-pose"], {}))
    rows = [(PEOPLE.index(speaker), frame) for speaker, *times_ms in SPANS for frame in frames_of(*times_ms)]
    track, frame = np.array(rows).T
    for recipe in recipes:
        store.add_recipe(recipe)
        for path in {entry_path(store, recipe, clip) for clip in catalog.clips.values()}:
            writer = EntryWriter(path, recipe, PEOPLE)
            scale = 224 if recipe.stage == "landmarks" else 1
            columns = {name: scale * rng.random(blank.shape) for name, blank in writer.blank(len(rows)).items()}
            writer.append(Steps(track, frame / 30, np.isin(frame, frames), columns))
            writer.seal({"warnings": []})
    store.choose(recipes)
    egocache.train_head("egoadapt", out=folder / "run", settings=HEAD, cache=store.root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=572)
    parser.add_argument("--keep", type=Path, help="Work in this new folder, and leave the reports there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (arguments.keep or Path(temporary)).absolute()).mkdir(exist_ok=True)
        generate(folder, arguments.clips)
        print(f"{arguments.clips:,} clips, {arguments.clips * len(SPANS):,} utterances")
        for number, options in enumerate([["--no-faces"], ["run", "--no-faces"], ["run"]]):
            out = folder / f"report{number}.html"
            before = os.times()
            cost = run_command("report", *options, "--out", out, folder=folder)
            cpu_s = sum(os.times()[2:4]) - sum(before[2:4])  # the children's user and system time
            size_mb = out.stat().st_size / 1e6
            print(
                f"  report {' '.join(options):15} {cost}; {cpu_s:.1f} s of CPU; a file of {size_mb:.1f} MB", flush=True
            )


if __name__ == "__main__":
    main()
