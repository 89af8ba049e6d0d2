"""Measures detection in plain videos: speech, speakers, the wearer, speed, recall of faces, and memory.

It needs the recordings in ../shared/data. Name some parts to run only those.
"""

import argparse
import csv
import itertools
import subprocess
import sys
import tempfile
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from facenet_pytorch import MTCNN
from PIL import Image
from torchvision.ops import box_iou

import egocache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Media
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.backbones.vad import STEP_SAMPLES, VoiceDetector
from egocache.pipeline.builtin.speakers import Speakers
from egocache.pipeline.detection.lips import LipReader
from egocache.pipeline.detection.speech import STEP_S, Voice, level_and_cepstrum
from egocache.pipeline.detection.turns import UNSEEN, find_turns, mark_wearer
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, sounds_at, whole_sound
from egocache.pipeline.media.video import pictures_at

SHARED = Path(__file__).resolve().parents[2] / "shared/data"
MEETINGS = {"tuning": ("EN2001a", "EN2002a", "EN2003a"), "held out": ("EN2004a", "EN2006a", "ES2003a")}
VIDEOS = {  # by the meetings that they are dubbed with. No video is held out.
    "tuning": ("grid_bbaf2n.mpg", "grid_brbk7n.mpg", "hikers_passing.mp4", "reception_crowd.mp4"),
    "held out": ("grid_lwbsza.mpg", "grid_swwp2s.mpg", "white_house_statement.mp4", "windy_selfie_rotated.mp4"),
}
DEFAULTS = Speakers.Settings()
DETECTOR = VoiceDetector()
# Linux's VmHWM, since a child's `ru_maxrss` is never below its parent's.
PEAK = """
import sys, egocache
assert not egocache.extract(sys.argv[1], stages=["speakers"], cache=sys.argv[2]).failed
print(sys.argv[3], "minutes:", *next(line for line in open("/proc/self/status") if "VmHWM" in line).split())
"""


def sound_of(path: Path) -> np.ndarray:
    return np.concatenate([sound.waveform for sound in whole_sound(Media(path=str(path)), 1 << 20)])


def voice_of(waveform: np.ndarray) -> Voice:
    return Voice(DETECTOR(waveform), *level_and_cepstrum(waveform, STEP_SAMPLES, 19))


def turns_of(voice: Voice, lips: dict) -> list:
    voiced = voice.voiced(DEFAULTS.threshold)
    return list(find_turns(voice, voiced, list(voice.runs(voiced, DEFAULTS.max_pause_s)), lips))


def speaking(meeting: str, times_s: np.ndarray) -> dict[str, np.ndarray]:
    """For each speaker, whether AMI's transcribers have them speaking at each time."""
    flags: dict[str, np.ndarray] = {}
    with (SHARED / "speech/turns.csv").open() as file:
        for row in csv.DictReader(file):
            if row["meeting"] == meeting:
                during = (times_s >= float(row["start"])) & (times_s < float(row["end"]))
                flags[row["speaker"]] = flags.get(row["speaker"], False) | during
    return flags


def speech(folder: Path) -> None:
    egocache.extract(SHARED / "speech", stages=["speakers"], cache=folder / "cache")
    found, times_s = egocache.open(folder / "cache").utterances, np.arange(0.005, 30, 0.01)
    for name, meetings in (MEETINGS | {"all": sum(MEETINGS.values(), ())}).items():
        counts = Counter()
        for meeting in meetings:
            by_speaker = np.array(list(speaking(meeting, times_s).values()))
            rows = found[found["clip"] == f"{meeting}.flac"]
            within = (times_s >= rows.start.to_numpy()[:, None]) & (times_s < rows.end.to_numpy()[:, None])
            true, said = by_speaker.any(axis=0), within.any(axis=0)
            shared = within.astype(int) @ (by_speaker & (by_speaker.sum(axis=0) == 1)).T  # [utterance, speaker]
            counts.update(both=(true & said).sum(), true=true.sum(), said=said.sum(), utterances=len(rows))
            counts.update(pure=shared.max(axis=1).sum(), alone=shared.sum())
        print(
            f"Speech, {name}: F1 {2 * counts['both'] / (counts['true'] + counts['said']):.3f}, precision "
            f"{counts['both'] / counts['said']:.3f}; {counts['pure'] / counts['alone']:.0%} of one-voice speech lies "
            f"with its utterance's main speaker, in {counts['utterances']} utterances"
        )


def changes(_: Path) -> None:
    """Synthetic: 2 s of one speaker's speech, then 2 s of another's, with no pause."""
    for name, meetings in MEETINGS.items():
        voices = []
        for meeting in meetings:
            voice = voice_of(sound_of(SHARED / f"speech/{meeting}.flac"))
            flags = speaking(meeting, (np.arange(len(voice.level_db)) + 0.5) * STEP_S)
            is_alone = voice.voiced(DEFAULTS.threshold) & (sum(flags.values()) == 1)
            own = ([column[is_alone & flag] for column in vars(voice).values()] for flag in flags.values())
            voices += [columns for columns in own if len(columns[0]) > 70]

        def cuts(columns: list[np.ndarray]) -> list[int]:
            return Voice(*columns).changes(range(len(columns[0])), np.ones(len(columns[0]), dtype=bool))

        rng, hits = np.random.default_rng(0), []
        for pair in list(itertools.permutations(voices, 2)) * 5:
            starts = [rng.integers(len(columns[0]) - 62) for columns in pair]
            halves = [[column[start : start + 62] for column in own] for own, start in zip(pair, starts, strict=True)]
            hits.append(any(abs(cut - 62) <= 15 for cut in cuts(list(map(np.concatenate, zip(*halves, strict=True))))))
        minutes = sum(len(columns[0]) for columns in voices) * STEP_S / 60
        print(
            f"Voice changes, {name}: {np.mean(hits):.0%} of {len(hits)} found within 0.5 s; "
            f"{sum(len(cuts(columns)) for columns in voices) / minutes:.1f} false a minute, in {minutes:.1f} minutes"
        )


def wearer(_: Path) -> None:
    """Synthetic: each speaker in turn is the unseen one, and the others' faces are taken to be known.

    With a gain, speakers are brought to one power and the unseen one is then made louder.
    """
    for (name, meetings), gain_db in itertools.product(MEETINGS.items(), (None, 0, 6, 12, 18)):
        counts = Counter()
        for meeting in meetings:
            waveform = sound_of(SHARED / f"speech/{meeting}.flac")
            flags = speaking(meeting, np.arange(len(waveform)) / SAMPLE_RATE_HZ)
            is_alone = sum(flags.values()) == 1
            for own in [flag & is_alone for flag in flags.values()] + [sum(flags.values()) > 1]:
                if own.any() and gain_db is not None:
                    waveform[own] *= 0.01 / waveform[own].std()
            alone = {speaker: (flag & is_alone)[::STEP_SAMPLES] for speaker, flag in flags.items()}
            for unseen, flag in flags.items():
                if (flag & is_alone).sum() < 2 * SAMPLE_RATE_HZ:
                    continue
                gain = np.where(flag & is_alone, 10 ** ((gain_db or 0) / 20), 1).astype(np.float32)
                voice, turns = voice_of(waveform * gain), []
                for turn in turns_of(voice, {}):
                    main = max(alone, key=lambda speaker: alone[speaker][turn.steps].sum())
                    turns.append(turn if main == unseen else turn._replace(speaker=main))
                for turn in mark_wearer(turns, voice, "wearer", DEFAULTS.wearer_db):
                    counts[turn.speaker == "wearer"] += alone[unseen][turn.steps].sum()
        print(
            f"Wearer, {name}, {'as recorded' if gain_db is None else f'{gain_db} dB louder'}: marks "
            f"{counts[True] / counts.total():.0%} of the unseen speaker's {counts.total() * STEP_S:.0f} s"
        )


def speakers(folder: Path) -> None:
    """Each face against its video's own sound and, synthetic, against meetings in which it takes no part."""
    read_lips = LipReader(Runtime(torch.device("cpu"), torch.float32))
    for name, videos in VIDEOS.items():
        meetings = [voice_of(sound_of(SHARED / f"speech/{meeting}.flac")) for meeting in MEETINGS[name]]
        for video in videos:
            egocache.extract(SHARED / "video" / video, stages=["speakers"], cache=folder / video)
            cache = egocache.open(folder / video)
            clip, rows = cache.clip(video), cache.utterances
            boxes = read_boxes(cache.store, clip.annotations["faces"])
            foreign = Counter()
            for face, lips in read_lips(clip.media, boxes, [range(1000)], lambda _: None).items():
                lips = lips._replace(time_s=lips.time_s - lips.time_s[0])
                length = int(lips.time_s[-1] / STEP_S)
                for voice in meetings if length > 40 else ():
                    for start in range(0, len(voice.level_db) - length, 60):
                        part = Voice(*(column[start : start + length] for column in vars(voice).values()))
                        for turn in turns_of(part, {face: lips}):
                            foreign[turn.speaker != UNSEEN] += len(turn.steps)
            own = (rows.end - rows.start).groupby(rows.speaker).sum().round(1).to_dict()
            print(
                f"Speakers, {video}: {len(boxes.people)} tracks; seconds of its own speech {own}; its faces "
                f"are given {foreign[True] / foreign.total():.0%} of {foreign.total() * STEP_S:.0f} s of others'"
            )


def write(path: Path, pictures, rate_hz: Fraction, waveform: np.ndarray, seconds: int) -> Path:
    """The sound is repeated to fill the time."""
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", rate=rate_hz, options={"crf": "20", "preset": "veryfast"})
        audio = file.add_stream("flac", rate=SAMPLE_RATE_HZ, layout="mono")
        pictures = iter(pictures)
        first = next(pictures)
        video.height, video.width = first.shape[:2]
        pictures = itertools.chain([first], pictures)
        for second in range(seconds):
            for picture in itertools.islice(pictures, int(rate_hz * (second + 1)) - int(rate_hz * second)):
                file.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            samples = waveform.take(np.arange(SAMPLE_RATE_HZ) + second * SAMPLE_RATE_HZ, mode="wrap")
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE_HZ, second * SAMPLE_RATE_HZ
            file.mux(audio.encode(frame))
        for stream in file.streams:
            file.mux(stream.encode(None))
    return path


def crowd(folder: Path, seconds: int = 12) -> Path:
    """1080p at 30 Hz: the middles of two real videos, enlarged and side by side, with a meeting's sound."""

    def half(name: str, frames: range):
        for picture in pictures_at(Media(path=str(SHARED / "video" / name)), frames):
            yield np.asarray(Image.fromarray(picture).resize((960, 1080), box=(107, 0, 533, 480)))

    reception = list(half("reception_crowd.mp4", range(1, 90)))
    halves = zip(half("hikers_passing.mp4", range(30 * seconds)), itertools.cycle(reception + reception[::-1]))
    return write(
        folder / "crowd.mkv", map(np.hstack, halves), Fraction(30), sound_of(SHARED / "speech/EN2002a.flac"), seconds
    )


def speed(folder: Path, seconds: int = 12) -> None:
    video = crowd(folder, seconds)
    egocache.extract(SHARED / "video/grid_bbaf2n.mpg", stages=["speakers"], cache=folder / "warm")  # imports
    for stage in "faces", "speakers":
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        egocache.extract(video, stages=[stage], cache=folder / "cache")
        wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
        print(f"1080p, {stage}: {wall_s / seconds:.2f} s and {cpu_s / seconds:.2f} CPU s per second of video")


def recall(folder: Path, seconds: int = 12) -> None:
    """Against MTCNN on every frame at full size. A face is kept if a box overlaps it by half of their union."""
    video = crowd(folder, seconds)
    egocache.extract(video, stages=["faces"], cache=folder / "cache")
    cache = egocache.open(folder / "cache")
    clip = cache.clip(video.name)
    boxes, reference, rows = read_boxes(cache.store, clip.annotations["faces"]), MTCNN(min_face_size=40), []
    for frame, picture in enumerate(pictures_at(clip.media, range(30 * seconds))):
        corners, confidence = reference.detect(picture)
        ours = np.concatenate([boxes.at(person, np.array([frame])) for person in boxes.people])
        ours[:, 2:] += ours[:, :2]
        if corners is not None:
            corners = corners.astype(float)
            overlap = box_iou(torch.tensor(corners), torch.tensor(ours)).nan_to_num().amax(dim=1).numpy()
            rows += zip((corners[:, 2:] - corners[:, :2]).max(axis=1), confidence, overlap >= 0.5, strict=True)
    size_px, confidence, is_kept = np.array(rows, dtype=float).T
    for least_px, least_confidence in itertools.product((60, 80, 100), (0, 0.9)):
        kept = is_kept[(size_px >= least_px) & (confidence >= least_confidence)]
        print(f"Of {len(kept):,} faces from {least_px} px and confidence {least_confidence}, kept {kept.mean():.1%}")


def memory(folder: Path) -> None:
    """To keep it quick: a 80 x 64 picture of one face, 5 pictures a second, and continuous speech."""
    grid = Media(path=str(SHARED / "video/grid_bbaf2n.mpg"))
    pictures = [np.asarray(Image.fromarray(p).resize((80, 64))) for p in pictures_at(grid, range(0, 90, 6))]
    waveform = next(sounds_at(Media(path=str(SHARED / "speech/EN2002a.flac")), [range(30 * SAMPLE_RATE_HZ)])).waveform
    for minutes in 5, 60:
        video = write(folder / f"{minutes}.mkv", itertools.cycle(pictures), Fraction(5), waveform, 60 * minutes)
        subprocess.run([sys.executable, "-c", PEAK, video, folder / f"cache{minutes}", str(minutes)], check=True)


PARTS = {part.__name__: part for part in (speech, changes, wearer, speakers, speed, recall, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    names = parser.parse_args().parts or PARTS
    if not SHARED.is_dir():
        print(f"Skipped: {SHARED} is absent.")
        sys.exit()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
