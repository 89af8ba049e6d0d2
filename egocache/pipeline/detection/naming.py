"""Which face belongs to which speaker, when the utterances are given and the boxes are not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from egocache.cache_schema.annotations import Boxes, Span
from egocache.pipeline.detection.evidence import CONVINCING, Evidence, LipMotion
from egocache.pipeline.detection.speech import LONGEST_STEPS, STEP_MS, Voice

SpokenSteps = list[tuple[str, range]]  # speakers, and steps in which they speak


def speech_of(spans: Sequence[Span], voice: Voice) -> SpokenSteps:
    """The parts of these utterances for which the clip has sound, long ones in pieces."""
    pieces = [
        (span.speaker, steps[start : start + LONGEST_STEPS])
        for span in spans
        for steps in [range(span.start_ms // STEP_MS, min(span.end_ms // STEP_MS, len(voice.level_db)))]
        for start in range(0, len(steps), LONGEST_STEPS)
    ]
    return [(speaker, steps) for speaker, steps in pieces if len(steps) > 1]


def name_faces(
    boxes: Boxes, speech: SpokenSteps, voice: Voice, lips: Mapping[str, LipMotion], taken: set[str]
) -> dict[str, str]:
    """A name for every track: its speaker's, or else one that is not `taken`. A speaker has one face at a time."""
    evidence = Evidence(voice, lips, [steps for _, steps in speech])
    support: dict[tuple[str, str], float] = defaultdict(float)
    for speaker, steps in speech:
        for face, scores in evidence.during(steps).items():
            support[face, speaker] += scores.sum()

    times_ms = dict(zip(boxes.people, np.split(boxes.time_ms, np.flatnonzero(np.diff(boxes.person)) + 1), strict=True))
    faces_of: dict[str, list[str]] = defaultdict(list)
    names = {}
    for (face, speaker), total in sorted(support.items(), key=lambda item: -item[1]):
        first_ms, last_ms = times_ms[face][[0, -1]]
        is_free = all(last_ms < times_ms[other][0] or times_ms[other][-1] < first_ms for other in faces_of[speaker])
        if total >= CONVINCING and face not in names and is_free:
            names[face] = speaker
            faces_of[speaker].append(face)
    for face in set(boxes.people) - names.keys():
        names[face] = face
        while names[face] in taken:
            names[face] = f"other-{names[face]}"
    return names
