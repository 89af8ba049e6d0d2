"""The record of what something was fitted on. `leaks` makes and checks it."""

import msgspec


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

    def __or__(self, other: "Seen") -> "Seen":
        pairs = zip(*map(msgspec.structs.astuple, (self, other)), strict=True)
        return Seen(*(sorted({*ours, *theirs}) for ours, theirs in pairs))
