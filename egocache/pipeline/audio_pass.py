"""One pass over a clip's sound, which feeds all of its audio stages."""

import math
from collections.abc import Generator, Sequence
from itertools import islice
from typing import NamedTuple, cast

import numpy as np

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.sealed import Array
from egocache.pipeline.clip_data import ClipData
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Sound, sounds_at
from egocache.pipeline.stage import AudioStage, Speech
from egocache.pipeline.task import Task
from egocache.support.digests import digest_json
from egocache.support.prefetch import prefetched

_WINDOW_SAMPLES = AudioStage.window_s * SAMPLE_RATE_HZ
_CHUNK_WINDOWS = 64


class Window(NamedTuple):
    span: Span
    samples: range


def spans_for(stage: AudioStage, clip: ClipData) -> list[Span]:
    return [span for span in clip.spans if stage.settings.wearer or span.speaker != clip.wearer]


def windows_of(spans: Sequence[Span]) -> list[Window]:
    """In order of their starts. An utterance longer than one window is cut into consecutive ones."""
    windows = []
    for span in spans:
        start, stop = (time_ms * SAMPLE_RATE_HZ // 1000 for time_ms in (span.start_ms, span.end_ms))
        for first in range(start, stop, _WINDOW_SAMPLES):
            windows.append(Window(span, range(first, min(first + _WINDOW_SAMPLES, stop))))
    return sorted(windows, key=lambda window: (window.samples.start, window.span))


def run(tasks: Sequence[Task]) -> None:
    tracks = []
    for task in tasks:
        spans = spans_for(cast(AudioStage, task.loaded.stage), task.clip)
        task.start(spans)
        tracks.append({span: index for index, span in enumerate(spans)})
    windows = windows_of(sorted(set().union(*tracks)))
    media = tasks[0].clip.media

    def decode() -> Generator[list[tuple[Window, Sound]], None, None]:
        pairs = zip(windows, sounds_at(media, (window.samples for window in windows)), strict=True)
        while chunk := list(islice(pairs, _CHUNK_WINDOWS)):
            yield chunk

    unheard_s = 0.0
    for chunk in prefetched(decode()):
        unheard_s += sum(int((~sound.heard).sum()) for _, sound in chunk) / SAMPLE_RATE_HZ
        for task, track_of in zip(tasks, tracks, strict=True):
            own = [pair for pair in chunk if pair[0].span in track_of]
            with task.timed():
                _encode(task, own, track_of, share_per_window=1 / len(windows))
    if media and unheard_s > 0.1:
        for task in tasks:
            task.warnings.append(f"{media.path} has no sound for {unheard_s:.1f} s of speech; those steps are masked")


def _encode(task: Task, pairs: list[tuple[Window, Sound]], track_of: dict[Span, int], share_per_window: float) -> None:
    stage = cast(AudioStage, task.loaded.stage)
    audible = [(window, sound) for window, sound in pairs if sound.heard.any()]
    audible.sort(key=lambda pair: len(pair[0].samples))  # batches of like lengths waste less
    recording = task.clip.media and task.clip.media.identity
    outputs: dict[Window, dict[str, Array]] = {}

    def encode(batch: slice) -> None:
        windows = [window for window, _ in audible[batch]]
        speech = [
            Speech(w.span, digest_json([recording, w.span, w.samples.start]), s.waveform) for w, s in audible[batch]
        ]
        outputs.update(zip(windows, stage.encode(speech), strict=True))
        task.on_progress(len(windows) * share_per_window)

    task.loaded.runtime.in_batches(len(audible), encode)
    for window, sound in pairs:
        steps = np.arange(math.ceil(len(window.samples) * stage.rate_hz / SAMPLE_RATE_HZ))
        present = np.logical_or.reduceat(sound.heard, (steps * SAMPLE_RATE_HZ / stage.rate_hz).astype(int))
        time_s = window.samples.start / SAMPLE_RATE_HZ + steps / stage.rate_hz
        columns = outputs[window] if present.any() else task.writer.blank(len(steps))
        task.writer.append(Steps(np.full(len(steps), track_of[window.span]), time_s, present, columns))
