"""A clip's utterances as an ELAN document, to watch, label and ingest again."""

import mimetypes
import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path

from pympi.Elan import Eaf, to_string

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.timing import to_ms
from egocache.pipeline.sources.annotation_files.elan import TRANSCRIPT_PROPERTY
from egocache.pipeline.sources.annotation_files.tiers import LABEL_TYPE, UTTERANCE_TYPE
from egocache.pipeline.sources.spreadsheet import transcript_check

_VOCABULARY = "talking-to-me"
_LABELS = {"1": "Addressed to the wearer", "0": "Not addressed to the wearer"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def elan_document(clip: Clip, utterances: Sequence[Utterance], transcripts: Mapping[Span, str], folder: Path) -> bytes:
    """A tier for each speaker, and under it a tier of labels. An utterance without text shows its transcript."""
    document = _empty_document()
    origin_ms = _link_media(document, clip, min(span.start_ms for span, _, _ in utterances), folder)
    for name, (speaker, own) in _tiers(clip, utterances).items():
        document.add_tier(name, UTTERANCE_TYPE, part=speaker)
        ids = []
        for span, text, _ in own:
            words = _NOT_IN_XML.sub(" ", text or transcripts.get(span, ""))
            document.add_annotation(name, span.start_ms - origin_ms, span.end_ms - origin_ms, words)
            ids.append(f"a{document.maxaid}")
        if speaker != clip.wearer:
            document.add_tier(f"label@{name}", LABEL_TYPE, parent=name, part=speaker)
            # pympi's own method finds the parent by time, which is slow, and wrong where two utterances touch.
            _, references, _, _ = document.tiers[f"label@{name}"]
            for parent, (_, _, label) in zip(ids, own, strict=True):
                references[document.generate_annotation_id()] = parent, "" if label is None else str(label), None, None
    checks = " ".join(f"{span.start_ms}:{transcript_check(words)}" for span, words in transcripts.items() if words)
    document.properties = [("lastUsedAnnotationId", document.maxaid), (TRANSCRIPT_PROPERTY, checks)]
    return b'<?xml version="1.0" encoding="UTF-8"?>\n' + to_string(document).encode()


def _empty_document() -> Eaf:
    document = Eaf(author="")
    document.tiers, document.linguistic_types = {}, {}  # without pympi's default ones
    document.header = {"MEDIA_FILE": "", "TIME_UNITS": "milliseconds"}
    document.add_language("und")
    document.add_controlled_vocabulary(_VOCABULARY)
    for value, description in _LABELS.items():
        document.add_cv_entry(_VOCABULARY, f"label-{value}", [(value, "und", description)])
    document.add_linguistic_type(UTTERANCE_TYPE)
    document.add_linguistic_type(LABEL_TYPE, "Symbolic_Association", timealignable=False)
    document.linguistic_types[LABEL_TYPE]["CONTROLLED_VOCABULARY_REF"] = _VOCABULARY
    return document


def _link_media(document: Eaf, clip: Clip, first_speech_ms: int, folder: Path) -> int:
    """Returns the time in the video at which ELAN's clock starts. It cannot start before a linked file does."""
    sound = clip.media and clip.media.sound
    origin_ms = max(0, min(-to_ms(sound.offset_s), first_speech_ms)) if sound else 0
    for media in filter(None, (clip.media, sound)):
        path = Path(media.path)
        relative = os.path.relpath(path, folder.resolve())
        relative = relative if relative.startswith("../") else f"./{relative}"
        start_ms = max(0, origin_ms + to_ms(media.offset_s))
        mime_type = "audio/x-wav" if path.suffix.lower() == ".wav" else mimetypes.guess_type(path)[0] or "video/*"
        document.add_linked_file(f"file://{path}", relative, mime_type, start_ms or None)
    return origin_ms


def _tiers(clip: Clip, utterances: Sequence[Utterance]) -> dict[str, tuple[str, list[Utterance]]]:
    """Each tier's speaker and utterances, by name. A tier allows no overlap, so a speaker may need a second one."""
    # The wearer has one even if it is empty, so that utterances can be moved to it.
    tiers: dict[str, tuple[str, list[Utterance]]] = {clip.wearer: (clip.wearer, [])} if clip.wearer else {}
    speakers = {clip.wearer, *(utterance.span.speaker for utterance in utterances)}
    for utterance in sorted(utterances, key=lambda utterance: utterance.span):
        speaker, start_ms, _ = utterance.span
        further_names = (name for number in count(2) if (name := f"{speaker} ({number})") not in speakers)
        for name in chain([speaker], further_names):
            _, own = tiers.setdefault(name, (speaker, []))
            if not own or own[-1].span.end_ms <= start_ms:
                own.append(utterance)
                break
    return tiers
