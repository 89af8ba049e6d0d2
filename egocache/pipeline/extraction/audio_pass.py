"""One pass over a clip's sound, which feeds all of its audio stages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Steps
from egocache.pipeline.extraction.job import Task
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, sounds_at, tracks_of
from egocache.pipeline.stage.audio import AudioStage, Speech, UtteranceStage
from egocache.support.arrays import Array
from egocache.support.digests import digest_json
from egocache.support.prefetch import batched, prefetched

_WINDOW_SAMPLES = AudioStage.window_s * SAMPLE_RATE_HZ
_CHUNK_WINDOWS = 64
_NEGLIGIBLE_S = 0.1  # an utterance often ends a little after its file


class Window(NamedTuple):
    span: Span
    samples: range


class _Decoded(NamedTuple):
    window: Window
    speech: Speech
    heard: Array  # [samples] of bool


def windows_of(spans: Sequence[Span]) -> list[Window]:
    """In order of their starts. An utterance longer than one window is cut into consecutive ones."""
    windows = []
    for span in spans:
        start, stop = (time_ms * SAMPLE_RATE_HZ // 1000 for time_ms in (span.start_ms, span.end_ms))
        for first in range(start, stop, _WINDOW_SAMPLES):
            windows.append(Window(span, range(first, min(first + _WINDOW_SAMPLES, stop))))
    return sorted(windows, key=lambda window: (window.samples.start, window.span))


def run(tasks: Sequence[Task]) -> None:
    """Decodes the utterances that any of the tasks wants, and writes each task's steps."""
    # Utterance stages go first: `transcript` needs all of the encoder's output, and `whisper` a part of it.
    listeners = sorted(map(_Listener, tasks), key=lambda listener: not isinstance(listener.stage, UtteranceStage))
    windows = windows_of(sorted({span for listener in listeners for span in listener.track_of}))
    media = next((listener.task.clip.media for listener in listeners if listener.track_of), None)
    # The key leaves out what affects only the picture, as the entries' keys do.
    recording = media and media.facets["media"] + media.facets.get("sound", "")
    decoded = (
        _Decoded(w, Speech(w.span, digest_json([recording, w.span, w.samples.start]), sound.waveform), sound.heard)
        for w, sound in zip(windows, sounds_at(media, (window.samples for window in windows)), strict=True)
    )
    for chunk in prefetched(batched(decoded, _CHUNK_WINDOWS)):
        for listener in listeners:
            with listener.task.timed():
                listener.take(chunk, share_per_window=1 / len(windows))
    for listener in listeners:
        listener.finish()
        if media and listener.unheard_s > _NEGLIGIBLE_S:
            listener.task.warnings.append(
                f"{(media.sound or media).path} has no sound for {listener.unheard_s:.1f} s of speech, or only damaged "
                "sound; those steps are masked"
            )
    if media and not media.sound_tracks and len(tracks := tracks_of(media)) > 1:
        tasks[0].warnings.append(
            f"sound tracks {', '.join(str(track + 1) for track in sorted(tracks))} of {(media.sound or media).path} "
            "are mixed, as each holds sound of its own. To choose among them, use the column `audio_track` of clips.csv"
        )


class _Listener:
    """One task's part in the pass."""

    def __init__(self, task: Task) -> None:
        self.task, self.stage = task, cast(AudioStage, task.loaded.stage)
        spans = self.stage.listens_to(task.clip)
        task.start(task.clip.spans if isinstance(self.stage, UtteranceStage) else spans)
        self.track_of = {span: index for index, span in enumerate(spans)}
        self.unheard_s = 0.0
        self._outputs: dict[Span, dict[Window, dict[str, Array]]] = {}  # kept only if the stage has no rate
        with task.timed():
            self._survey = self.stage.survey(task.clip, task.warnings.append)

    def take(self, chunk: list[_Decoded], share_per_window: float) -> None:
        own = [each for each in chunk if each.window.span in self.track_of]
        self.unheard_s += sum(int((~each.heard).sum()) for each in own) / SAMPLE_RATE_HZ
        # Batches of like lengths waste less.
        audible = sorted((each for each in own if each.heard.any()), key=lambda each: len(each.heard))
        outputs: dict[Window, dict[str, Array]] = {}

        def encode(batch: slice) -> None:
            windows = [each.window for each in audible[batch]]
            speech = [replace(each.speech, survey=self._survey) for each in audible[batch]]
            outputs.update(zip(windows, self.task.loaded.run(lambda stage: stage.encode(speech)), strict=True))
            self.task.on_progress(len(windows) * share_per_window)

        self.task.loaded.runtime.in_batches(len(audible), encode)
        for window, _, heard in own:
            if self.stage.rate_hz and not isinstance(self.stage, UtteranceStage):
                self._append(window, heard, outputs.get(window), self.stage.rate_hz)
            elif window in outputs:
                self._outputs.setdefault(window.span, {})[window] = outputs[window]

    def finish(self) -> None:
        if isinstance(self.stage, UtteranceStage):
            heard = {span: list(outputs.values()) for span, outputs in self._outputs.items()}
            self.task.writer.append(self.stage.summarise(self.task.clip, heard))
        elif not self.stage.rate_hz:
            for span in self.track_of:
                self._append_mean(span, self._outputs.get(span, {}))

    def _append(self, window: Window, heard: Array, columns: dict[str, Array] | None, rate_hz: float) -> None:
        steps = np.arange(math.ceil(len(heard) * rate_hz / SAMPLE_RATE_HZ))
        present = np.logical_or.reduceat(heard, (steps * SAMPLE_RATE_HZ / rate_hz).astype(int))
        time_s = window.samples.start / SAMPLE_RATE_HZ + steps / rate_hz
        track = np.full(len(steps), self.track_of[window.span])
        self.task.writer.append(Steps(track, time_s, present, columns or self.task.writer.blank(len(steps))))

    def _append_mean(self, span: Span, outputs: dict[Window, dict[str, Array]]) -> None:
        """One step for the utterance. Its windows count by their length; what is not a float is the first one's."""
        columns = self.task.writer.blank(1)
        if outputs:
            lengths = [len(window.samples) for window in outputs]
            for name, blank in columns.items():
                rows = np.stack([np.reshape(output[name], blank.shape) for output in outputs.values()])
                columns[name] = np.average(rows, axis=0, weights=lengths) if blank.dtype.kind == "f" else rows[0]
        track, time_s = np.array([self.track_of[span]]), np.array([span.start_ms / 1000])
        self.task.writer.append(Steps(track, time_s, np.array([bool(outputs)]), columns))
