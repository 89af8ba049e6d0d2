"""Times `status`, `verify`, `gc`, `open` and an idle `extract`, at Ego4D's size and at ten times that.

The cache is generated: real recipes and keys for four stages, and entries with no steps, since only
`verify` reads a feature. Each runs in a new process that may open 1,024 files.
"""

import argparse
import resource
import shutil
import tempfile
from pathlib import Path

from simulation.processes import run_python

import egocache
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import EntryWriter
from egocache.cache_schema.recipe import in_order
from egocache.pipeline.extraction.graph import resolve

CLIPS = 572
UTTERANCES_PER_CLIP = 75
STAGES = ["whisper", "clip", "landmark-pose"]
COMMANDS = {
    "status": ["-m", "egocache", "status"],
    "verify": ["-m", "egocache", "verify"],
    "gc": ["-m", "egocache", "gc"],
    "open": ["-c", "import egocache; egocache.open().utterances"],
    "extract --stage": ["-m", "egocache", "extract", *(f"--stage={stage}" for stage in STAGES)],
}


def generate(folder: Path, clip_count: int) -> None:
    clips, utterances = ["clip,media"], ["clip,speaker,start,end,label"]
    for clip in range(clip_count):
        (folder / f"{clip}.mp4").write_text(str(clip))
        clips.append(f"{clip},{clip}.mp4")
        utterances += [f"{clip},{n % 3},{4 * n},{4 * n + 2.5},{n % 2}" for n in range(UTTERANCES_PER_CLIP)]
    boxes = [f"{clip},0,0,0,0,9,9" for clip in range(clip_count)]  # or extract would set out to detect faces
    (folder / "boxes.csv").write_text("\n".join(["clip,person,time,x,y,width,height", *boxes]))
    (folder / "clips.csv").write_text("\n".join(clips))
    (folder / "utterances.csv").write_text("\n".join(utterances))
    egocache.ingest(folder, cache=folder / "cache")

    cache, recipes = egocache.open(folder / "cache"), in_order(resolve(STAGES, {}))
    for recipe in recipes:
        cache.store.add_recipe(recipe)
        template = EntryWriter(folder / recipe.key, recipe, [])
        template.seal({"warnings": []})
        for clip in cache.catalog.clips.values():
            shutil.copytree(template.path, entry_path(cache.store, recipe, clip), copy_function=shutil.copyfile)
    cache.store.choose(recipes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    scales = parser.parse_args().scales
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for scale in scales:
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder), scale * CLIPS)
            print(f"{scale * CLIPS:,} clips, {scale * CLIPS * UTTERANCES_PER_CLIP:,} utterances")
            for name, arguments in COMMANDS.items():
                print(f"  {name:16} {run_python(*arguments, folder=Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
