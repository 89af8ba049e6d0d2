"""Builds files in the layout and full schema of an Ego4D download. All values are invented.

download = write_download(tmp_path, train=[clip("c1", talking=[talk("1", 0.5, 2.0, target="0")])])
video = media_path(download, "c1")  # write a real video there
"""

import json
import math
import wave
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

Record = dict[str, Any]
RATE_HZ = 30
SAMPLE_RATE_HZ = 16_000


def box(frame: int, x: float = 10, y: float = 20, width: float = 30, height: float = 40) -> Record:
    return {"x": x, "y": y, "width": width, "height": height, "frame": frame, "clip_frame": None}


def track(boxes: Iterable[Record], track_id: str = "track_0") -> Record:
    unmapped = {"unmapped_frames_count": 0, "unmapped_frames": []}
    return {"track_id": track_id, "track": list(boxes), "suspect": False, **unmapped}


def person(person_id: str, *tracks: Record, wearer: bool = False) -> Record:
    return {"person_id": person_id, "camera_wearer": wearer, "tracking_paths": list(tracks)}


def talk(
    speaker: str | None, start_s: float, end_s: float, target: str | None = None, is_at_me: bool = False
) -> Record:
    """A talking segment. It is positive when `target` is "0" or "1"."""
    times = {"start_time": start_s, "end_time": end_s}
    frames = {"start_frame": math.floor(start_s * RATE_HZ), "end_frame": math.floor(end_s * RATE_HZ)}
    return {**times, **frames, "person": speaker, "target": target, "is_at_me": is_at_me}


def transcription(speaker: str, start_s: float, end_s: float, text: str) -> Record:
    return {"transcription": text, "person_id": speaker, "start_time_sec": start_s, "end_time_sec": end_s}


def clip(
    uid: str,
    *,
    video_uid: str | None = None,
    frames: int = 300,
    video_start_frame: int = 0,
    persons: Sequence[Record] | None = None,
    talking: Sequence[Record] = (),
    transcriptions: Sequence[Record] = (),
) -> Record:
    """A clip of video `video-<uid>` with the wearer "0" and, by default, people "1" and "2" without boxes."""
    offset_s = video_start_frame / RATE_HZ

    def in_video(start_s: float, end_s: float) -> Record:
        return {
            "video_start_time": offset_s + start_s,
            "video_end_time": offset_s + end_s,
            "video_start_frame": video_start_frame + math.floor(start_s * RATE_HZ),
            "video_end_frame": video_start_frame + math.floor(end_s * RATE_HZ),
        }

    segments = [each | in_video(each["start_time"], each["end_time"]) for each in talking]

    def completed(one: Record) -> Record:
        paths = [
            path | {"track": [b | {"video_frame": b["frame"] + video_start_frame} for b in path["track"]]}
            for path in one["tracking_paths"]
        ]
        voice = [
            {field: value for field, value in segment.items() if field not in ("target", "is_at_me")}
            for segment in segments
            if segment["person"] == one["person_id"]
        ]
        return one | {"tracking_paths": paths, "voice_segments": voice}

    people = [person("1"), person("2")] if persons is None else list(persons)
    if not any(one["camera_wearer"] for one in people):
        people.insert(0, person("0", wearer=True))
    people = [completed(one) for one in people]
    return {
        "clip_uid": uid,
        "source_clip_uid": f"source-{uid}",
        "video_uid": video_uid or f"video-{uid}",
        "video_start_sec": offset_s - 0.0013,  # as in the released files, not quite on the frame grid
        "video_end_sec": offset_s + frames / RATE_HZ,
        "video_start_frame": video_start_frame,
        "video_end_frame": video_start_frame + frames,
        "clip_start_sec": 0,
        "clip_end_sec": frames / RATE_HZ,
        "clip_start_frame": 0,
        "clip_end_frame": frames,
        "valid": True,
        "camera_wearer": next(one for one in people if one["camera_wearer"]),
        "persons": people,
        "missing_voice_segments": [],
        "transcriptions": [t | in_video(t["start_time_sec"], t["end_time_sec"]) for t in transcriptions],
        "social_segments_talking": segments,
        "social_segments_looking": [],
    }


def write_annotations(path: Path, split: str, clips: Iterable[Record]) -> None:
    """One av_*.json, written video by video so that a file of the real size needs little memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.write('{"date": "220101", "version": "1.0", "description": "Invented", "videos": [')
        for index, (video_uid, group) in enumerate(groupby(clips, key=lambda one: one["video_uid"])):
            video = {"video_uid": video_uid, "split": split, "clips": list(group)}
            file.write(", " * (index > 0) + json.dumps(video))
        file.write("]}")


def write_download(
    root: Path,
    *,
    train: Iterable[Record] | None = None,
    val: Iterable[Record] | None = None,
    test: Iterable[Record] | None = None,
    version: str = "v2",
    folder: str = "annotations",
    sizes: Mapping[str, tuple[int, int]] | None = None,
) -> Path:
    """Write the splits that are given, and ego4d.json if `sizes` maps videos to (width, height)."""
    annotations = root / version / folder
    for split, clips in (("train", train), ("val", val)):
        if clips is not None:
            write_annotations(annotations / f"av_{split}.json", split, clips)
    if test is not None:
        nulls = ("camera_wearer", "transcriptions", "social_segments_talking", "social_segments_looking")
        blanked = (one | dict.fromkeys(nulls) | {"persons": []} for one in test)
        write_annotations(annotations / "av_test_unannotated.json", "test", blanked)
    if sizes is not None:
        fields = ("display_resolution_width", "display_resolution_height")
        videos = [
            {"video_uid": uid, "video_metadata": dict(zip(fields, size, strict=True))} for uid, size in sizes.items()
        ]
        (root / "ego4d.json").write_text(json.dumps({"videos": videos}))
    return root


def media_path(root: Path, uid: str, folder: str = "clips", version: str = "v2") -> Path:
    """Where a clip's or a whole video's file belongs. Its folder is made; the file is not."""
    (root / version / folder).mkdir(parents=True, exist_ok=True)
    return root / version / folder / f"{uid}.mp4"


def write_prepared(
    root: Path, *, train: Sequence[Record] = (), val: Sequence[Record] = (), test: Sequence[Record] = ()
) -> Path:
    """The baseline's `root`/data, with an empty videos/. Like its scripts, a second call appends to each file."""
    data = root / "data"
    for name in ("split", "json_original", "result_TTM", "videos"):
        (data / name).mkdir(parents=True, exist_ok=True)
    for split, clips in {"train": train, "val": val, "test": test, "full": [*train, *val, *test]}.items():
        (data / "split" / f"{split}.list").write_text("\n".join(one["clip_uid"] for one in clips))

    def append(path: Path, rows: list[Record]) -> None:
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            json.dump(rows, file)

    for one in (*train, *val):
        uid = one["clip_uid"]
        for owner in one["persons"]:
            for path in owner["tracking_paths"]:
                rows = [
                    {"clip_uid": uid, "frameNumber": b["frame"], "Person ID": owner["person_id"]}
                    | {field: b[field] for field in ("x", "y", "height", "width")}
                    for b in path["track"]
                ]
                append(data / "json_original" / uid / f"{path['track_id']}.json", rows)
        rows = [
            {"label": int(s["person"].strip("'")), "start_frame": s["start_frame"], "end_frame": s["end_frame"]}
            | ({} if s["target"] is None else {"tags": int(s["target"])})
            for s in one["social_segments_talking"]
            if s["person"] is not None
        ]
        if rows:
            append(data / "result_TTM" / f"{uid}.json", rows)
    return data


def write_segment(root: Path, segment_id: str, waveform: npt.ArrayLike, faces: Mapping[int, Image.Image]) -> Path:
    """One segment of the test set under the download `root`: mono 16 kHz sound in [-1, 1], and faces by frame."""
    segment = root / "v1" / "social_test" / "final_test_data" / segment_id
    (segment / "audio").mkdir(parents=True, exist_ok=True)
    samples = np.rint(np.asarray(waveform) * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2")
    with wave.open(str(segment / "audio" / "aud.wav"), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(samples.itemsize)
        file.setframerate(SAMPLE_RATE_HZ)
        file.writeframes(samples.tobytes())
    for frame, image in faces.items():
        (segment / "face").mkdir(exist_ok=True)
        image.save(segment / "face" / f"{frame}.jpg", quality=95)
    return segment
