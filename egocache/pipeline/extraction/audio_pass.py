"""One pass over a clip's sound, which feeds all of its audio stages."""

import math
from collections.abc import Generator, Sequence
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Steps
from egocache.pipeline.extraction.task import Task
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, sounds_at
from egocache.pipeline.stage.audio import AudioStage, Speech, UtteranceStage
from egocache.support.arrays import Array
from egocache.support.digests import digest_json
from egocache.support.prefetch import prefetched

_WINDOW_SAMPLES = AudioStage.window_s * SAMPLE_RATE_HZ
_CHUNK_WINDOWS = 64


class Window(NamedTuple):
    span: Span
    samples: range


class _Decoded(NamedTuple):
    window: Window
    speech: Speech
    heard: npt.NDArray[np.bool_]  # [samples]


def windows_of(spans: Sequence[Span]) -> list[Window]:
    """In order of their starts. An utterance longer than one window is cut into consecutive ones."""
    windows = []
    for span in spans:
        start, stop = (time_ms * SAMPLE_RATE_HZ // 1000 for time_ms in (span.start_ms, span.end_ms))
        for first in range(start, stop, _WINDOW_SAMPLES):
            windows.append(Window(span, range(first, min(first + _WINDOW_SAMPLES, stop))))
    return sorted(windows, key=lambda window: (window.samples.start, window.span))


def run(tasks: Sequence[Task]) -> None:
    # Utterance stages go first: `transcript` needs all of the encoder's output, and `whisper` a part of it.
    listeners = sorted(map(_Listener, tasks), key=lambda listener: not isinstance(listener.stage, UtteranceStage))
    windows = windows_of(sorted({span for listener in listeners for span in listener.track_of}))
    media = next((listener.task.clip.media for listener in listeners if listener.track_of), None)

    def decode() -> Generator[list[_Decoded], None, None]:
        recording = media and media.identity
        decoded = (
            _Decoded(w, Speech(w.span, digest_json([recording, w.span, w.samples.start]), sound.waveform), sound.heard)
            for w, sound in zip(windows, sounds_at(media, (window.samples for window in windows)), strict=True)
        )
        while chunk := list(islice(decoded, _CHUNK_WINDOWS)):
            yield chunk

    for chunk in prefetched(decode()):
        for listener in listeners:
            with listener.task.timed():
                listener.take(chunk, share_per_window=1 / len(windows))
    for listener in listeners:
        listener.finish()
        if media and listener.unheard_s > 0.1:
            listener.task.warnings.append(
                f"{media.path} has no sound for {listener.unheard_s:.1f} s of speech; those steps are masked"
            )


class _Listener:
    """One task's part in the pass."""

    def __init__(self, task: Task) -> None:
        self.task, self.stage = task, cast(AudioStage, task.loaded.stage)
        spans = self.stage.listens_to(task.clip)
        task.start(task.clip.spans if isinstance(self.stage, UtteranceStage) else spans)
        self.track_of = {span: index for index, span in enumerate(spans)}
        self.unheard_s = 0.0
        self._to_summarise: dict[Span, list[dict[str, Array]]] = {}

    def take(self, chunk: list[_Decoded], share_per_window: float) -> None:
        own = [each for each in chunk if each.window.span in self.track_of]
        self.unheard_s += sum(int((~each.heard).sum()) for each in own) / SAMPLE_RATE_HZ
        outputs = self._encode([each for each in own if each.heard.any()], share_per_window)
        for window, _, heard in own:
            if not isinstance(self.stage, UtteranceStage):
                self._append(window, heard, outputs.get(window))
            elif window in outputs:
                self._to_summarise.setdefault(window.span, []).append(outputs[window])

    def finish(self) -> None:
        if isinstance(self.stage, UtteranceStage):
            self.task.writer.append(self.stage.summarise(self.task.clip, self._to_summarise))

    def _encode(self, audible: list[_Decoded], share_per_window: float) -> dict[Window, dict[str, Array]]:
        audible.sort(key=lambda each: len(each.heard))  # batches of like lengths waste less
        outputs: dict[Window, dict[str, Array]] = {}

        def encode(batch: slice) -> None:
            windows, speech, _ = zip(*audible[batch], strict=True)
            outputs.update(zip(windows, self.stage.encode(speech), strict=True))
            self.task.on_progress(len(windows) * share_per_window)

        self.task.loaded.runtime.in_batches(len(audible), encode)
        return outputs

    def _append(self, window: Window, heard: npt.NDArray[np.bool_], columns: dict[str, Array] | None) -> None:
        rate_hz, writer = self.stage.rate_hz, self.task.writer
        steps = np.arange(math.ceil(len(heard) * rate_hz / SAMPLE_RATE_HZ))
        present = np.logical_or.reduceat(heard, (steps * SAMPLE_RATE_HZ / rate_hz).astype(int))
        time_s = window.samples.start / SAMPLE_RATE_HZ + steps / rate_hz
        track = np.full(len(steps), self.track_of[window.span])
        writer.append(Steps(track, time_s, present, columns or writer.blank(len(steps))))
