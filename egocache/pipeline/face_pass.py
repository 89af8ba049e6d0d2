"""One pass over a clip's pictures, which feeds all of its face stages.

A thread decodes ahead and keeps only the pixels around faces. The stages then take each chunk of
frames in turn, upstream first, so `clip` can use the landmarks of the same chunk.
"""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.sealed import Array
from egocache.cache_schema.timing import GRID_HZ, frame_at
from egocache.pipeline.clip_data import ClipData
from egocache.pipeline.faces import Face, Floats
from egocache.pipeline.media.video import Picture, pictures_at
from egocache.pipeline.stage.face import FaceStage, Sightings
from egocache.pipeline.task import Task
from egocache.support.prefetch import prefetched

_CHUNK_FACES = 128
_CHUNK_FRAMES = 4096  # bounds the masked rows that a chunk holds


@dataclass(frozen=True)
class Wanted:
    """A face stage's rows for a clip, in order of frame and then of person."""

    stage: FaceStage
    people: list[str]
    track: npt.NDArray[np.int64]
    frame: npt.NDArray[np.int64]
    box: Floats  # [row, 4]; NaN where the face is not in view
    is_estimated: npt.NDArray[np.bool_]

    @classmethod
    def by(cls, stage: FaceStage, clip: ClipData) -> "Wanted":
        seen = stage.sightings(clip)
        nobody = Sightings(np.empty(0, np.int64), np.empty((0, 4)), np.empty(0, bool))
        frame, box, is_estimated = map(np.concatenate, zip(nobody, *seen.values(), strict=True))
        track = np.arange(len(seen)).repeat([len(own.frame) for own in seen.values()])
        order = frame.argsort(kind="stable")
        return cls(stage, list(seen), track[order], frame[order], box[order], is_estimated[order])

    @property
    def has_box(self) -> npt.NDArray[np.bool_]:
        return ~np.isnan(self.box[:, 0])

    def rows_in(self, start_frame: int, stop_frame: int) -> range:
        return range(*self.frame.searchsorted((start_frame, stop_frame)))


@dataclass(frozen=True)
class _Chunk:
    frames: range
    faces: list[dict[int, Face]]  # for each task, by row


def run(tasks: Sequence[Task]) -> None:
    wanted = [Wanted.by(cast(FaceStage, task.loaded.stage), task.clip) for task in tasks]
    for task, own in zip(tasks, wanted, strict=True):
        task.start(own.people)
    media = tasks[0].clip.media
    lost: list[Counter[str]] = [Counter() for _ in tasks]
    chunk_faces = max(_CHUNK_FACES, *(task.loaded.runtime.batch_size for task in tasks))

    for chunk in prefetched(_decode(media, wanted, chunk_faces, lost)):
        fresh: dict[str, Steps] = {}  # by key: a pass can hold two recipes of one stage
        for task, own, faces in zip(tasks, wanted, chunk.faces, strict=True):
            rows = own.rows_in(chunk.frames.start, chunk.frames.stop)
            with task.timed():
                fresh[task.loaded.recipe.key] = task.writer.append(_encode(task, own, rows, faces, fresh))
            task.on_progress(len(rows) / max(len(own.frame), 1))

    for task, counts in zip(tasks, lost, strict=True):
        task.warnings += [f"{count:,} face boxes {why}; those frames are masked" for why, count in counts.items()]
    for task, own in zip(tasks, wanted, strict=True):
        if media and len(task.clip.faces) and len(own.frame) and not (own.has_box.any() or task.clip.is_detected):
            task.warnings.append(
                "it has face boxes, and none on a speaker while they speak; every frame is masked. Check that "
                "boxes and utterances use the same ids and clock"
            )


def _decode(
    media: Media | None, wanted: list[Wanted], chunk_faces: int, lost: list[Counter[str]]
) -> Generator[_Chunk, None, None]:
    """Chunks that together cover every wanted row. `lost` counts the boxes that gave no face."""
    frames = np.unique(np.concatenate([own.frame[own.has_box] for own in wanted])).tolist()
    end = max(int(own.frame.max(initial=-1)) for own in wanted) + 1
    start = 0
    faces: list[dict[int, Face]] = [{} for _ in wanted]

    def chunks_until(stop: int) -> Generator[_Chunk, None, None]:
        nonlocal start, faces
        while start < stop:
            chunk = _Chunk(range(start, min(start + _CHUNK_FRAMES, stop)), faces)
            start, faces = chunk.frames.stop, [{} for _ in wanted]
            yield chunk

    if media:
        for picture, frame in zip(pictures_at(media, frames), frames, strict=True):
            if frame >= start + _CHUNK_FRAMES or max(map(len, faces)) >= chunk_faces:
                yield from chunks_until(frame)
            taken: dict[object, Face | None] = {}  # stages that cut a face in the usual way share it
            for own, own_faces, own_lost in zip(wanted, faces, lost, strict=True):
                for row in own.rows_in(frame, frame + 1):
                    if np.isnan(own.box[row, 0]):
                        continue
                    if picture is None:
                        own_lost[f"are at times when {media.path} has no picture"] += 1
                    elif media.is_segment and own.stage.needs_picture:
                        own_lost["come from Ego4D's test set, without the picture around them"] += 1
                    elif face := _take_once(own.stage, media, picture, own.box[row], taken):
                        own_faces[row] = replace(face, is_estimated=True) if own.is_estimated[row] else face
                    else:
                        own_lost[f"do not fit the picture of {media.path} (boxes must be in pixels)"] += 1
    yield from chunks_until(end)


def _take_once(
    stage: FaceStage, media: Media, picture: Picture, box: Floats, taken: dict[object, Face | None]
) -> Face | None:
    is_usual = type(stage).cut is FaceStage.cut and not stage.needs_picture
    if (key := (is_usual or stage, box.tobytes())) not in taken:
        taken[key] = take_face(stage, media, picture, box)
    return taken[key]


def take_face(stage: FaceStage, media: Media, picture: Picture, box: Floats) -> Face | None:
    """What a stage sees of a box as the dataset gives it."""
    height, width = picture.shape[:2]
    scale = width / (media.box_frame_width or width)
    return stage.cut(picture, np.array([0, 0, width, height]) if media.is_segment else box * scale, media)


def _encode(task: Task, wanted: Wanted, rows: range, faces: dict[int, Face], fresh: Mapping[str, Steps]) -> Steps:
    stage = cast(FaceStage, task.loaded.stage)
    steps = Steps(
        track=wanted.track[rows.start : rows.stop],
        time_s=wanted.frame[rows.start : rows.stop] / GRID_HZ,
        present=np.zeros(len(rows), dtype=bool),
        columns=task.writer.blank(len(rows)),
    )
    if not faces:
        return steps
    seen, seen_faces = np.array(list(faces)) - rows.start, list(faces.values())
    upstream = {}
    for name, parent in task.loaded.recipe.upstream.items():
        entry = task.upstream.get(name)
        given = fresh[parent.key] if entry is None else entry.read(entry.rows_between(*steps.time_s[[0, -1]]))
        upstream[name] = _matching(given, steps[seen])

    def encode(batch: slice) -> None:
        output = stage.encode(seen_faces[batch], {name: rows[batch] for name, rows in upstream.items()})
        steps.present[seen[batch]] = output.get("present", True)
        for name, column in steps.columns.items():
            column[seen[batch]] = output[name]

    task.loaded.runtime.in_batches(len(seen), encode)
    return steps


def _matching(given: Steps, wanted: Steps) -> Steps:
    """The given steps, row for row with the wanted ones; masked where a frame has none."""
    row_of = {key: row for row, key in enumerate(zip(given.track, frame_at(given.time_s), strict=True))}
    rows = np.array([row_of.get(key, -1) for key in zip(wanted.track, frame_at(wanted.time_s), strict=True)])

    def take(column: Array) -> Array:
        return np.concatenate([column, np.zeros((1, *column.shape[1:]), column.dtype)])[rows]

    columns = {name: take(column) for name, column in given.columns.items()}
    return Steps(wanted.track, wanted.time_s, take(given.present), columns)
