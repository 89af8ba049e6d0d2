"""Exact, thinned and int8 Whisper beside padded float32 transformers, on real speech that thinning was not tuned on.

It was tuned on the meetings EN2001a and EN2002a. `--head` instead trains EgoAdapt on the synthetic sample's exact
features, and scores it on each kind.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import wavfile
from simulation.ego4d_like import read_sound
from simulation.measuring import (
    DEVICE,
    SHARED,
    WHISPER,
    cosines,
    hardware,
    published_or_seeded,
    stock_whisper_steps,
    timed,
    warm_up,
)

import egocache
from egocache.cache_schema.dataset import UtteranceDataset
from egocache.demo import SAMPLE
from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import accuracy, mean_average_precision
from egocache.pipeline.media import noise

MEETINGS = "EN2003a", "EN2004a", "EN2006a", "ES2003a"
VIDEOS = "his_girl_friday.mp4", "white_house_statement.mp4", "windy_selfie_rotated.mp4", "grid_bbaf2n.mpg"
VARIANTS = {
    "exact": {"padding_stride": 1, "precision": "auto"},
    "thinned": {"padding_stride": 5, "precision": "auto"},
    "thinned, int8": {"padding_stride": 5, "precision": "int8"},
}


def conversation() -> dict[str, list[np.ndarray]]:
    turns = pd.read_csv(SHARED / "speech/turns.csv").query("meeting in @MEETINGS")
    sounds = {name: read_sound(SHARED / f"speech/{name}.flac") for name in MEETINGS}
    spoken = [sounds[turn.meeting][round(turn.start * 16000) : round(turn.end * 16000)] for turn in turns.itertuples()]
    return {
        "under 1 s": [each for each in spoken if len(each) < 16000],
        "1 to 5 s": [each for each in spoken if 16000 <= len(each) < 80000],
        "over 5 s": [each for each in spoken if len(each) >= 80000],
    }


def harder() -> dict[str, list[np.ndarray]]:
    noises, rng = sorted((SHARED / "noise").iterdir()), np.random.default_rng(0)

    def noisy(speech: np.ndarray, snr_db: float) -> np.ndarray:
        sound = noise.as_loud_as(speech, noise.excerpt(noises, len(speech), rng))
        mixture = noise.mix(speech, sound, noise.ratio_for(snr_db))
        return mixture * rng.uniform(0.1, 0.9) / abs(mixture).max()

    turns, videos = conversation()["1 to 5 s"], [read_sound(SHARED / "video" / name) for name in VIDEOS]
    return {
        "noise at 5 dB": [noisy(turn, 5) for turn in turns],
        "noise at -5 dB": [noisy(turn, -5) for turn in turns],
        "other recordings": [sound[at : at + 36800] for sound in videos for at in range(0, len(sound) - 36800, 73600)],
        "8 to 24 s": [read_sound(SHARED / "speech/ES2003a.flac")[-16000 * length_s :] for length_s in (8, 16, 24)],
    }


def ingest(folder: Path, waveforms: list[np.ndarray]) -> None:
    """As one clip, in which each utterance starts on a whole second."""
    padded = [np.pad(each, (0, -len(each) % 16000)) for each in waveforms]
    wavfile.write(folder / "speech.wav", 16000, np.hstack(padded).astype(np.float32))
    starts_s = np.cumsum([0, *map(len, padded[:-1])]) / 16000
    ends_s = starts_s + [len(each) / 16000 for each in waveforms]
    pd.DataFrame({"clip": ["c"], "media": "speech.wav"}).to_csv(folder / "clips.csv", index=False)
    utterances = pd.DataFrame({"clip": "c", "speaker": "a", "start": starts_s, "end": ends_s})
    utterances.to_csv(folder / "utterances.csv", index=False)
    egocache.ingest(folder, cache=folder / "cache")


def compare(folder: Path, groups: dict[str, list[np.ndarray]], variants: dict[str, dict]) -> None:
    waveforms = [waveform for group in groups.values() for waveform in group]
    model = published_or_seeded(WHISPER, folder)
    ingest(folder, waveforms)
    with timed() as usual:
        stock = stock_whisper_steps(model, waveforms)
    print(
        f"{len(waveforms)} utterances of {np.mean(list(map(len, waveforms))) / 16000:.1f} s on average; stock {usual}"
    )
    group_of_step = np.repeat([name for name, group in groups.items() for _ in group], list(map(len, stock)))
    for name, variant in variants.items():
        settings = {f"whisper.{key}": value for key, value in {"model": model, **variant}.items()}
        with timed() as ours:
            (recipe,) = egocache.extract(stages=["whisper"], settings=settings, cache=folder / "cache").recipes
        cache = egocache.open(folder / "cache")
        found = cosines([cache.read(recipe, each).values for each in cache.utterances.sort_values("start").id], stock)
        print(
            f"{name}: {ours.against(usual)}; mean cosine {found.mean():.4f}, 1st percentile "
            f"{np.percentile(found, 1):.3f}, {np.mean(found < 0.9):.2%} of steps under 0.9"
        )
        means = (f"{group} ({len(own)}): {found[group_of_step == group].mean():.4f}" for group, own in groups.items())
        print("  " + "; ".join(means), flush=True)


def compare_heads(folder: Path, runs: Path, seeds: int) -> None:
    """`evaluate` refuses other recipes than a run's own, so the head is called directly."""
    recipes = {}
    for name, variant in VARIANTS.items():
        settings = {f"whisper.{key}": value for key, value in {"wearer": False, **variant}.items()}
        (recipes[name],) = egocache.extract(SAMPLE, stages=["whisper"], settings=settings, cache=folder).recipes
    cache = egocache.open(folder)
    examples = cache.dataset([recipes["exact"]], split="val").examples
    labels = [example.label for example in examples]
    for seed in range(seeds):
        settings = {"audio": recipes["exact"], "visual": False, "psa": False}
        run = egocache.train_head("egoadapt", out=runs / f"run-{seed}", settings=settings, seed=seed, cache=folder).run
        scorer, scores, results = Run(run).load().to(DEVICE), {}, []
        for name, recipe in recipes.items():
            data = UtteranceDataset(cache, {"audio": cache.recipe(recipe)}, examples, skip_incomplete=False)
            own = scores[name] = scorer.probabilities(scorer.logits(data).utterances)
            results.append(
                f"{name} mAP {mean_average_precision(labels, own):.1f}, accuracy {accuracy(labels, own):.1f}"
            )
        moved = max(abs(scores["exact"] - own).max() for own in scores.values())
        print(f"seed {seed}, {len(labels)} utterances: {'; '.join(results)}; scores moved by {moved:.3f} at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", choices=["conversation", "harder"], default="conversation")
    parser.add_argument("--per-group", type=int, default=99, help="at most this many utterances of each kind")
    parser.add_argument("--head", type=int, default=0, metavar="SEEDS")
    parser.add_argument("--cache", type=Path, help="where `--head` keeps its features for the next run")
    options = parser.parse_args()
    print(hardware())
    warm_up()
    with tempfile.TemporaryDirectory() as name:
        if options.head:
            compare_heads(options.cache or Path(name), Path(name), options.head)
        elif SHARED.is_dir():
            groups = {"conversation": conversation, "harder": harder}[options.speech]()
            chosen = {kind: group[: options.per_group] for kind, group in groups.items()}
            compare(Path(name), chosen, VARIANTS)
        else:
            print(f"Skipped: real speech is read from {SHARED}, which is absent.")


if __name__ == "__main__":
    main()
