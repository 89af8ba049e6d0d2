"""Finds out what a path holds, and reads it with the right source."""

from dataclasses import replace
from pathlib import Path

from egocache.pipeline.sources.base import Reading
from egocache.pipeline.sources.ego4d import download, prepared, social_test
from egocache.support.errors import InputError
from egocache.support.terminal import log

NOTICE_FILE = "NOTICE.txt"
_LONGEST_NOTICE = 300


def read_datasets(path: Path) -> list[Reading]:
    """There may be none, or two, as a download can hold both the annotations and the test set."""
    from egocache.pipeline.sources import tables  # imports PyAV and pandas, which are slow to load

    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    readings = [source.read(path) for source in (download, social_test, prepared, tables) if source.recognises(path)]
    if archives := social_test.packed_archives(path):
        if not readings:
            raise InputError(social_test.unpacking_advice(archives))
        log.warning("%s", social_test.unpacking_advice(archives))
        left_out = readings[0].left_out | {"archives of the test set, which must be unpacked": archives}
        readings[0] = replace(readings[0], left_out=left_out)
    return readings


def read_plain_videos(path: Path, box_only: bool, rotation_deg: int, needs_speakers: bool) -> Reading:
    """For a path that holds no dataset."""
    from egocache.pipeline.sources import videos

    options = {"box_only": box_only, "needs_speakers": needs_speakers}
    if reading := videos.read_videos(path, rotation_deg=rotation_deg, **options):
        return reading
    raise InputError(
        f"{path} is neither an Ego4D download (v2/annotations/av_train.json), a folder of tables (clips.csv and "
        "utterances.csv), nor a video (.mp4, .mov, .mkv and others) or a folder of them. See docs/datasets.md."
    )


def notice_of(root: Path) -> str:
    """What a dataset asks to have said beside every result, such as that it is synthetic."""
    path = root / NOTICE_FILE
    if not path.is_file():
        return ""
    try:
        text = " ".join(path.read_text(encoding="utf-8-sig").split())
    except UnicodeDecodeError:
        text = "\0"
    is_short_text = text.isprintable() and len(text) <= _LONGEST_NOTICE  # a licence may go by this name too
    return text if is_short_text else f"The data comes with a notice: see {NOTICE_FILE} in {root.name}."
