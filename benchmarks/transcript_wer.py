"""Word error rate of `transcript` beside stock transformers, on the same turns of real meetings.

python benchmarks/transcript_wer.py SPEECH_FOLDER [--model openai/whisper-small] [--strides 1 5]

The folder has MEETING.flac files and turns.csv, with the columns meeting, speaker, start, end and text.
"""

import argparse
import tempfile
import time
from pathlib import Path

import jiwer
import pandas as pd
import torch
import transformers
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

import egocache
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, sounds_at

normalise = EnglishTextNormalizer({})


def write_tables(speech: Path, folder: Path) -> None:
    turns = pd.read_csv(speech / "turns.csv").rename(columns={"meeting": "clip"})
    turns.to_csv(folder / "utterances.csv", index=False)
    clips = [{"clip": clip, "media": speech.resolve() / f"{clip}.flac"} for clip in turns["clip"].unique()]
    pd.DataFrame(clips).to_csv(folder / "clips.csv", index=False)


def stock_texts(model: str, speech: Path, turns: pd.DataFrame) -> list[str]:
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(model)
    texts = []
    for clip, start_s, end_s in turns[["clip", "start", "end"]].to_numpy():
        samples = range(round(start_s * SAMPLE_RATE_HZ), round(end_s * SAMPLE_RATE_HZ))
        (sound,) = sounds_at(Media(path=str(speech / f"{clip}.flac")), [samples])
        mel = processor(sound.waveform, sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt").input_features
        texts += processor.batch_decode(whisper.generate(mel, language="en"), skip_special_tokens=True)
    return texts


def report(name: str, turns: pd.DataFrame, texts: list[str], cpu_s: float) -> None:
    result = jiwer.process_words([normalise(text) for text in turns.text], [normalise(text) for text in texts])
    words = result.hits + result.substitutions + result.deletions
    print(
        f"{name}: WER {100 * result.wer:.1f}% of {words} words in {len(turns)} turns ({result.substitutions} wrong, "
        f"{result.deletions} missed, {result.insertions} added), {texts.count('')} empty, {cpu_s:.0f} s of CPU",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--strides", type=int, nargs="*", default=[1, 5])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name), Path(name) / "cache"
        write_tables(options.speech, folder)
        egocache.ingest(folder, cache=cache)
        turns = egocache.open(cache).utterances
        for stride in options.strides:
            started_s = time.process_time()
            settings = {"transcript.model": options.model, "transcript.padding_stride": stride}
            egocache.extract(stages=["transcript"], settings=settings, cache=cache, device="cpu")
            opened = egocache.open(cache)
            texts = [opened.read("transcript", utterance).values[0] for utterance in turns.id]
            report(f"transcript, padding_stride={stride}", turns, texts, time.process_time() - started_s)
    started_s = time.process_time()
    texts = stock_texts(options.model, options.speech, turns)
    report("stock transformers, float32", turns, texts, time.process_time() - started_s)


if __name__ == "__main__":
    main()
