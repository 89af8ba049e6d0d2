"""Names detected faces after the speakers of given utterances, in a clip that has no boxes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.recipe import Column
from egocache.pipeline.builtin.speakers import LipReadingStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.detection import BOX_COLUMNS, Detection, OnTime, boxes_in
from egocache.support.terminal import some


class SpeakerFaces(LipReadingStage):
    detects = "named faces"
    upstream = ("voice", "faces")
    reads = ("media", "spans", "wearer")

    def columns(self) -> dict[str, Column]:
        return BOX_COLUMNS

    def detect(self, clip: ClipData, upstream: Mapping[str, Entry], on_time: OnTime) -> Detection:
        from egocache.pipeline.detection.speech import Voice
        from egocache.pipeline.detection.turns import name_faces, speech_of

        faces, voice = upstream["faces"], Voice.read(upstream["voice"])
        if not (clip.media and faces.tracks):
            return Detection([], [])
        boxes = boxes_in(faces)
        visible = set(clip.speakers) - {clip.wearer, UNKNOWN_SPEAKER}
        speech = speech_of([span for span in clip.spans if span.speaker in visible], voice)
        lips = self._read_lips(clip.media, boxes, [steps for _, steps in speech], on_time)
        name_of = name_faces(boxes, speech, voice, lips, taken={*clip.speakers, clip.wearer})
        people, person = np.unique([name_of[str(track)] for track in faces.tracks], return_inverse=True)
        steps = faces.read(faces.rows_in_order)
        faceless = sorted(visible - set(name_of.values()))
        notes = [f"no face was seen to speak as {some(faceless)}, whose frames are masked"] if faceless else []
        return Detection(people.tolist(), [replace(steps, track=person[steps.track])], notes)
