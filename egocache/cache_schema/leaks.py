"""Keeps whatever is fitted away from the data that it is scored on."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Utterance
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.seen import Seen
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.terminal import some

_TUNING_SHARE = 0.15

# Two recordings agree in this much only by rare chance.
_DISTINCTIVE_WORDS = 5
_DISTINCTIVE_DURATIONS = 3
_DISTINCTIVE_LABELS = 6  # of each kind
_UNREPEATABLE_DURATIONS = 20  # nobody who follows a script repeats so many, to the millisecond
_EXCERPT_ROWS, _EXCERPTS_KEPT = 8, 4  # for each clip


def tuning_groups(catalog: Catalog) -> set[str]:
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


def seen_in(catalog: Catalog, clips: Sequence[Clip], learned_groups: Iterable[str] = ()) -> Seen:
    """The record to keep with anything that is fitted on these clips."""
    owners = defaultdict(list)
    for clip in clips:
        for fingerprint in _fingerprints(catalog.utterances[clip.id], to_keep=True):
            owners[fingerprint].append(clip)
    # A fingerprint that several groups share may come from a script that they follow, which identifies no recording.
    unscripted = {
        clip.id for clip in clips if _distinct_lengths(catalog.utterances[clip.id]) >= _UNREPEATABLE_DURATIONS
    }
    unique = {key for key, own in owners.items() if own[0].id in unscripted or len({c.group for c in own}) == 1}
    with_media = {fingerprint for fingerprint in unique if all(map(_media_digests, owners[fingerprint]))}
    return Seen(
        clips=sorted({clip.id for clip in clips}),
        groups=sorted({clip.group for clip in clips}),
        media=sorted({digest for clip in clips for digest in _media_digests(clip)}),
        box_only=sorted({clip.media.box_only for clip in clips if clip.media}),
        learned_groups=sorted(set(learned_groups)),
        spans=sorted({clip.annotations["spans"] for clip in clips}),
        utterances_without_media=sorted(unique - with_media),
        utterances_with_media=sorted(with_media),
        notices=sorted({clip.notice for clip in clips} - {""}),
    )


def recognised(seen: Seen, clips: Iterable[Clip]) -> list[Clip]:
    """The clips that were seen, by id and by content. Labels may have been corrected since."""
    ids, media, spans = set(seen.clips), set(seen.media), set(seen.spans)

    def has_same_content(clip: Clip) -> bool:
        if media and (digests := _media_digests(clip)):
            return not media.isdisjoint(digests)
        return not spans or clip.annotations["spans"] in spans

    return [clip for clip in clips if clip.id in ids and has_same_content(clip)]


def refuse_overlap(seen: Seen, catalog: Catalog, clips: Iterable[Clip], split: str) -> None:
    """Refuses clips that share an id, a group or a recording with what was seen, whatever they are called now."""
    if not seen.spans:  # a record without utterances: take them from those of its clips that are here
        seen |= seen_in(catalog, recognised(seen, catalog.clips.values()))
    ids, groups, media = set(seen.clips), set(seen.groups), set(seen.media)
    folded_groups = set(map(folded, groups))
    without_media = set(seen.utterances_without_media)
    every_utterance = without_media | set(seen.utterances_with_media)
    overlap = []
    for clip in clips:
        # Where both sides have media, its digest has the last word.
        utterances = without_media if _media_digests(clip) else every_utterance
        if clip.id in ids:
            overlap.append(f"{clip.id} (the same clip)")
        elif clip.group in groups or (clip.group != clip.id and folded(clip.group) in folded_groups):
            overlap.append(f"{clip.id} (group {clip.group})")
        elif media.intersection(_media_digests(clip)):
            overlap.append(f"{clip.id} (the same video)")
        elif utterances and utterances.intersection(_fingerprints(catalog.utterances[clip.id])):
            overlap.append(f"{clip.id} (the same utterances)")
    if overlap:
        raise InputError(
            f"Split '{split}' overlaps the training data, so its score would be too high: {some(overlap)}. "
            "Keep each group and each recording within one split, ingest again, and train a new run."
        )


def folded(name: str) -> str:
    """Equal for names that differ only in case, or in how their accents are encoded."""
    return unicodedata.normalize("NFKC", name).casefold()


def _media_digests(clip: Clip) -> list[str]:
    files = [clip.media, clip.media.sound] if clip.media else []
    return [file.digest for file in files if file and file.digest]


def _distinct_lengths(utterances: Sequence[Utterance]) -> int:
    return len({span.end_ms - span.start_ms for span, _, _ in utterances})


def _distinct_words(rows: Iterable[tuple[int, int, str, int]]) -> int:
    return len({word for _, _, text, _ in rows for word in text.split()})


def _fingerprints(utterances: Sequence[Utterance], to_keep: bool = False) -> list[str]:
    """Digests that a copy shares: of times with words, and of everything. Times alone are no evidence.

    Speakers' names are left out, as a copy may have renamed them too. It may also have lost or gained some rows, so
    excerpts count as well: a few if they are `to_keep`, and otherwise all.
    """
    rows = sorted((s.start_ms, s.end_ms, text, -1 if label is None else label) for s, text, label in utterances)
    labels = Counter(label for *_, label in rows)
    has_words = _distinct_words(rows) >= _DISTINCTIVE_WORDS
    is_irregular = _distinct_lengths(utterances) >= _DISTINCTIVE_DURATIONS
    fingerprints = [digest_json([row[:3] for row in rows])] if has_words else []
    if has_words or is_irregular or min(labels[0], labels[1]) >= _DISTINCTIVE_LABELS:
        fingerprints.append(digest_json(rows))
    if not to_keep or _distinct_lengths(utterances) >= _UNREPEATABLE_DURATIONS:
        for first in range(0, len(rows) - _EXCERPT_ROWS + 1, len(rows) // _EXCERPTS_KEPT if to_keep else 1):
            if _distinct_words(excerpt := rows[first : first + _EXCERPT_ROWS]) >= _DISTINCTIVE_WORDS:
                fingerprints.append(digest_json([row[:3] for row in excerpt]))
    return fingerprints
