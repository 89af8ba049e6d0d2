"""A clip's sound: espeak-ng voices over a little noise."""

import io
import subprocess
import wave

import numpy as np
import numpy.typing as npt
from scipy.signal import lfilter, resample_poly

from demo_sample.plan import FRAME_RATE_HZ, Clip

Waveform = npt.NDArray[np.float32]

SAMPLE_RATE_HZ = 16_000
ACCENTS = ("en-us", "en-gb", "en-gb-x-rp")
VARIANTS = ("m1", "m2", "m3", "m7", "f1", "f2", "f3", "f4")


def record(clip: Clip, rng: np.random.Generator) -> Waveform:
    """Mono samples for the whole clip. Each person keeps one voice."""
    person_ids = sorted({utterance.person_id for utterance in clip.utterances})
    variants = rng.choice(VARIANTS, len(person_ids), replace=False)
    sound = _room_noise(round(clip.frame_count / FRAME_RATE_HZ * SAMPLE_RATE_HZ), rng)
    for person_id, variant in zip(person_ids, variants, strict=True):
        voice = f"{rng.choice(ACCENTS)}+{variant}"
        for utterance in clip.said_by(person_id):
            pitch = int(rng.integers(35, 66))
            speech = _speak_within(utterance.end_s - utterance.start_s, utterance.text, voice, pitch)
            start = round(utterance.start_s * SAMPLE_RATE_HZ)
            sound[start : start + len(speech)] += speech * rng.uniform(0.35, 0.7)
    return sound


def loudness_per_frame(sound: Waveform, frame_count: int) -> Waveform:
    """Root mean square level of each video frame, from 0 (silent) to 1 (a loud vowel)."""
    level = np.array([np.sqrt(np.mean(part**2)) for part in np.array_split(sound, frame_count)])
    return np.minimum(level / np.percentile(level, 90), 1)


def _speak_within(duration_s: float, text: str, voice: str, pitch: int) -> Waveform:
    """Fit the speed to the time allowed, so that an utterance's length says nothing about its words."""
    sample_count = round(duration_s * SAMPLE_RATE_HZ)
    words_per_minute = 160
    for _ in range(2):  # length is only roughly inverse to speed
        words_per_minute = round(words_per_minute * len(_speak(text, voice, pitch, words_per_minute)) / sample_count)
    while len(speech := _speak(text, voice, pitch, words_per_minute)) > sample_count:
        words_per_minute += 3
    return speech


def _speak(text: str, voice: str, pitch: int, words_per_minute: int) -> Waveform:
    """Speech with a peak of 1 and no silence at either end."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-p", str(pitch), "-s", str(words_per_minute), text]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as wav:
        samples = np.frombuffer(wav.readframes(wav.getnframes()), dtype=np.int16)
        speech = resample_poly(samples.astype(np.float32), SAMPLE_RATE_HZ, wav.getframerate())
    speech /= np.abs(speech).max()
    audible = np.flatnonzero(np.abs(speech) > 0.01)
    return speech[audible[0] : audible[-1] + 1]


def _room_noise(sample_count: int, rng: np.random.Generator) -> Waveform:
    rumble = lfilter([1], [1, -0.9], rng.standard_normal(sample_count))
    return (rumble / rumble.std() * rng.uniform(0.002, 0.005)).astype(np.float32)
