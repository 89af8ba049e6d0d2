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
from egocache.cache_schema.timing import GRID_HZ, frame_at
from egocache.pipeline.extraction.job import Task
from egocache.pipeline.extraction.keyframes import BLOCK_FRAMES, nearest_keyframes
from egocache.pipeline.faces import Face
from egocache.pipeline.media.colour import tone_mapped
from egocache.pipeline.media.video import Picture, pictures_at, stretch_of, stretched
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.face import FaceStage, Sightings
from egocache.support.arrays import Array, Floats
from egocache.support.prefetch import prefetched

_CHUNK_FACES = 128
_CHUNK_FRAMES = 4096  # bounds the masked rows that a chunk holds

_Faces = list[dict[int, Face]]  # for each task, by row
_NamedSteps = tuple[Sequence[object], Steps]  # the people whom the tracks count (stages differ in those), and steps


@dataclass(frozen=True)
class Wanted:
    """A face stage's rows for a clip, in order of frame and then of person."""

    stage: FaceStage
    people: list[str]
    track: npt.NDArray[np.int64]
    frame: npt.NDArray[np.int64]
    box: Floats  # [row, 4]; NaN where the face is not in view
    is_estimated: npt.NDArray[np.bool_]
    lost: Counter[str]  # the boxes that gave no face, by reason

    @classmethod
    def by(cls, stage: FaceStage, clip: ClipData) -> "Wanted":
        seen = stage.sightings(clip)
        nobody = Sightings(np.empty(0, np.int64), np.empty((0, 4)), np.empty(0, bool))
        frame, box, is_estimated = map(np.concatenate, zip(nobody, *seen.values(), strict=True))
        track = np.arange(len(seen)).repeat([len(own.frame) for own in seen.values()])
        order = frame.argsort(kind="stable")
        return cls(stage, list(seen), track[order], frame[order], box[order], is_estimated[order], Counter())

    @property
    def has_box(self) -> npt.NDArray[np.bool_]:
        return ~np.isnan(self.box[:, 0])

    def rows_in(self, start_frame: int, stop_frame: int) -> range:
        return range(*self.frame.searchsorted((start_frame, stop_frame)))


def run(tasks: Sequence[Task]) -> None:
    """Decodes the frames that any of the tasks wants, and writes each task's steps."""
    wanted = [Wanted.by(cast(FaceStage, task.loaded.stage), task.clip) for task in tasks]
    for task, own in zip(tasks, wanted, strict=True):
        task.start(own.people)
    clip, media = tasks[0].clip, tasks[0].clip.media
    people = {own.people[track] for own in wanted for track in np.unique(own.track[own.has_box])}
    # Ego4D's boxes are the benchmark's, whatever they hold.
    if media and people and not (clip.is_detected or media.trusts_boxes or media.is_segment or media.from_first_frame):
        from egocache.pipeline.detection.face_finder import check_face_boxes  # slow to import

        tasks[0].warnings += check_face_boxes(media, clip.faces, people, tasks[0].loaded.runtime)
    chunk_faces = max(_CHUNK_FACES, *(task.loaded.runtime.batch_size for task in tasks))

    for frames, all_faces in prefetched(_decode(media, wanted, chunk_faces)):
        fresh: dict[str, _NamedSteps] = {}  # by key: a pass can hold two recipes of one stage
        for task, own, faces in zip(tasks, wanted, all_faces, strict=True):
            rows = own.rows_in(frames.start, frames.stop)
            with task.timed():
                fresh[task.loaded.recipe.key] = own.people, task.writer.append(_encode(task, own, rows, faces, fresh))
            task.on_progress(len(rows) / max(len(own.frame), 1))

    for task, own in zip(tasks, wanted, strict=True):
        task.warnings += [f"{count:,} face boxes {why}; those frames are masked" for why, count in own.lost.items()]
        if media and len(task.clip.faces) and len(own.frame) and not (own.has_box.any() or task.clip.is_detected):
            task.warnings.append(
                "it has face boxes, and none on a speaker while they speak; every frame is masked. Check that "
                "boxes and utterances use the same ids and clock"
            )


def _decode(media: Media | None, wanted: list[Wanted], chunk_faces: int) -> Generator[tuple[range, _Faces], None, None]:
    """Cuts the faces out, in chunks in each of which no task has much more than `chunk_faces` of them."""
    boxed = [own.frame[own.has_box] for own in wanted]
    decoded = np.unique(np.concatenate(boxed))
    pictures = pictures_at(media, decoded.tolist(), tone_map=False) if media else iter(())
    start, end = 0, max(int(own.frame.max(initial=-1)) for own in wanted) + 1
    while start < end:
        stop = min(end, start + _CHUNK_FRAMES)
        for frames in boxed:
            if (first_too_many := frames.searchsorted(start) + chunk_faces) < len(frames):
                stop = min(stop, max(int(frames[first_too_many]) // BLOCK_FRAMES * BLOCK_FRAMES, start + BLOCK_FRAMES))
        faces: _Faces = [{} for _ in wanted]
        if media:
            for frame in decoded[slice(*decoded.searchsorted((start, stop)))]:
                _add_faces(faces, media, wanted, frame, next(pictures))
        yield range(start, stop), faces
        start = stop
    next(pictures, None)  # closes the file; or, if no picture was wanted, checks that it can be opened


def _add_faces(to: _Faces, media: Media, wanted: list[Wanted], frame: int, picture: Picture | None) -> None:
    taken: dict[object, Face | None] = {}  # stages that cut a face in the same way share it
    for own, faces in zip(wanted, to, strict=True):
        stage, lost = own.stage, own.lost
        way = (stage.needs_picture, stage.settings.picture_edge) if type(stage).cut is FaceStage.cut else stage
        for row in own.rows_in(frame, frame + 1):
            if np.isnan(own.box[row, 0]):
                continue
            if picture is None:
                lost[f"are at times when {media.path} has no picture, or a damaged one"] += 1
            elif media.is_segment and stage.needs_picture:
                lost["come from Ego4D's test set, without the picture around them"] += 1
            else:
                if (key := (way, own.box[row].tobytes())) not in taken:
                    taken[key] = take_face(stage, media, picture, own.box[row], tone_map=True)
                if face := taken[key]:
                    faces[row] = replace(face, is_estimated=True) if own.is_estimated[row] else face
                else:
                    lost[f"do not fit the picture of {media.path} (boxes must be in pixels)"] += 1


def take_face(stage: FaceStage, media: Media, picture: Picture, box: Floats, tone_map: bool = False) -> Face | None:
    """What a stage sees of a box as the dataset gives it. `tone_map` is for a picture that is not tone-mapped yet."""
    height, width = picture.shape[:2]
    if media.is_segment:
        return stage.cut(picture, np.array([0, 0, width, height]), media)
    scale, stretch = width / (media.box_frame_width or width), stretch_of(media)
    face = stage.cut(stretched(picture, stretch), box * scale * stretch, media)
    return replace(face, patch=tone_mapped(face.patch, media)) if face and tone_map else face


def _encode(task: Task, wanted: Wanted, rows: range, faces: dict[int, Face], fresh: Mapping[str, _NamedSteps]) -> Steps:
    """The steps of these rows. Those with no face are masked."""
    track, frame = wanted.track[rows.start : rows.stop], wanted.frame[rows.start : rows.stop]
    steps = Steps(track, frame / GRID_HZ, np.zeros(len(rows), dtype=bool), task.writer.blank(len(rows)))
    if not faces:
        return steps
    stage, found = cast(FaceStage, task.loaded.stage), np.array(list(faces))
    keyframes = nearest_keyframes(wanted.track[found], wanted.frame[found], wanted.box[found], stage.keyframe_stride)
    before, after = (found[each] - rows.start for each in keyframes)
    is_keyframe = before == after
    seen, seen_faces = before[is_keyframe], [faces[row] for row in found[is_keyframe]]
    upstream = {}
    for name, parent in task.loaded.recipe.upstream.items():
        if (entry := task.upstream.get(name)) is None:
            given = fresh[parent.key]
        else:
            given = entry.tracks, entry.read(entry.rows_between(*steps.time_s[[0, -1]]))
        upstream[name] = _matching(given, wanted.people, steps[seen])

    def encode(batch: slice) -> None:
        given = {name: rows[batch] for name, rows in upstream.items()}
        output = task.loaded.run(lambda stage: stage.encode(seen_faces[batch], given))
        steps.present[seen[batch]] = output.get("present", True)
        for name, column in steps.columns.items():
            column[seen[batch]] = output[name]

    task.loaded.runtime.in_batches(len(seen), encode)
    is_between = ~is_keyframe & steps.present[before] & steps.present[after]
    if len(between := found[is_between] - rows.start):
        steps.present[between] = True
        columns = stage.interpolate(steps[before[is_between]], steps[after[is_between]], steps.time_s[between])
        for name, column in steps.columns.items():
            column[between] = columns[name]
    return steps


def _matching(named: _NamedSteps, people: Sequence[str], wanted: Steps) -> Steps:
    """An upstream stage's steps for the wanted people and frames, row for row. Those that it lacks are masked."""
    tracks, given = named
    row_of = {(tracks[t], f): row for row, (t, f) in enumerate(zip(given.track, frame_at(given.time_s), strict=True))}
    rows = [row_of.get((people[t], f), -1) for t, f in zip(wanted.track, frame_at(wanted.time_s), strict=True)]

    def take(column: Array) -> Array:
        return np.concatenate([column, np.zeros((1, *column.shape[1:]), column.dtype)])[rows]  # row -1 is blank

    return Steps(wanted.track, wanted.time_s, take(given.present), {k: take(v) for k, v in given.columns.items()})
