"""Who spoke when before an utterance ended. It comes from the catalog, so it needs no stage, and holds no label."""

from collections.abc import Sequence

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span
from egocache.cache_schema.views import Features

TURNS = "turns"  # the stream's name in a batch
SPEAKER, WEARER = 0, 1  # in `who`; other people count on from there, the latest to begin speaking first


class Turns:
    """One clip's utterances."""

    def __init__(self, spans: Sequence[Span], wearer: str) -> None:
        self._spans = sorted(spans, key=lambda span: (span.start_ms, span))
        self._index = {span: index for index, span in enumerate(self._spans)}
        self._times_ms = np.array([span[1:] for span in self._spans])
        self._wearer = wearer

    def before(self, span: Span, count: int) -> Features:
        """The utterance, and then the others that began before its end, latest first: `count` at most.

        `values` [turn, 3] are the start, the end and who spoke. Times are seconds from the utterance's end, and
        stop there.
        """
        own = self._index[span]
        begun = int(self._times_ms[:, 0].searchsorted(span.end_ms))
        rows = [own, *(row for row in range(begun - 1, max(begun - count, 0) - 1, -1) if row != own)][:count]
        # Two unknown speakers need not be one person.
        numbers = {self._wearer: WEARER} | ({} if span.speaker == UNKNOWN_SPEAKER else {span.speaker: SPEAKER})
        others: dict[str, int] = {}
        who = [
            numbers[speaker] if speaker in numbers else others.setdefault(speaker, WEARER + 1 + len(others))
            for speaker in (self._spans[row].speaker for row in rows[1:])
        ]
        relative_s = (self._times_ms[rows] - span.end_ms).clip(max=0) / 1000
        values = np.column_stack([relative_s, [SPEAKER, *who]]).astype(np.float32)
        return Features(values, self._times_ms[rows, 0] / 1000, np.ones(len(rows), dtype=bool), {})
