import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import cosines, write_tables
from tiny_roberta import write_tiny_roberta

import egocache
from egocache.cache_schema.annotations import Span
from egocache.pipeline.backbones.roberta.dialogue import (
    MARKS,
    TURN_TYPES,
    Age,
    ContextSettings,
    ContextTokenizer,
    Dialogue,
    DialogueTurn,
    Role,
)
from egocache.pipeline.backbones.roberta.encoder import RobertaEncoder
from egocache.pipeline.builtin import transcript
from egocache.support.errors import InputError

SPECIAL = [*MARKS, "<s>", "</s>", "<pad>", "<mask>"]
PAPER_DIALOGUE = [
    ("me", 0, 2, "How are you going to annotate this dataset?"),
    ("a", 2, 5, "Actually we don\u2019t need to do the annotation task."),
    ("me", 5, 6, "Who will do that?"),
    ("a", 6, 8, "Some university students."),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_roberta(tmp_path_factory.mktemp("roberta"))


@pytest.fixture(scope="module")
def short(model):
    return ContextTokenizer(model / "tokenizer.json", ContextSettings(max_tokens=16), with_types=True)


def extract(folder, model, lines, label=1, **settings):
    """The features of every line, in order of time."""
    rows = [dict(zip(("speaker", "start", "end", "text"), line, strict=True)) for line in lines]
    rows = [{"clip": "c", **row, "label": "" if row["speaker"] == "me" else label} for row in rows]
    write_tables(folder, [{"clip": "c", "wearer": "me"}], rows)
    settings = {f"roberta.{key}": value for key, value in {"model": model, **settings}.items()}
    report = egocache.extract(folder, stages=["roberta"], settings=settings | {"roberta.model": str(model)})
    assert not report.failed, report
    cache = egocache.open()
    return report, [cache.read("roberta", utterance) for utterance in cache.utterances.id]


def test_the_papers_dialogue_gives_its_string_and_needs_no_whisper(tmp_path, model, monkeypatch):
    monkeypatch.setattr(transcript, "hub_file", lambda *_: pytest.fail("Whisper was fetched"))
    _, features = extract(tmp_path / "data", model, PAPER_DIALOGUE)
    assert features[-1].extras["context"][0] == (
        "[H] [EA] How are you going to annotate this dataset? [NEA] Actually we don\u2019t need to do the annotation "
        "task. [EA] Who will do that? [C] [NEA] Some university students."
    )
    assert [each.present.tolist() for each in features] == [[False], [True], [False], [True]]
    assert features[-1].values.shape == (1, 16)

    report, _ = extract(tmp_path / "data", model, PAPER_DIALOGUE, label=0)
    assert report.computed == 0
    _, features = extract(tmp_path / "data", model, PAPER_DIALOGUE, context_s=0)
    assert features[-1].extras["context"][0] == "[H] [C] [NEA] Some university students."
    _, features = extract(tmp_path / "data", model, [*PAPER_DIALOGUE, ("b", 20, 21, "")], context_s=3, tokens=False)
    assert features[-2].extras["context"][0] == "Who will do that? Some university students."
    assert not features[-1].present.any()


def test_features_equal_stock_transformers_in_a_padded_batch(tmp_path, model):
    _, features = extract(tmp_path / "data", model, PAPER_DIALOGUE, tokens=False, precision="float32")
    stock = transformers.RobertaModel.from_pretrained(model, add_pooling_layer=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json"))
    for found in features[1::2]:
        with torch.no_grad():
            hidden = stock(torch.tensor([tokenizer.encode(f" {found.extras['context'][0]}")])).last_hidden_state
        np.testing.assert_allclose(found.values[0], hidden[0, 0], atol=2e-3)


def test_equal_contexts_are_encoded_once_and_marks_are_not_random(tmp_path, model, monkeypatch):
    encoded, forward = [], RobertaEncoder.forward
    monkeypatch.setattr(RobertaEncoder, "forward", lambda self, batch: encoded.extend(batch) or forward(self, batch))
    lines = [("a", 20 * index, 20 * index + 1, text) for index, text in enumerate(["Yes, I do.", "No", "Yes, I do."])]
    _, first = extract(tmp_path / "data", model, lines)
    assert [context.text for context in encoded] == ["[H] [C] [NEA] No", "[H] [C] [NEA] Yes, I do."]
    shutil.rmtree("cache")
    torch.manual_seed(1)
    _, second = extract(tmp_path / "data", model, lines)
    assert np.array_equal(first[0].values, second[2].values)
    assert cosines(first[0].values, first[1].values) < 0.9999


def test_the_edges_of_the_window_and_overlapping_speech():
    current = Span("a", 18_000, 20_000)
    texts = {
        Span("b", 8_000, 10_000): "ends as the window opens",
        Span("me", 2_000, 10_001): "reaches in",
        Span("a", 12_000, 17_000): "same speaker",
        Span("me", 15_000, 20_001): "outlasts it",
        current: "current",
        Span("b", 19_000, 20_000): "ends with it",
        Span("me", 20_000, 21_000): "begins as it ends",
    }
    dialogue = Dialogue(texts, wearer="me")
    assert dialogue.turns(current, 10) == [
        (Role.WEARER, "reaches in", Age.EARLIER),
        (Role.SAME_SPEAKER, "same speaker", Age.WITHIN_4_S),
        (Role.WEARER, "", Age.NOT_YET),
        (Role.THIRD_PERSON, "ends with it", Age.DURING),
        DialogueTurn(Role.CURRENT, "current"),
    ]
    assert dialogue.turns(current, 0) == [DialogueTurn(Role.CURRENT, "current")]


def test_unknown_speakers_are_not_taken_for_one_person():
    texts = {Span("-1", 0, 1000): "one", Span("-1", 1000, 2000): "two"}
    assert Dialogue(texts, "me").turns(Span("-1", 1000, 2000), 10)[0].role == Role.THIRD_PERSON


spans = st.builds(
    lambda speaker, start, length: Span(speaker, 1000 * start, 1000 * (start + length)),
    *(st.sampled_from(["me", "a", "b"]), st.integers(0, 12), st.integers(1, 8)),
)


@given(st.lists(spans, min_size=1, max_size=12, unique=True), st.integers(1, 10))
def test_context_is_the_window_and_nothing_after_it_matters(said, context_s):
    current, end_ms = said[0], said[0].end_ms
    turns = Dialogue({span: str(span) for span in said}, "me").turns(current, context_s)
    inside = [s for s in said[1:] if s.start_ms < end_ms and s.end_ms > end_ms - 1000 * context_s]
    assert sorted(text for _, text, _ in turns[:-1]) == sorted(str(s) * (s.end_ms <= end_ms) for s in inside)

    other_future = {
        span._replace(end_ms=99_000 - span.end_ms) if span.end_ms > end_ms else span: str(span)
        * (span.end_ms <= end_ms)
        for span in reversed(said)
        if span.start_ms < end_ms
    }
    assert Dialogue(other_future, "me").turns(current, context_s) == turns


def test_the_mask_token_is_the_pretrained_one(short):
    assert short.mask_id == 50264


def test_overlong_context_loses_its_oldest_words(short):
    turns = [
        DialogueTurn(Role.THIRD_PERSON, "gone"),
        DialogueTurn(Role.WEARER, "a b c d e f g h i j"),
        DialogueTurn(Role.CURRENT, "x y z"),
    ]
    context = short(turns)
    assert context.text == "[H] [EA] d e f g h i j [C] [NEA] x y z"
    assert context.types == (0, 0, *[TURN_TYPES.index((Role.WEARER, Age.DURING))] * 8, *[0] * 6)
    assert short([*turns[:2], DialogueTurn(Role.CURRENT, "a b c d e f g h i j k l m")]).text == (
        "[H] [C] [NEA] c d e f g h i j k l m"
    )
    assert short([DialogueTurn(Role.CURRENT, "start" + "的" * 50)]).text.endswith("的的")


@given(st.lists(st.lists(st.sampled_from([*SPECIAL, "hi", " ", "\n"])).map("".join), max_size=5))
def test_marks_in_speech_stay_text_and_the_limit_holds(short, texts):
    context = short(
        [*(DialogueTurn(Role.WEARER, text) for text in texts[1:]), DialogueTurn(Role.CURRENT, "".join(texts[:1]))]
    )
    special = [name for token in context.ids if (name := short.tokenizer.id_to_token(token)) in SPECIAL]
    assert special == ["<s>", "[H]", *["[EA]"] * (len(special) - 5), "[C]", "[NEA]", "</s>"]
    assert len(special) - 5 <= len(texts[1:])
    assert len(context.ids) == len(context.types) <= 16


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("tokenizer.json", lambda content: content[:100], "tokenizer.json cannot be loaded"),
        ("config.json", lambda content: json.dumps(json.loads(content) | {"num_hidden_layers": 3}).encode(), "layer.2"),
        ("config.json", lambda content: json.dumps(json.loads(content) | {"egocache": 1}).encode(), "is damaged"),
    ],
)
def test_bad_model_files_are_refused(tmp_path, model, name, edit, message):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / name).write_bytes(edit((copy / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        extract(tmp_path / "data", copy, PAPER_DIALOGUE)
