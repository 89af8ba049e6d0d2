"""Planned clips as the records of Ego4D's av_train.json and av_val.json."""

from itertools import groupby
from typing import Any

from demo_sample.plan import FRAME_RATE_HZ, WEARER_ID, Clip, Utterance
from demo_sample.scene import Actor
from demo_sample.sentences import Split

Record = dict[str, Any]


def root_record(videos: list[Record]) -> Record:
    return {
        "date": "270101",  # fixed, so that the file depends on the seed alone
        "version": "2.0",
        "description": "Synthetic egocache sample, labelled by rule. It holds no Ego4D data.",
        "videos": videos,
    }


def video_record(split: Split, clip: Clip, actors: dict[str, Actor]) -> Record:
    return {"video_uid": clip.video_uid, "split": split, "clips": [_clip(clip, actors)]}


def _clip(clip: Clip, actors: dict[str, Actor]) -> Record:
    duration_s = round(clip.frame_count / FRAME_RATE_HZ, 3)
    wearer = _person(clip, WEARER_ID, tracks=[])
    others = [_person(clip, person_id, _tracks(clip, actor)) for person_id, actor in actors.items()]
    for number, track in enumerate(track for person in others for track in person["tracking_paths"]):
        track["track_id"] = f"track_{number}"
    return {
        "clip_uid": clip.clip_uid,
        "source_clip_uid": clip.clip_uid,
        "video_uid": clip.video_uid,
        "video_start_sec": _video_time_s(clip, 0),
        "video_end_sec": _video_time_s(clip, duration_s),
        "video_start_frame": clip.video_start_frame,
        "video_end_frame": clip.video_start_frame + clip.frame_count,
        "clip_start_sec": 0,
        "clip_end_sec": duration_s,
        "clip_start_frame": 0,
        "clip_end_frame": clip.frame_count,
        "valid": True,
        "camera_wearer": wearer,
        "persons": [wearer, *others],
        "missing_voice_segments": [],
        "transcriptions": [_transcription(clip, utterance) for utterance in clip.utterances],
        "social_segments_talking": [_talking(clip, utterance) for utterance in clip.utterances],
        "social_segments_looking": [],
    }


def _person(clip: Clip, person_id: str, tracks: list[Record]) -> Record:
    return {
        "person_id": person_id,
        "camera_wearer": person_id == WEARER_ID,
        "tracking_paths": tracks,
        "voice_segments": [_voice(clip, utterance) for utterance in clip.said_by(person_id)],
    }


def _tracks(clip: Clip, actor: Actor) -> list[Record]:
    """One track for each unbroken sight of the face."""
    return [
        {
            "track": [_box(clip, actor, frame_index) for frame_index in run],
            "suspect": False,
            "unmapped_frames_count": 0,
            "unmapped_frames": [],
        }
        for hidden, run in groupby(range(clip.frame_count), key=lambda index: actor.hidden[index])
        if not hidden
    ]


def _box(clip: Clip, actor: Actor, frame_index: int) -> Record:
    return {
        **actor.face_box(frame_index)._asdict(),
        "frame": frame_index,
        "video_frame": clip.video_start_frame + frame_index,
        "clip_frame": None,
    }


def _talking(clip: Clip, utterance: Utterance) -> Record:
    return {
        **_voice(clip, utterance),
        "target": WEARER_ID if utterance.is_talking_to_me else None,
        "is_at_me": utterance.is_talking_to_me,
    }


def _voice(clip: Clip, utterance: Utterance) -> Record:
    return {
        "start_time": utterance.start_s,
        "end_time": utterance.end_s,
        "start_frame": utterance.frames[0],
        "end_frame": utterance.frames[-1],
        **_span_in_video(clip, utterance),
        "person": utterance.person_id,
    }


def _transcription(clip: Clip, utterance: Utterance) -> Record:
    return {
        "transcription": utterance.text,
        "person_id": utterance.person_id,
        "start_time_sec": utterance.start_s,
        "end_time_sec": utterance.end_s,
        **_span_in_video(clip, utterance),
    }


def _span_in_video(clip: Clip, utterance: Utterance) -> Record:
    return {
        "video_start_time": _video_time_s(clip, utterance.start_s),
        "video_end_time": _video_time_s(clip, utterance.end_s),
        "video_start_frame": clip.video_start_frame + utterance.frames[0],
        "video_end_frame": clip.video_start_frame + utterance.frames[-1],
    }


def _video_time_s(clip: Clip, clip_time_s: float) -> float:
    return round(clip.video_start_frame / FRAME_RATE_HZ + clip_time_s, 3)
