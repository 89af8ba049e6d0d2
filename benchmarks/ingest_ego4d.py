"""Time `egocache ingest` on a generated av_train.json of the real one's size.

The limits are a minute and 4 GB; the exit status is 1 if either is passed.

    python benchmarks/ingest_ego4d.py
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/helpers"))
import ego4d_files as files

CLIPS = 389
FRAMES = 9000
PEOPLE = ("1", "2", "3", "4", "5", "6")
TRACKS_PER_PERSON = 15
BOXES_PER_TRACK = 144
SEGMENTS_PER_CLIP = 100
LIMIT_S = 60
LIMIT_GB = 4


def generated_clip(uid: str, rng: random.Random) -> files.Record:
    def pixels(low: int, high: int) -> float:
        return round(rng.uniform(low, high), 2)

    def track(index: int) -> files.Record:
        first = index * FRAMES // TRACKS_PER_PERSON
        boxes = (
            files.box(frame, pixels(-20, 1800), pixels(-20, 1000), pixels(40, 300), pixels(40, 300))
            for frame in range(first, first + BOXES_PER_TRACK)
        )
        return files.track(boxes, f"track_{index}")

    turns = [
        (rng.choice(("0", *PEOPLE)), 3 * index + rng.random(), 3 * index + 2 + rng.random())
        for index in range(SEGMENTS_PER_CLIP)
    ]
    return files.clip(
        uid,
        frames=FRAMES,
        video_start_frame=FRAMES,
        persons=[files.person(name, *map(track, range(TRACKS_PER_PERSON))) for name in PEOPLE],
        talking=[files.talk(*turn, target=rng.choice((None, "0"))) for turn in turns],
        transcriptions=[files.transcription(*turn, "shall we play another round") for turn in turns],
    )


def generate(root: Path) -> None:
    rng = random.Random(0)
    uids = [f"clip-{index:03}" for index in range(CLIPS)]
    files.write_download(root, train=(generated_clip(uid, rng) for uid in uids))
    for uid in uids:  # a clip with no file would be left out, and its boxes never stored
        files.media_path(root, uid).write_text(uid)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "ego4d"
        generate(root)
        file_mb = (root / "v2/annotations/av_train.json").stat().st_size / 1e6
        egocache = Path(sys.executable).with_name("egocache")
        started_s = time.perf_counter()
        command = [egocache, "ingest", root, "--cache", Path(folder) / "cache", "--json"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        elapsed_s = time.perf_counter() - started_s
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * bytes_per_unit / 1e9
    result = {
        "file_mb": round(file_mb),
        "boxes": CLIPS * len(PEOPLE) * TRACKS_PER_PERSON * BOXES_PER_TRACK,
        "elapsed_s": round(elapsed_s, 1),
        "peak_gb": round(peak_gb, 2),
        "ingest": json.loads(output),
    }
    print(json.dumps(result, indent=2))
    return int(elapsed_s > LIMIT_S or peak_gb > LIMIT_GB)


if __name__ == "__main__":
    sys.exit(main())
