"""Keeping fitted things away from the data that they are scored on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.terminal import some

if TYPE_CHECKING:
    from egocache.cache_schema.catalog import Catalog
    from egocache.cache_schema.clip import Clip

_TUNING_SHARE = 0.15


def tuning_groups(catalog: "Catalog") -> set[str]:
    """The training groups to hold out for model selection: the same for every head, setting and seed.

    Groups are taken in the order of their names' hashes until they hold 15% of the known speakers' labelled
    utterances, passing over any that would take that past a half. With a single group there are none.
    """
    sizes = Counter(
        clip.group
        for clip in catalog.clips.values()
        if clip.split == "train"
        for span, _, label in catalog.utterances[clip.id]
        if label is not None and span.speaker != UNKNOWN_SPEAKER
    )
    chosen: set[str] = set()
    held_out, total = 0, sizes.total()
    for group in sorted(sizes, key=digest_json):
        if held_out < _TUNING_SHARE * total and held_out + sizes[group] <= total / 2:
            chosen.add(group)
            held_out += sizes[group]
    return chosen


class Seen(msgspec.Struct, frozen=True):
    """What something was fitted on. Renaming a clip does not make it new, as its people and video count."""

    clips: list[str]
    groups: list[str]
    media: list[str]
    box_only: list[bool]  # the ways in which faces were cropped
    learned_groups: list[str] = []  # of `groups`, those whose labels a backbone trained on; no use for tuning
    spans: list[str] = []  # digests of who spoke when
    utterances_without_media: list[str] = []  # fingerprints, by which a renamed copy is known
    utterances_with_media: list[str] = []
    notices: list[str] = []  # what must be said of the data, such as that it is synthetic

    @classmethod
    def of(cls, clips: Sequence["Clip"], learned_groups: Iterable[str] = ()) -> "Seen":
        return cls(
            clips=sorted({clip.id for clip in clips}),
            groups=sorted({clip.group for clip in clips}),
            media=sorted({clip.media.digest for clip in clips if clip.media and clip.media.digest}),
            box_only=sorted({clip.media.box_only for clip in clips if clip.media}),
            learned_groups=sorted(set(learned_groups)),
        )

    def __or__(self, other: "Seen") -> "Seen":
        pairs = zip(*map(msgspec.structs.astuple, (self, other)), strict=True)
        return Seen(*(sorted({*ours, *theirs}) for ours, theirs in pairs))

    def refuse_overlap(self, clips: Iterable["Clip"], split: str) -> None:
        ids, groups, media = set(self.clips), set(self.groups), set(self.media)
        overlap = []
        for clip in clips:
            if clip.id in ids:
                overlap.append(f"{clip.id} (the same clip)")
            elif clip.group in groups:
                overlap.append(f"{clip.id} (group {clip.group})")
            elif clip.media and clip.media.digest in media:
                overlap.append(f"{clip.id} (the same video)")
        if overlap:
            raise InputError(
                f"Split '{split}' overlaps the training data, so its score would be too high: {some(overlap)}. "
                "Keep each group and each video file within one split, ingest again, and train a new run."
            )
