"""Turns a clip of Ego4D's annotations into a `SourceClip`, whichever layout it was read from.

Known faults of the released files are corrected or dropped, and counted.
"""

from collections import Counter, defaultdict
from collections.abc import Set

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Boxes, Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import to_ms
from egocache.pipeline.sources.base import SourceClip
from egocache.pipeline.sources.ego4d import schema
from egocache.pipeline.sources.ego4d.schema import FRAME_RATE_HZ

USUAL_WEARER = "0"
TEST_CLIPS = "test clips, which have no annotations"


def clean(clip: schema.AnnotatedClip, split: str, group: str, media: Media, dropped: Counter[str]) -> SourceClip:
    """Adds what it drops or changes to `dropped`, where some reasons may get a count of 0."""
    person = clip.camera_wearer or next((person for person in clip.persons if person.camera_wearer), None)
    wearer = _person_id(person.person_id) if person else USUAL_WEARER
    utterances = _utterances(clip, wearer, dropped)
    return SourceClip(clip.clip_uid, split, group, wearer, media, utterances, _faces(clip, dropped))


def _person_id(written: str | None) -> str:
    """Ids also occur as "'2'", as ":-1" and empty."""
    return (written or "").strip("': ") or UNKNOWN_SPEAKER


def _span(person: str | None, people: Set[str], start_s: float, end_s: float, clip: schema.AnnotatedClip) -> Span:
    """The part of an interval that lies within the clip. Someone who is not among its people is unknown."""
    speaker = _person_id(person) if _person_id(person) in people else UNKNOWN_SPEAKER
    duration_s = clip.frame_count / FRAME_RATE_HZ
    start_ms, end_ms = (to_ms(min(max(time_s, 0), duration_s)) for time_s in (start_s, end_s))
    return Span(speaker, start_ms, end_ms)


def _utterances(clip: schema.AnnotatedClip, wearer: str, dropped: Counter[str]) -> list[Utterance]:
    people = {wearer, UNKNOWN_SPEAKER, *(_person_id(person.person_id) for person in clip.persons)}
    positive: dict[Span, bool] = {}  # each distinct span, and whether it is addressed to the wearer
    for segment in clip.social_segments_talking or ():
        span = _span(segment.person, people, segment.start_time, segment.end_time, clip)
        if segment.person is None:
            dropped["talking segments with no speaker"] += 1
        elif span.end_ms <= span.start_ms:
            dropped["talking segments of zero length or outside their clip"] += 1
        else:
            # Under a millisecond over is rounding, not a fault.
            cut_ms = max(span.start_ms - 1000 * segment.start_time, 1000 * segment.end_time - span.end_ms)
            dropped["talking segments cut to fit their clip"] += cut_ms >= 1
            is_unlisted = _person_id(segment.person) not in people
            dropped["talking segments by unlisted people, kept as unknown speakers"] += is_unlisted
            dropped["repeated talking segments, merged"] += span in positive
            # The benchmark's label. `is_at_me` misses 43% of the positives, and target "0" is one.
            positive[span] = positive.get(span, False) or segment.target is not None
    spans = sorted(positive, key=lambda span: (span.start_ms, span.end_ms, span.speaker))
    texts = _texts(clip, spans, people, dropped)
    labels = {span: int(positive[span]) for span in spans if span.speaker != wearer}
    dropped["targets on the wearer's own speech, ignored"] += sum(positive.values()) - sum(labels.values())
    return [Utterance(span, texts.get(span, ""), labels.get(span)) for span in spans]


def _texts(clip: schema.AnnotatedClip, spans: list[Span], people: Set[str], dropped: Counter[str]) -> dict[Span, str]:
    """Each transcription goes to the utterance of its speaker that it overlaps most."""
    pieces: defaultdict[Span, list[tuple[Span, str]]] = defaultdict(list)
    for record in clip.transcriptions or ():
        heard = _span(record.person_id, people, record.start_time_sec, record.end_time_sec, clip)
        text = " ".join((record.transcription or "").split())
        overlaps_ms = {
            span: min(span.end_ms, heard.end_ms) - max(span.start_ms, heard.start_ms)
            for span in spans
            if span.speaker == heard.speaker and span.start_ms < heard.end_ms and heard.start_ms < span.end_ms
        }
        if not text:
            dropped["blank transcriptions"] += 1
        elif not overlaps_ms:
            dropped["transcriptions that overlap no utterance of their speaker"] += 1
        else:
            pieces[max(overlaps_ms, key=overlaps_ms.__getitem__)].append((heard, text))
    return {span: " ".join(text for _, text in sorted(found)) for span, found in pieces.items()}


def _faces(clip: schema.AnnotatedClip, dropped: Counter[str]) -> Boxes:
    owners: list[str] = []
    boxes: list[schema.Box] = []
    for person in clip.persons:
        owner = _person_id(person.person_id)
        for path in person.tracking_paths:
            if "visual_anchor" in path.track_id:  # its `frame` is not where the face is
                dropped["boxes in anchor tracks"] += len(path.track)
            elif owner == UNKNOWN_SPEAKER:  # they would become the face of every unknown speaker
                dropped["boxes of people with no id"] += len(path.track)
            else:
                sized = [box for box in path.track if box.width > 0 and box.height > 0]
                inside = [box for box in sized if 0 <= box.frame < clip.frame_count]
                dropped["boxes with no width or height"] += len(path.track) - len(sized)
                dropped["boxes outside their clip's frames"] += len(sized) - len(inside)
                owners += [owner] * len(inside)
                boxes += inside
    times_s = [box.frame / FRAME_RATE_HZ for box in boxes]
    faces = Boxes.of(owners, times_s, [(box.x, box.y, box.width, box.height) for box in boxes])
    dropped["further boxes of one person on one frame"] += len(boxes) - len(faces)
    return faces
