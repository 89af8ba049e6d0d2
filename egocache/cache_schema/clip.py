"""The catalog's record of one clip, and the identity of its media."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from egocache.cache_schema.annotations import Boxes, Facet, Utterance
from egocache.support.digests import digest_json, remembered_digest, stamp_of
from egocache.support.errors import MediaError


class Media(msgspec.Struct, frozen=True, kw_only=True):
    """Where a clip's sound and picture are, and how to read them. The file need not exist."""

    path: str
    is_segment: bool = False  # the path is a folder of Ego4D's test set, with audio/aud.wav and face/<frame>.jpg
    offset_s: float = 0.0  # where the clip starts in the file
    duration_s: float | None = None  # None: to the end of the file
    from_first_frame: bool = False  # time zero is the first picture, not the start of the file
    box_frame_width: int | None = None  # width of the picture that boxes refer to, if not the file's
    box_only: bool = False  # backbones see the box alone, stretched square, as in Ego4D's test set
    rotation_deg: int = 0  # clockwise, after any rotation that the file asks for
    sound: "Media | None" = None  # a file that replaces this one's sound; its `offset_s` is where the clip starts in it
    sound_tracks: tuple[int, ...] = ()  # the tracks to mix, counted from 1; empty lets the decoder choose
    trusts_boxes: bool = False  # the user vouches for the face boxes, so they are not searched for faces

    # Sources leave the rest alone. It is filled in from the file.
    digest: str = ""  # of the file's bytes; empty if it was never seen
    stamp: str = ""  # of its size and change times when the digest was taken
    picture_quirks: tuple[str, ...] = ()  # what needs special decoding, such as HDR; it enters the keys
    sound_quirks: tuple[str, ...] = ()
    examined: str = ""  # the digest of the file in which quirks were last looked for

    def refreshed(self) -> "Media":
        """With the digests and quirks of the files as they are now. For one that is out of reach, the last stand."""
        media = replace(self, sound=self.sound.refreshed()) if self.sound else self
        with suppress(OSError):
            if (stamp := stamp_of(Path(self.path))) != self.stamp:
                media = replace(media, digest=remembered_digest(Path(self.path)), stamp=stamp)
            if media.examined != media.digest and not self.is_segment:
                from egocache.support.recordings.survey import survey  # imports PyAV, which most readers never need

                media = replace(media, examined=media.digest)
                with suppress(MediaError):  # extraction will report it
                    found = survey(Path(self.path))
                    media = replace(media, picture_quirks=found.picture_quirks, sound_quirks=found.sound_quirks)
        return media

    def with_digests_of(self, earlier: "Media") -> "Media":
        """With what is already known of those files that are the same as `earlier`'s."""
        sound = self.sound.with_digests_of(earlier.sound) if self.sound and earlier.sound else self.sound
        known = ("digest", "stamp", "picture_quirks", "sound_quirks", "examined") if earlier.path == self.path else ()
        return replace(self, sound=sound, **{name: getattr(earlier, name) for name in known})

    @property
    def is_whole_file(self) -> bool:
        """Whether it is all of an ordinary file, timed and measured as a player shows it."""
        is_part = self.is_segment or self.offset_s or self.duration_s is not None
        return not (is_part or self.from_first_frame or self.box_frame_width)

    @property
    def facets(self) -> dict[Facet, str]:
        """What keys are made from. An ordinary file has no `picture` or `sound`, and each affects only its readers."""
        facets: dict[Facet, str] = {"media": self.identity, "framing": f"{self.box_frame_width} {self.box_only}"}
        if self.rotation_deg or self.picture_quirks:
            facets["picture"] = digest_json([self.rotation_deg, self.picture_quirks])
        sound = [self.sound and self.sound.identity, self.sound_tracks, (self.sound or self).sound_quirks]
        if any(sound):
            facets["sound"] = digest_json(sound)
        return facets

    @property
    def identity(self) -> str:
        """A digest of the file's bytes and the clip's place in them."""
        return digest_json([self.digest, self.offset_s, self.duration_s, self.from_first_frame])


class Clip(msgspec.Struct, frozen=True):
    id: str
    source: str  # the dataset that it was ingested from
    split: str
    group: str
    wearer: str
    media: Media | None
    annotations: dict[Facet, str]  # digests of spans, text, faces and bodies
    detectable: tuple[Facet, ...] = ()  # of faces and spans, those that its source leaves to detection
    detected: dict[Facet, str] = {}  # annotations that a stage found, and the key of its entry
    detected_in: str = ""  # the identity of the media that they were found in
    notice: str = ""  # what must be said beside any result from it, such as that it is synthetic
    prefers_text: bool = False  # its text, such as a corrected transcript, takes the place of Whisper's words

    @property
    def is_plain_video(self) -> bool:
        """Whether it was ingested as a file of its own, and not as part of a dataset."""
        return self.media is not None and self.source == self.media.path

    @property
    def has_stale_detections(self) -> bool:
        return bool(self.detected) and self.detected_in != self._media_identity

    @property
    def awaits_detection(self) -> bool:
        return self.has_stale_detections or bool({*self.detectable} - self.detected.keys())

    @property
    def facets(self) -> dict[Facet, str]:
        """The digest of each part of the clip that a stage can read."""
        media: dict[Facet, str] = self.media.facets if self.media else {"media": "", "framing": ""}
        text = self.annotations["text"] + (" preferred" if self.prefers_text else "")
        return {**self.annotations, "text": text, "id": self.id, **media, "wearer": self.wearer}

    @property
    def _media_identity(self) -> str:
        facets = self.media.facets if self.media else {}
        return " ".join(digest for facet, digest in facets.items() if facet != "framing")

    def with_annotations(
        self, facets: Collection[Facet], digests: Mapping[Facet, str], detected: dict[Facet, str]
    ) -> "Clip":
        """A copy whose `facets` are taken from `digests`. Text goes with its spans."""
        taken = {f: digest for f, digest in digests.items() if ("spans" if f == "text" else f) in facets}
        media = self._media_identity if detected else ""
        return replace(self, annotations=self.annotations | taken, detected=detected, detected_in=media)

    def refreshed(self) -> "Clip":
        return replace(self, media=self.media and self.media.refreshed())


def digest_annotations(utterances: list[Utterance], faces: Boxes, bodies: Boxes) -> dict[Facet, str]:
    """Digests of the annotations' values, so it does not matter where they came from or in which order."""
    ordered = sorted(utterances, key=lambda utterance: utterance.span)
    return {
        "spans": digest_json([utterance.span for utterance in ordered]),
        "text": digest_json([(utterance.span, utterance.text) for utterance in ordered]),
        "faces": _digest_boxes(faces),
        "bodies": _digest_boxes(bodies),
    }


def _digest_boxes(boxes: Boxes) -> str:
    if not len(boxes):
        return ""
    columns = boxes.person.astype("<i4"), boxes.time_ms.astype("<i8"), boxes.xywh.astype("<f4")
    return digest_json([boxes.people, *(xxhash.xxh3_128_hexdigest(column.tobytes()) for column in columns)])
