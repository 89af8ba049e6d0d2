"""Keeping fitted things away from the data that they are scored on."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from egocache.cache_schema.clip import Clip
from egocache.cache_schema.dataset import Example
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.terminal import some

_TUNING_SHARE = 0.15


def tuning_groups(examples: Sequence[Example], clips: Mapping[str, Clip]) -> set[str]:
    """The training groups to hold out for model selection: the same for every head and seed.

    Groups are taken in the order of their names' hashes until they hold 15% of the utterances, passing
    over any that would take that past a half. With a single group there are none.
    """
    sizes = Counter(clips[example.clip].group for example in examples)
    chosen: set[str] = set()
    held_out = 0
    for group in sorted(sizes, key=digest_json):
        if held_out < _TUNING_SHARE * len(examples) and held_out + sizes[group] <= len(examples) / 2:
            chosen.add(group)
            held_out += sizes[group]
    return chosen


class Seen(msgspec.Struct, frozen=True):
    """What something was fitted on. Renaming a clip does not make it new, as its people and video count."""

    clips: list[str]
    groups: list[str]
    media: list[str]
    box_only: list[bool]  # the ways in which faces were cropped

    @classmethod
    def of(cls, clips: Sequence[Clip]) -> "Seen":
        return cls(
            clips=sorted({clip.id for clip in clips}),
            groups=sorted({clip.group for clip in clips}),
            media=sorted({clip.media.digest for clip in clips if clip.media and clip.media.digest}),
            box_only=sorted({clip.media.box_only for clip in clips if clip.media}),
        )

    def refuse_overlap(self, clips: Iterable[Clip], split: str) -> None:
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
