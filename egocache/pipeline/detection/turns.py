"""Who speaks when: a face whose mouth moves with the sound, else the wearer if it is loud, else someone unseen."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from egocache.cache_schema.annotations import Boxes, Span
from egocache.pipeline.detection.lips import CONVINCING, Evidence, LipMotion
from egocache.pipeline.detection.speech import LONGEST_STEPS, STEP_MS, Flags, Voice, runs_of, steps_in
from egocache.pipeline.faces import times_by_person
from egocache.support.arrays import Array

SpokenSteps = list[tuple[str, range]]  # speakers, and steps in which they speak

UNSEEN = "unseen"

_OUT_OF_SIGHT = -0.05  # evidence per step. A speaker who is lost for a moment is still the speaker.

# The evidence that it takes to change the speaker: in mid-speech, in a pause, and where the voice changes.
_SWITCH, _SWITCH_IN_PAUSE, _SWITCH_AT_NEW_VOICE = 12.0, 9.0, 2.0
_PAUSE_S = 0.15

_LEAST_SEEN_S = 1.0  # of a face's speech, to tell how loud it is


class Turn(NamedTuple):
    speaker: str
    steps: range
    voice: int  # the step at which this stretch of one voice began


def find_turns(voice: Voice, voiced: Flags, runs: Sequence[range], lips: Mapping[str, LipMotion]) -> Iterator[Turn]:
    """Stretches of one voice and one speaker, in order. Each begins and ends with a voiced step."""
    evidence = Evidence(voice, lips, runs, _OUT_OF_SIGHT)
    for run in runs:
        changes = sorted({run.start, *voice.changes(run, voiced)})
        by_face = evidence.during(run)
        switch_costs = np.full(len(run), _SWITCH)
        for pause in runs_of(~voiced[run]):
            if len(pause) >= steps_in(_PAUSE_S):
                switch_costs[pause] = _SWITCH_IN_PAUSE
        switch_costs[np.array(changes) - run.start] = _SWITCH_AT_NEW_VOICE
        path = _best_path(np.column_stack([np.zeros(len(run)), *by_face.values()]), switch_costs)
        names = [UNSEEN, *by_face]
        for start, stop in pairwise([*changes, run.stop]):
            for state, steps in groupby(range(start, stop), lambda step: path[step - run.start]):  # noqa: B023
                if heard := [step for step in steps if voiced[step]]:
                    yield Turn(names[state], range(heard[0], heard[-1] + 1), start)


def _best_path(scores: Array, switch_costs: Array) -> Array:
    """Viterbi over [step, state]. State 0 is the unseen speaker; any other costs something to name."""
    states = np.arange(scores.shape[1])
    naming = np.where(states > 0, CONVINCING, 0)
    totals, sources = -naming, np.empty(scores.shape, np.int32)
    for step, (score, cost) in enumerate(zip(scores, switch_costs, strict=True)):
        switched = totals.max() - cost - naming
        sources[step] = np.where(switched > totals, totals.argmax(), states)
        totals = np.maximum(totals, switched) + score
    path = np.full(len(scores), totals.argmax())
    for step in range(len(scores) - 1, 0, -1):
        path[step - 1] = sources[step, path[step]]
    return path


def mark_wearer(turns: list[Turn], voice: Voice, wearer: str, margin_db: float) -> list[Turn]:
    """Unseen turns become the wearer's if they are louder, by the margin, than every face that speaks.

    Only a face is known not to be the wearer. Without one, loud and quiet speech may as well be two bystanders'.
    """
    levels_db = np.array([np.quantile(voice.level_db[turn.steps], 0.8) for turn in turns])
    lengths, speakers = np.array([len(turn.steps) for turn in turns]), np.array([turn.speaker for turn in turns])
    faces_db = [
        np.average(levels_db[is_own], weights=lengths[is_own])
        for face in set(speakers) - {UNSEEN}
        if lengths[is_own := speakers == face].sum() >= steps_in(_LEAST_SEEN_S)
    ]
    threshold_db = max(faces_db, default=np.inf) + margin_db
    return [
        turn._replace(speaker=wearer) if turn.speaker == UNSEEN and level_db >= threshold_db else turn
        for turn, level_db in zip(turns, levels_db, strict=True)
    ]


def join(turns: list[Turn], max_pause_s: float) -> list[Turn]:
    """One turn for each speaker's unbroken speech. Unseen people share a name, so there a new voice is a new turn."""
    joined = turns[:1]
    for turn in turns[1:]:
        last = joined[-1]
        is_same = last.speaker == turn.speaker and (turn.speaker != UNSEEN or last.voice == turn.voice)
        is_close = turn.steps.start - last.steps.stop <= steps_in(max_pause_s)
        if is_same and is_close and turn.steps.stop - last.steps.start <= LONGEST_STEPS:
            joined[-1] = last._replace(steps=range(last.steps.start, turn.steps.stop))
        else:
            joined.append(turn)
    return joined


def split_long(turn: Turn, voiced: Flags, longest_s: float) -> list[Turn]:
    """Cuts a long turn at its longest pause, repeatedly, since each sentence may have another addressee."""

    def cuts(steps: range) -> list[int]:
        pause = max(runs_of(~voiced[steps]), key=len, default=range(0))
        if len(steps) <= steps_in(longest_s) or len(pause) < steps_in(_PAUSE_S):
            return []
        return [*cuts(steps[: pause.start]), steps[pause[len(pause) // 2]], *cuts(steps[pause.stop :])]

    edges = turn.steps.start, *cuts(turn.steps), turn.steps.stop
    return [turn._replace(steps=range(*ends)) for ends in pairwise(edges)]


def spans_of(turns: Sequence[Turn]) -> list[Span]:
    """The turns as utterances. Each begins a step early if there is room, as speech is detected a little late."""
    ends = [0, *(turn.steps.stop for turn in turns)]
    return [
        Span(turn.speaker, max(turn.steps.start - 1, earlier_end) * STEP_MS, turn.steps.stop * STEP_MS)
        for turn, earlier_end in zip(turns, ends, strict=False)
    ]


def speech_of(spans: Sequence[Span], voice: Voice) -> SpokenSteps:
    """The parts of these utterances for which the clip has sound, long ones in pieces."""
    pieces = []
    for span in spans:
        steps = range(span.start_ms // STEP_MS, min(span.end_ms // STEP_MS, len(voice.level_db)))
        pieces += [(span.speaker, steps[start:][:LONGEST_STEPS]) for start in range(0, len(steps), LONGEST_STEPS)]
    return [(speaker, steps) for speaker, steps in pieces if len(steps) > 1]


def name_faces(
    boxes: Boxes, speech: SpokenSteps, voice: Voice, lips: Mapping[str, LipMotion], taken: set[str]
) -> dict[str, str]:
    """Names each face after its given speaker, or else with a name that is not `taken`. A speaker has one at a time."""
    evidence = Evidence(voice, lips, [steps for _, steps in speech])
    support: dict[tuple[str, str], float] = defaultdict(float)
    for speaker, steps in speech:
        for face, scores in evidence.during(steps).items():
            support[face, speaker] += scores.sum()

    times_ms = times_by_person(boxes)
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
