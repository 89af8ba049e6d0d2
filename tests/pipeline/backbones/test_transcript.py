import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from support import SHARED, TINY_WHISPER, cosines, needs_shared, one_clip, only_features, write_tables, write_video
from tiny_roberta import write_tiny_roberta

import egocache
from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import EntryWriter
from egocache.pipeline.backbones.weights import hub_file
from egocache.pipeline.backbones.whisper.transcriber import Decoding, Transcriber, extend
from egocache.pipeline.media.audio import sounds_at
from egocache.support.errors import InputError

TINY = TINY_WHISPER["whisper.model"]
QUICK = TINY_WHISPER | {"whisper.padding_stride": 5}
MEETING = SHARED / "speech/EN2001a.flac"
TURNS = [("me", 11.09, 15.53), ("a", 19.01, 20.77)]


def meeting(folder, texts=("", "")):
    rows = [
        {"clip": "c", "speaker": speaker, "start": start, "end": end, "text": text}
        for (speaker, start, end), text in zip(TURNS, texts, strict=True)
    ]
    return write_tables(folder, [{"clip": "c", "media": MEETING, "wearer": "me"}], rows)


def sound(start_s, end_s, path=MEETING):
    return next(sounds_at(Media(path=str(path)), [range(round(start_s * 16000), round(end_s * 16000))])).waveform


def read(stage="transcript", cache="cache"):
    opened = egocache.open(cache)
    return [opened.read(stage, utterance) for utterance in opened.utterances.id]


@needs_shared
@pytest.mark.parametrize("language", ["en", None])
def test_text_equals_stock_transformers(tmp_path, language):
    settings = TINY_WHISPER | {"transcript.language": language or "auto"}
    egocache.extract(
        meeting(tmp_path / "data", ["not", "used"]), stages=["transcript"], settings=settings, float32=True
    )
    processor = transformers.WhisperProcessor.from_pretrained(TINY)
    mel = processor([sound(*turn[1:]) for turn in TURNS], sampling_rate=16000, return_tensors="pt").input_features
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained(TINY).generate(
        mel, language=language and "en", max_new_tokens=64
    )
    stock = [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]
    ours = [each.values[0] for each in read()]
    if language is None:  # the tiny model takes the first turn for Welsh, and loops
        assert 0 < len(ours[0]) < 50 < len(stock[0])
        stock[0] = stock[0][: len(ours[0])]
    assert ours == stock


@needs_shared
def test_one_encoder_pass_serves_whisper_too_and_changes_nothing(tmp_path, monkeypatch):
    encoded, spectrogram = [], transformers.WhisperFeatureExtractor.__call__

    def counted(extractor, waveforms, **options):
        encoded.extend(waveforms)
        return spectrogram(extractor, waveforms, **options)

    monkeypatch.setattr(transformers.WhisperFeatureExtractor, "__call__", counted)
    data = meeting(tmp_path / "data")
    together = egocache.extract(data, stages=["whisper", "transcript"], settings=QUICK, float32=True)
    assert len(encoded) == len(TURNS) + 1  # and one for the language
    apart = [
        egocache.extract(data, stages=[s], settings=QUICK, float32=True, cache="apart")
        for s in ("whisper", "transcript")
    ]
    assert together.recipes == [report.recipes[0] for report in apart]
    for shared, alone in zip(read("whisper"), read("whisper", "apart"), strict=True):
        assert cosines(shared.values, alone.values).min() > 0.99999
    assert [each.values[0] for each in read()] == [each.values[0] for each in read(cache="apart")]


@needs_shared
def test_whisper_fills_only_the_gaps_in_the_language_that_is_set(tmp_path):
    data = meeting(tmp_path / "data", ["", "As given."])
    texts = {}
    for language in "en", "ru":
        settings = QUICK | {"transcript.source": "fill", "transcript.language": language}
        egocache.extract(data, stages=["transcript"], settings=settings)
        heard, given = read()
        assert (given.values[0], given.extras["from_whisper"][0]) == ("As given.", False)
        assert heard.extras["from_whisper"][0]
        texts[language] = heard.values[0]
    assert "feedback" in texts["en"]
    assert not texts["ru"].isascii()
    with pytest.raises(InputError, match=r"no language 'eng'. Did you mean 'en'"):
        egocache.extract(stages=["transcript"], settings=QUICK | {"transcript.language": "eng"})


@needs_shared
def test_a_corrected_text_replaces_whispers_words_and_whisper_fills_its_gaps(tmp_path):
    data = meeting(tmp_path / "data", ["", "As corrected."])
    egocache.extract(data, stages=["transcript"], settings=QUICK)
    heard = [each.values[0] for each in read()]
    assert all(heard)
    assert heard[1] != "As corrected."

    (data / "clips.csv").write_text(f"clip,media,wearer,prefer_text\nc,{MEETING},me,yes\n")
    assert egocache.extract(data, stages=["transcript"], settings=QUICK).computed == 1
    found = [(each.values[0], each.extras["from_whisper"][0]) for each in read()]
    assert found == [(heard[0], True), ("As corrected.", False)]


@pytest.fixture
def two_languages(tmp_path):
    """A German clip and an English one. The first utterance of each is too short to show its language."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    lines = {
        "de": "Kannst du mir bitte das Wasser geben? Ich habe heute noch nichts getrunken.",
        "en": "Could you pass me the water please? I have had nothing to drink today.",
    }
    for code, line in lines.items():
        subprocess.run(["espeak-ng", "-v", code, "-s", "140", "-w", f"{code}.wav", line], check=True)
    rows = [{"clip": code, "speaker": "a", "start": 0, "end": end} for code in lines for end in (0.5, 5)]
    return write_tables(tmp_path, [{"clip": code, "media": f"{code}.wav"} for code in lines], rows)


def test_each_clip_keeps_its_language_unless_one_is_forced(two_languages):
    (warning,) = egocache.extract(two_languages, stages=["transcript"], settings=TINY_WHISPER).warnings
    assert "Clip de: its speech is transcribed as 'de'" in warning
    assert "Wasser" in read()[1].values[0]
    assert "water" in read()[3].values[0]

    egocache.extract(stages=["transcript"], settings=TINY_WHISPER | {"transcript.language": "en-only"})
    assert "Wasser" not in read()[1].values[0]


def test_stored_translations_and_what_builds_on_them_are_replaced_and_no_others(two_languages, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    settings, seal = QUICK | {"roberta.model": str(write_tiny_roberta(tmp_path / "roberta"))}, EntryWriter.seal

    def seal_without_version(writer, attributes):
        seal(writer, {key: value for key, value in attributes.items() if key != "egocache"})

    with monkeypatch.context() as release:  # it took all speech for English
        release.setattr(Transcriber, "language_of", lambda *_: "en")
        release.setattr(EntryWriter, "seal", seal_without_version)
        egocache.extract(two_languages, stages=["roberta"], settings=settings)
    assert "Wasser" not in read()[1].values[0]

    (tmp_path / "de.wav").rename("elsewhere.wav")  # without its sound, an entry could not be made again
    assert egocache.extract(stages=["transcript"], settings=QUICK).reused == 2
    (tmp_path / "elsewhere.wav").rename("de.wav")
    report = egocache.extract(stages=["transcript"], settings=QUICK)
    assert (report.computed, report.reused) == (1, 1)
    assert "Wasser" in read()[1].values[0]

    monkeypatch.setattr(Transcriber, "language_of", lambda *_: pytest.fail("it listens again"))
    report = egocache.extract(stages=["roberta"], settings=settings)
    assert (report.computed, report.reused) == (1, 3)
    assert "Wasser" in read("roberta")[1].extras["context"][0]


@needs_shared
def test_silence_wind_and_trains_have_no_words(tmp_path):
    media = {name: SHARED / f"noise/{name}.ogg" for name in ("wind", "train")}
    media["silence"] = write_video(tmp_path / "silence.wav", [], [(0, np.zeros(16000 * 8))], rate_hz=16000)
    times = [(0, 7), *((start, start + length) for start in range(5) for length in (0.3, 2))]
    rows = [{"clip": clip, "speaker": "a", "start": start, "end": end} for clip in media for start, end in times]
    data = write_tables(tmp_path / "data", [{"clip": clip, "media": path} for clip, path in media.items()], rows)
    egocache.extract(data, stages=["transcript"], settings=TINY_WHISPER)
    assert [(each.values[0], each.present[0]) for each in read()] == [("", True)] * len(rows)


def test_long_utterances_join_their_windows_and_missing_sound_is_masked(tmp_path, monkeypatch):
    def lengths(_, waveforms, language):
        return [(f"{len(waveform) // 16000}s", None) for waveform in waveforms]

    monkeypatch.setattr(Transcriber, "__call__", lengths)
    media = write_video(tmp_path / "a.wav", [], [(0, np.zeros(16000 * 40))], rate_hz=16000)
    lines = [("heard", 0, 35, "x"), ("heard", 40.2, 41, "x"), ("no-media", 0, 1, " Given "), ("no-media", 1, 2, "")]
    rows = [
        {"clip": clip, "speaker": "a", "start": start, "end": end, "text": text} for clip, start, end, text in lines
    ]
    data = write_tables(tmp_path / "data", [{"clip": "heard", "media": media}, {"clip": "no-media"}], rows)
    egocache.extract(data, stages=["transcript"], settings=TINY_WHISPER)
    assert [(f.values[0], f.present[0]) for f in read()] == [
        ("30s 5s", True),
        ("", False),
        ("Given", True),
        ("", False),
    ]

    egocache.extract(stages=["transcript"], settings={"transcript.source": "dataset"})
    assert [each.values[0] for each in read()] == ["x", "x", "Given", ""]
    ignored = {"transcript.source": "dataset", "whisper.model": "no/such-model", "whisper.layer": 2}
    assert egocache.extract(stages=["transcript"], settings=ignored).computed == 0


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ([1, 2, *[7] * 99], [1, 2, 7]),
        ([1, *[5, 6] * 99], [1, 5, 6]),
        (list(range(20)) * 9, list(range(20))),
        ([*[5, 6] * 4, 1, *range(10), *range(10)], [*[5, 6] * 4, 1, *range(10), *range(10)]),
    ],
)
def test_loops_are_cut_to_one_round_and_plain_repetition_is_kept(said, kept):
    tokens = []
    ran_to_the_end = all(extend(tokens, token) for token in said)
    assert (tokens, ran_to_the_end) == (kept, said == kept)


@torch.no_grad()
def test_a_weighted_token_counts_as_its_copies_do_in_the_stock_decoder():
    torch.manual_seed(0)
    decoder = transformers.WhisperModel.from_pretrained(TINY).decoder
    windows, tokens = torch.randn(2, 4, 384), torch.randint(1000, (2, 5))
    weights = torch.tensor([[1, 1, 2, 2], [1, 5, 0, 0]])
    copies = torch.stack([row.repeat_interleave(counts, 0) for row, counts in zip(windows, weights, strict=True)])
    expected = decoder(tokens, encoder_hidden_states=copies).last_hidden_state
    decoding = Decoding(decoder, windows, weights.float())
    torch.testing.assert_close(decoding.after(tokens[:, :2]), expected[:, 1], atol=2e-3, rtol=1e-3)
    decoding.keep(torch.tensor([1]))
    torch.testing.assert_close(decoding.after(tokens[1:, 2:]), expected[1:, 4], atol=2e-3, rtol=1e-3)


def noise_clip(folder, seconds):
    samples = np.random.default_rng(0).normal(0, 0.1, 16000)
    media = write_video(folder / "noise.wav", [], [(0, samples)], rate_hz=16000)
    return one_clip(folder / "data", media, 0, seconds), sound(0, seconds, media)


def test_a_whisper_layer_equals_that_hidden_state(tmp_path):
    data, samples = noise_clip(tmp_path, 1)
    egocache.extract(data, stages=["whisper"], settings=TINY_WHISPER | {"whisper.layer": 2}, float32=True)
    mel = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        hidden = transformers.WhisperModel.from_pretrained(TINY).encoder(mel, output_hidden_states=True).hidden_states
    np.testing.assert_allclose(only_features("cache", "whisper").values, hidden[2][0, :50], atol=0.01, rtol=0.01)
    with pytest.raises(InputError, match=r"no layer 5. Choose from 1 to 4"):
        egocache.extract(stages=["whisper"], settings=TINY_WHISPER | {"whisper.layer": 5})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": "whis', "cannot be read as JSON"),
        ("config.json", b"[]", "is not a whisper model"),
        ("config.json", b'{"model_type": "whisper"}', "no valid 'd_model'"),
        ("config.json", {"encoder_ffn_dim": 8}, "lacks tensors that fit"),
        ("config.json", {"encoder_attention_heads": 7}, "cannot be loaded"),
        ("model.safetensors", b"<html>", "cannot be loaded"),
    ],
    ids=range(6),
)
def test_bad_whisper_files_are_refused(tmp_path, name, content, message):
    (folder := tmp_path / "model").mkdir()
    for filename in {"config.json", "model.safetensors"} - {name}:
        (folder / filename).symlink_to(hub_file(TINY, filename))
    if isinstance(content, dict):
        content = json.dumps(json.loads(hub_file(TINY, name).read_bytes()) | content).encode()
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        egocache.extract(noise_clip(tmp_path, 1)[0], stages=["whisper"], settings={"whisper.model": str(folder)})


@pytest.mark.parametrize(
    ("kind", "is_large", "layer"), [("WavLM", False, -1), ("WavLM", True, 1), ("Wav2Vec2", False, 1)]
)
def test_wavlm_equals_stock_transformers_on_seeded_weights(tmp_path, kind, is_large, layer):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, conv_dim=[8] * 7,
        do_stable_layer_norm=is_large, feat_extract_norm="layer" if is_large else "group",
    )  # fmt: skip
    model, extractor = transformers.AutoModel.from_config(config).eval(), transformers.Wav2Vec2FeatureExtractor()
    for part in model, extractor:
        part.save_pretrained("model")
    if not is_large:  # as older releases are
        (tmp_path / "model/model.safetensors").unlink()
        torch.save(model.state_dict(), "model/pytorch_model.bin")
    data, samples = noise_clip(tmp_path, 0.5)
    settings = {"wavlm.model": "model", "wavlm.layer": layer}
    egocache.extract(data, stages=["wavlm"], settings=settings, float32=True)
    with torch.no_grad():
        output = model(
            extractor(samples, sampling_rate=16000, return_tensors="pt").input_values, output_hidden_states=True
        )
    stock = (output.last_hidden_state if layer == -1 else output.hidden_states[layer])[0]
    np.testing.assert_allclose(only_features("cache", "wavlm").values, [*stock, stock[-1]], atol=3e-3)

    egocache.extract(noise_clip(tmp_path, 0.004)[0], stages=["wavlm"], settings=settings)
    assert only_features("cache", "wavlm").values.shape == (1, 16)
