"""Word error rate and time of `transcript` beside stock transformers, on the same turns of real meetings.

The folder of speech has MEETING.flac files and turns.csv, with the columns meeting, speaker, start, end and text.
"""

import argparse
import tempfile
from pathlib import Path

import jiwer
import pandas as pd
import torch
import transformers
from simulation.measuring import BATCH, DEVICE, SHARED, WHISPER, can_download, hardware, timed, warm_up
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

import egocache
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, sounds_at

VARIANTS = [
    {"padding_stride": 1, "precision": "auto"},
    {"padding_stride": 5, "precision": "auto"},
    {"padding_stride": 5, "precision": "int8"},
]

normalise = EnglishTextNormalizer({})


def write_tables(speech: Path, folder: Path) -> None:
    turns = pd.read_csv(speech / "turns.csv").rename(columns={"meeting": "clip"})
    turns.to_csv(folder / "utterances.csv", index=False)
    clips = [{"clip": clip, "media": speech.resolve() / f"{clip}.flac"} for clip in turns["clip"].unique()]
    pd.DataFrame(clips).to_csv(folder / "clips.csv", index=False)


def stock_texts(model: str, speech: Path, turns: pd.DataFrame, batch_size: int) -> list[str]:
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32).to(DEVICE)
    processor = transformers.WhisperProcessor.from_pretrained(model)
    waveforms, texts = [], []
    for clip, start_s, end_s in turns[["clip", "start", "end"]].to_numpy():
        samples = range(round(start_s * SAMPLE_RATE_HZ), round(end_s * SAMPLE_RATE_HZ))
        waveforms += [sound.waveform for sound in sounds_at(Media(path=str(speech / f"{clip}.flac")), [samples])]
    for start in range(0, len(waveforms), batch_size):
        mel = processor(waveforms[start : start + batch_size], sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt")
        tokens = whisper.generate(mel.input_features.to(DEVICE), language="en")
        texts += processor.batch_decode(tokens, skip_special_tokens=True)
    return texts


def errors(spoken: pd.Series, texts: list[str]) -> str:
    result = jiwer.process_words([normalise(text) for text in spoken], [normalise(text) for text in texts])
    words = result.hits + result.substitutions + result.deletions
    return (
        f"WER {100 * result.wer:.1f}% of {words} words in {len(texts)} turns ({result.substitutions} wrong, "
        f"{result.deletions} missed, {result.insertions} added), {texts.count('')} empty"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, nargs="?", default=SHARED / "speech")
    parser.add_argument("--model", default=WHISPER)
    parser.add_argument("--batch", type=int, default=BATCH, help="of the stock calls")
    options = parser.parse_args()
    if not (options.speech.is_dir() and (options.model != WHISPER or can_download(WHISPER))):
        print(f"Skipped: this needs {options.speech} and Whisper's trained weights.")
        return
    print(hardware())
    warm_up()
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name), Path(name) / "cache"
        write_tables(options.speech, folder)
        egocache.ingest(folder, cache=cache)
        turns = egocache.open(cache).utterances
        with timed() as usual:
            stock = stock_texts(options.model, options.speech, turns, options.batch)
        print(f"stock, float32, batches of {options.batch}: {usual}; {errors(turns.text, stock)}", flush=True)
        for variant in VARIANTS:
            settings = {f"transcript.{key}": value for key, value in {"model": options.model, **variant}.items()}
            with timed() as taken:
                egocache.extract(stages=["transcript"], settings=settings, cache=cache)
            opened = egocache.open(cache)
            texts = [opened.read("transcript", utterance).values[0] for utterance in turns.id]
            same = sum(normalise(ours) == normalise(theirs) for ours, theirs in zip(texts, stock, strict=True))
            print(f"{variant}: {taken.against(usual)}; {errors(turns.text, texts)}; {same} as stock's", flush=True)


if __name__ == "__main__":
    main()
