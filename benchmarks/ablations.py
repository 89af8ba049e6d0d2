"""Runs the sweeps of EgoAdapt's Tables 5 and 6 on a simulated dataset. Every result is synthetic.

Sound is real speech and real noise through whisper-tiny; faces are simulated. Speech that is not for the
wearer tends to be muffled, turned away and out of view. Each cue is drawn apart from the others and
none is certain. Train and val share no meeting and no noise recording.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import signal

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/helpers"))

from support import SHARED, write_tables, write_video  # noqa: E402

import egocache  # noqa: E402
from egocache.cache_schema.clip import Media  # noqa: E402
from egocache.display import show  # noqa: E402
from egocache.pipeline.media import noise  # noqa: E402
from egocache.pipeline.media.audio import sounds_at  # noqa: E402

FACE_STAGE = str(Path(__file__).parent / "simulation/simulated_face.py")
CLIPS = {"train": 24, "val": 16}
UTTERANCES_PER_CLIP = 50
FRAMES = 18
SAMPLES = FRAMES * 16000 // 30
WHISPER = {"whisper.model": "openai/whisper-tiny", "whisper.padding_stride": 32}
HEAD = {"preset": "default", "width": 32, "cross_layers": 1, "batch_size": 32, "learning_rate": 2e-3, "epochs": 10}


def speech_by_split() -> dict[str, list[np.ndarray]]:
    with (SHARED / "speech/turns.csv").open() as file:
        turns = [row for row in csv.DictReader(file) if float(row["end"]) - float(row["start"]) > 1]
    val_meetings = sorted({turn["meeting"] for turn in turns})[::3]
    pools: dict[str, list[np.ndarray]] = {"train": [], "val": []}
    for turn in turns:
        window = range(*(int(float(turn[edge]) * 16000) for edge in ("start", "end")))
        (sound,) = sounds_at(Media(path=str(SHARED / f"speech/{turn['meeting']}.flac")), [window])
        pools["val" if turn["meeting"] in val_meetings else "train"].append(sound.waveform)
    return pools


def simulate_sound(label: int, pool: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    lengths = np.array([len(turn) for turn in pool])
    turn = pool[rng.choice(len(pool), p=lengths / lengths.sum())]
    speech = turn[rng.integers(len(turn) - SAMPLES) :][:SAMPLES]
    cutoff_hz = np.clip(rng.lognormal(np.log(3500 if label else 1500), 0.5), 400, 7500)
    speech = signal.sosfilt(signal.butter(4, cutoff_hz, fs=16000, output="sos"), speech)
    return speech * 0.05 / speech.std()


def simulate_face(label: int, rng: np.random.Generator) -> tuple[float, np.ndarray]:
    """The yaw in degrees, and the frames that have a face. About a third have none."""
    yaw = abs(rng.normal(0, 18) if label else rng.normal(35, 25))
    missing = round(FRAMES * (rng.beta(0.3, 0.9) if label else rng.beta(0.5, 0.7)))
    return yaw, np.roll(np.arange(FRAMES) >= missing, rng.integers(FRAMES))


def generate(folder: Path) -> None:
    rng, pools = np.random.default_rng(0), speech_by_split()
    clips, utterances, boxes = [], [], []
    for split, purpose in ("train", "training"), ("val", "evaluation"):
        recordings = noise.recordings(SHARED / "noise", purpose)
        for index in range(CLIPS[split]):
            name, sounds = f"{split}{index}", []
            for number, label in enumerate(rng.random(UTTERANCES_PER_CLIP) < 0.42):
                start, place = number * FRAMES, {"clip": name}
                speech = simulate_sound(label, pools[split], rng)
                background = noise.as_loud_as(speech, noise.excerpt(recordings, SAMPLES, rng))
                sounds.append(noise.mix(speech, background, noise.ratio_for(rng.uniform(5, 25))))
                times = {"start": start / 30, "end": (start + FRAMES) / 30}
                utterances.append({**place, "speaker": "a", **times, "label": int(label)})
                yaw, in_view = simulate_face(label, rng)
                box = {"x": round(yaw, 2), "y": 0, "width": 9, "height": 9}
                boxes += [{**place, "person": "a", "time": (start + f) / 30, **box} for f in np.flatnonzero(in_view)]
            write_video(folder / f"{name}.wav", [], [(0, np.concatenate(sounds))], rate_hz=16000)
            clips.append({"clip": name, "media": f"{name}.wav", "split": split})
    write_tables(folder, clips, utterances, boxes)


def extract(folder: Path, cache: Path) -> dict[str, str]:
    """Returns the head's inputs."""
    noisy = {"whisper-noisy.noise": str(SHARED / "noise"), "whisper-noisy.snr_db": [-5, 5], "whisper-noisy.variants": 1}
    held_out = {"whisper-noisy-eval.noise": str(SHARED / "noise")}
    egocache.extract(folder, stages=["whisper"], settings=WHISPER, cache=cache)
    egocache.extract(stages=["whisper-noisy"], settings=WHISPER | noisy, splits=["train"], cache=cache)
    egocache.extract(stages=["whisper-noisy-eval"], settings=WHISPER | held_out, splits=["val"], cache=cache)
    lips = {"simulated-face.width": 8, "simulated-face.error_degrees": 35}  # they hint at the pose, and no more
    return {
        role: egocache.extract(stages=[FACE_STAGE], settings=settings, cache=cache).recipes[0]
        for role, settings in (("lips", lips), ("pose", {}))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keep the work here, so that it can be resumed")
    kept = parser.parse_args().out
    if not SHARED.is_dir():
        print("Skipped: this needs the speech and noise in ../shared/data")
        return
    with tempfile.TemporaryDirectory() as temporary:
        out = kept or Path(temporary)
        generate(out / "data")
        common = {"cache": out / "cache", "out": out / "runs", "settings": HEAD | extract(out / "data", out / "cache")}
        for table in 5, 6:
            # Per utterance, like the curves below.
            plan = (ROOT / f"examples/table{table}.yaml").read_text().replace("unit: frame", "unit: utterance")
            (file := out / f"table{table}.yaml").write_text(plan)
            print(f"\nTable {table} (synthetic)")
            show(sweep := egocache.sweep(file, workers=2, **common))
        print("\nMean val mAP against SNR and the share of faces removed (synthetic)")
        for row in sweep.rows[-3:]:
            curves = [egocache.evaluate(run, robustness=True, cache=out / "cache").robustness for run in row.runs]
            for curve in "snr_db", "faces_removed":
                points = zip(*(getattr(each, curve) for each in curves), strict=True)
                print(row.name, curve, {seeds[0].at: round(fmean(p.map for p in seeds), 1) for seeds in points})


if __name__ == "__main__":
    main()
