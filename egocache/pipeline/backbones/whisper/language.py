"""Deciding a clip's language once. A single utterance is often too short to tell it from."""

from collections.abc import Mapping, Sequence

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform, sounds_at

_SAMPLED_UTTERANCES = 24
_SAMPLED_MS = 8000  # of each, so that Whisper's 30 s hold several
# Whisper takes some accented English for Welsh or German, but seldom by this margin once it has a few seconds.
_ODDS_FOR_ANOTHER = 5


def speech_sample(media: Media | None, spans: Sequence[Span]) -> list[Waveform]:
    """The beginnings of a clip's longest utterances, the longest first."""
    longest = sorted(spans, key=lambda span: span.start_ms - span.end_ms)[:_SAMPLED_UTTERANCES]
    stretches_ms = sorted((span.start_ms, min(span.end_ms, span.start_ms + _SAMPLED_MS)) for span in longest)
    samples = [range(start * SAMPLE_RATE_HZ // 1000, end * SAMPLE_RATE_HZ // 1000) for start, end in stretches_ms]
    return sorted((sound.waveform for sound in sounds_at(media, samples) if sound.heard.any()), key=len, reverse=True)


def choose_language(probabilities: Mapping[str, float], expected: str) -> str:
    """The expected language, unless another is clearly more likely."""
    odds = {code: probability / _ODDS_FOR_ANOTHER for code, probability in probabilities.items()}
    odds[expected] = probabilities.get(expected, 1)
    return max(odds, key=odds.__getitem__)
