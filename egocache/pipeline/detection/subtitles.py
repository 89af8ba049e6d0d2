"""Subtitles that name nobody give a clip's times and words, and leave only its speakers to detection."""

from collections.abc import Sequence

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, Utterance


def detected_utterances(turns: Sequence[Span], earlier: Sequence[Utterance]) -> list[Utterance]:
    """The turns or, if the clip's earlier utterances have words, those, each with the speaker heard longest in it."""
    if not any(utterance.text for utterance in earlier):
        return [Utterance(span) for span in turns]
    speakers, speaker_of_turn = np.unique([turn.speaker for turn in turns], return_inverse=True)
    starts_ms, ends_ms = np.reshape([turn[1:] for turn in turns], (-1, 2)).T
    utterances = []
    for (_, start_ms, end_ms), text, _ in earlier:
        overlaps_ms = (np.minimum(ends_ms, end_ms) - np.maximum(starts_ms, start_ms)).clip(min=0)
        heard_ms = np.bincount(speaker_of_turn, overlaps_ms)
        speaker = str(speakers[heard_ms.argmax()]) if heard_ms.any() else UNKNOWN_SPEAKER
        utterances.append(Utterance(Span(speaker, start_ms, end_ms), text))
    return utterances
