"""Draws a prediction on a clip's pictures: every face's box, and the pose and score of whoever speaks."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from egocache.cache_schema.annotations import MAX_GAP_S, Boxes
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.timing import GRID_HZ, frame_at, frames_of, to_ms
from egocache.prediction.verdicts import Verdict
from egocache.reporting.overlay import draw_pose
from egocache.support.arrays import Array

_WINDOW_FRAMES = 300
_COLOURS = {True: "#2fd39e", False: "#ffa62b", None: "#c3a6ff"}  # by `to_wearer`
_SILENT = "#e4e8ee"


class Annotator:
    """Looks annotations up for a window of frames at a time, so a long video costs no more per frame."""

    def __init__(self, verdicts: Sequence[Verdict], boxes: Boxes, pose: Entry | None) -> None:
        self._all_spoken = [(frames_of(to_ms(each.start), to_ms(each.end)), each) for each in verdicts]
        self._all_boxes, self._pose = boxes, pose
        self._window = range(0)

    def draw(self, image: Image.Image, frame: int, scale: Array) -> None:
        """`scale` [4] takes boxes to the image's pixels."""
        if frame not in self._window:
            self._look_up(range(frame, frame + _WINDOW_FRAMES))
        draw, unit_px = ImageDraw.Draw(image), max(min(image.size) // 240, 1)
        speaking = {verdict.speaker: verdict for frames, verdict in self._spoken if frame in frames}
        for person, boxes in self._boxes.items():
            x, y, width, height = boxes[frame - self._window.start] * scale
            if np.isnan(x):
                continue
            verdict = speaking.get(person)
            colour = _COLOURS[verdict.to_wearer] if verdict else _SILENT
            draw.rectangle((x - 1, y - 1, x + width + 1, y + height + 1), outline="black")  # shows against the sky
            draw.rectangle((x, y, x + width, y + height), outline=colour, width=unit_px * (2 if verdict else 1))
            score = f" {verdict.score:.2f}" if verdict and verdict.score is not None else ""
            _tag(draw, (max(x, 0), max(y, 12 * unit_px)), person + score, colour, 8 * unit_px)
            if (rotation := self._rotations.get((person, frame))) is not None:
                draw_pose(draw, rotation, np.array([x + width / 2, y + height / 2]), max(width, height) / 2)
        for line, verdict in enumerate(speaking.values()):
            corner = 4 * unit_px, image.height - (4 + 16 * line) * unit_px
            _tag(draw, corner, verdict.summary, _COLOURS[verdict.to_wearer], 10 * unit_px)

    def _look_up(self, window: range) -> None:
        self._window = window
        self._spoken = [(f, each) for f, each in self._all_spoken if f.start < window.stop and f.stop > window.start]
        first_s, last_s = window.start / GRID_HZ, window.stop / GRID_HZ
        boxes = self._all_boxes
        is_near = (boxes.time_ms >= to_ms(first_s - MAX_GAP_S)) & (boxes.time_ms <= to_ms(last_s + MAX_GAP_S))
        people = [boxes.people[index] for index in np.unique(boxes.person[is_near])]
        self._boxes = {person: boxes.at(person, np.array(window)) for person in people}
        self._rotations: dict[tuple[object, int], Array] = {}
        if self._pose is not None:
            steps = self._pose.read(self._pose.rows_between(first_s, last_s))
            steps = steps[steps.present]
            keys = zip(
                (self._pose.tracks[track] for track in steps.track), frame_at(steps.time_s).tolist(), strict=True
            )
            self._rotations = dict(zip(keys, steps.columns["rotation"], strict=True))


def _tag(draw: ImageDraw.ImageDraw, bottom_left: tuple[float, float], text: str, colour: str, size_px: int) -> None:
    text, font, padding = " ".join(text.split()), _font(size_px), size_px // 4
    left, bottom = bottom_left
    right, top = left + font.getlength(text) + 2 * padding, bottom - size_px - 2 * padding
    draw.rectangle((left, top, right, bottom), colour)
    draw.text((left + padding, (top + bottom) / 2), text, "black", font, anchor="lm")


_font = functools.cache(ImageFont.load_default)
