"""A few cues from an utterance's English words. They come from the dataset's own text, so they need no backbone."""

import math
from functools import cached_property

import numpy as np

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.dataset import Item, UtteranceDataset
from egocache.cache_schema.views import Features

WORDS = "words"  # the stream's name in a batch
_PATTERNS = "?", "you", "we "  # a question, the second person, and the first person plural
CUE_COUNT = 1 + len(_PATTERNS)  # the log of the number of words, and whether each pattern occurs


class WithWordCues(UtteranceDataset):
    """Adds a stream of one step with each utterance's cues. The step is masked where there is no text."""

    @cached_property
    def _texts(self) -> dict[str, dict[Span, str]]:
        return {clip: {each.span: each.text for each in rows} for clip, rows in self.cache.catalog.utterances.items()}

    def __getitem__(self, index: int) -> Item:
        item = super().__getitem__(index)
        clip, span, _ = item.example
        text = self._texts[clip][span].strip()
        cues = [math.log1p(len(text.split())), *(pattern in text.lower() for pattern in _PATTERNS)]
        values = np.array([cues], dtype=np.float32)
        item.features[WORDS] = Features(values, np.array([span.start_ms / 1000]), np.array([bool(text)]), {})
        return item
