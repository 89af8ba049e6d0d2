"""Who says what and when, which way they face, and when their face is hidden.

Speaker, timing and visibility are drawn without regard to the label, so that none of them gives it away.
"""

import uuid
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from demo_sample.sentences import Split, remarks, requests

FRAME_RATE_HZ = 30
WEARER_ID = "0"
UNKNOWN_ID = "-1"

# Long enough that a face hidden for a pause and part of an utterance is gone for over half a second.
PAUSE_FRAMES = 8

Hidden = Literal["never", "start", "end", "throughout"]

# A sixth of the utterances lose every face frame and a third lose half: a third of the frames in all.
HIDDEN_MIX: tuple[Hidden, ...] = ("throughout", "start", "end", "never", "never", "never")


class Cues(NamedTuple):
    facing: bool
    addressing: bool


# Either cue alone is common among the negatives, so a head needs both.
CUE_SHARES = {
    Cues(facing=True, addressing=True): 0.40,
    Cues(facing=True, addressing=False): 0.25,
    Cues(facing=False, addressing=True): 0.25,
    Cues(facing=False, addressing=False): 0.10,
}


class Turn(NamedTuple):
    """An utterance that has no words or time yet."""

    person_id: str
    cues: Cues
    hidden: Hidden


@dataclass(frozen=True)
class Utterance:
    person_id: str
    text: str
    frames: range
    yaw_deg: float
    hidden_frames: range
    is_talking_to_me: bool

    # Both times lie inside their frames, so that rounding down gives those frames back.
    @property
    def start_s(self) -> float:
        return round((self.frames[0] + 0.25) / FRAME_RATE_HZ, 3)

    @property
    def end_s(self) -> float:
        return round((self.frames[-1] + 0.75) / FRAME_RATE_HZ, 3)


@dataclass(frozen=True)
class Clip:
    clip_uid: str
    video_uid: str
    video_start_frame: int
    visible_ids: tuple[str, ...]
    utterances: tuple[Utterance, ...]

    @property
    def frame_count(self) -> int:
        return self.utterances[-1].frames.stop + PAUSE_FRAMES

    def said_by(self, person_id: str) -> list[Utterance]:
        return [utterance for utterance in self.utterances if utterance.person_id == person_id]


def plan_split(split: Split, clip_count: int, utterances_per_clip: int, rng: np.random.Generator) -> list[Clip]:
    """Each clip has `utterances_per_clip` by visible people, one by the wearer, and at times an unknown's."""
    total = clip_count * utterances_per_clip
    cues = [cue for cue, share in CUE_SHARES.items() for _ in range(round(share * total))]
    # The cues are in runs, so shuffling within short blocks gives every run the same mix.
    hidden = [HIDDEN_MIX[i] for _ in range(0, total, len(HIDDEN_MIX)) for i in rng.permutation(len(HIDDEN_MIX))]

    clips = []
    for clip_index in range(clip_count):
        visible_ids = ("1", "2") if clip_index % 2 else ("1",)
        dealt = rng.permutation(range(clip_index, total, clip_count))
        turns = [Turn(visible_ids[n % len(visible_ids)], cues[i], hidden[i]) for n, i in enumerate(dealt)]
        unseen_ids = (WEARER_ID, UNKNOWN_ID) if clip_index % 5 == 0 else (WEARER_ID,)
        turns += [Turn(unseen_id, Cues(facing=False, addressing=False), "never") for unseen_id in unseen_ids]
        rng.shuffle(turns)
        clips.append(
            Clip(
                clip_uid=_uid(rng),
                video_uid=_uid(rng),
                video_start_frame=int(rng.integers(60)) * FRAME_RATE_HZ,
                visible_ids=visible_ids,
                utterances=_schedule(turns, split, rng),
            )
        )
    return clips


def _schedule(turns: list[Turn], split: Split, rng: np.random.Generator) -> tuple[Utterance, ...]:
    utterances = []
    start_frame = PAUSE_FRAMES
    for person_id, cues, hidden in turns:
        frames = range(start_frame, start_frame + rng.integers(25, 40))
        turned_deg = rng.uniform(0, 4) if cues.facing else rng.uniform(36, 40)
        utterances.append(
            Utterance(
                person_id=person_id,
                text=str(rng.choice(requests(split) if cues.addressing else remarks(split))),
                frames=frames,
                yaw_deg=float(rng.choice([-1, 1]) * turned_deg),
                hidden_frames=_hidden_frames(hidden, frames, rng),
                is_talking_to_me=cues.facing and cues.addressing,
            )
        )
        start_frame = frames.stop + PAUSE_FRAMES
    return tuple(utterances)


def _hidden_frames(hidden: Hidden, frames: range, rng: np.random.Generator) -> range:
    """Includes the adjoining pauses, since readers fill short gaps in a track by interpolation."""
    before, after = frames.start - PAUSE_FRAMES, frames.stop + PAUSE_FRAMES
    middle = frames.start + round(len(frames) * rng.uniform(0.4, 0.6))
    return {
        "never": range(0),
        "start": range(before, middle),
        "end": range(middle, after),
        "throughout": range(before, after),
    }[hidden]


def _uid(rng: np.random.Generator) -> str:
    return str(uuid.UUID(bytes=rng.bytes(16), version=4))
