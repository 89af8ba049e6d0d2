"""Reading with context, with other people, on a common rate, and pooled."""

import fabricated
import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CHEAP, still_boxes

import egocache
from egocache import View
from egocache.cache_schema.annotations import Span
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.views import Turns
from egocache.support.errors import InputError, NotExtractedError

LAST = "clip0:a:900-1800"


@pytest.fixture
def company(dataset):
    """b speaks, in view, during a's first utterance; c is still speaking when a's last one ends."""
    dataset.utterances.append({"clip": "clip0", "speaker": "b", "start": 0.3, "end": 0.6, "label": 0})
    dataset.utterances.append({"clip": "clip0", "speaker": "c", "start": 1.5, "end": 1.9, "label": 0})
    dataset.boxes += still_boxes("clip0", 0, 1, person="b")
    egocache.extract(dataset.save(), stages=CHEAP)
    return egocache.open()


def test_streams_align_on_a_common_rate(company):
    sound, picture = (company.read(stage, LAST) for stage in ("loudness", "colour"))
    slow_sound, slow_picture = (company.read(stage, LAST, View(rate_hz=10)) for stage in ("loudness", "colour"))
    np.testing.assert_allclose(slow_sound.times, np.arange(9, 18) / 10)
    np.testing.assert_array_equal(slow_sound.times, slow_picture.times)
    np.testing.assert_allclose(slow_sound.values, sound.values.reshape(9, 5, 2).mean(1, dtype="f4"), rtol=1e-6)
    np.testing.assert_allclose(slow_picture.values, picture.values.reshape(9, 3, 3).mean(1, dtype="f4"), rtol=1e-6)
    assert slow_picture.present.tolist() == [True] * 4 + [False] * 5

    fast = company.read("colour", LAST, View(rate_hz=60))
    np.testing.assert_array_equal(fast.values, picture.values.repeat(2, axis=0))
    np.testing.assert_array_equal(fast.present, picture.present.repeat(2))


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_pooling_leaves_out_missing_steps(company, pool):
    steps, pooled = company.read("colour", LAST), company.read("colour", LAST, View(pool=pool))
    np.testing.assert_allclose(pooled.values, [getattr(steps.values[:12].astype("f4"), pool)(axis=0)], rtol=1e-6)
    assert company.read("colour", "clip0:c:1500-1900", View(pool=pool)).present.tolist() == [False]


def test_a_window_has_everyone_and_nothing_after_its_end(company):
    everyone = company.read("loudness", LAST, View(window_s=2, people="all", rate_hz=10))
    np.testing.assert_allclose(everyone.times[0], np.arange(-2, 18) / 10, atol=1e-9)
    heard = [np.flatnonzero(row) - 2 for row in everyone.present]
    assert [row.tolist() for row in heard] == [[*range(1, 7), *range(9, 18)], [3, 4, 5], [7, 8]]  # a, b and the wearer
    own = company.read("colour", LAST, View(window_s=1.3))
    np.testing.assert_allclose(own.times * 30, [*range(15, 21), *range(27, 54)])


@pytest.mark.parametrize("start_method", [None, "spawn"])
def test_batches_pad_people_and_count_context_backwards(company, start_method):
    views = {"colour": View(window_s=1, people="all", rate_hz=5), "loudness": View(pool="mean")}
    data = company.dataset(["colour", "loudness"], view=views, turns=3)
    workers = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    (batch,) = torch.utils.data.DataLoader(data, batch_size=8, collate_fn=data.collate, **workers)
    assert batch["colour"].values.shape == (8, 2, 5, 3)
    assert batch["colour"].valid.all(2).sum(1).tolist() == [2, 2, 1, 2, 1, 1, 1, 1]
    assert batch["colour"].frame[0, 0].tolist() == [-12, -6, 0, 6, 12]
    assert batch["loudness"].values.shape == (8, 1, 2)
    expected = [[-0.9, 0, 0], [-0.3, 0, 2], [-1.1, -0.9, 1]]  # itself, c cut at its end, and the wearer
    np.testing.assert_allclose(batch["turns"].values[batch.ids.index(LAST)], expected, atol=1e-6)


spans = st.builds(Span, st.sampled_from("abcw"), st.integers(0, 20), st.integers(1, 9)).map(
    lambda span: span._replace(end_ms=span.start_ms + span.end_ms)
)


@given(st.lists(spans, unique=True, min_size=1), st.integers(1, 6))
def test_turns_know_nothing_after_the_utterance(spans, count):
    own = spans[0]
    begun = [span for span in spans if span.start_ms < own.end_ms]
    found = Turns(spans, "w").before(own, count).values
    np.testing.assert_array_equal(found, Turns(begun, "w").before(own, count).values)
    assert len(found) == min(count, len(begun))
    assert found[:, :2].max() == 0


def test_impossible_views_are_explained(company):
    with pytest.raises(InputError, match="needs rate_hz or pool"):
        View(people="all")
    with pytest.raises(InputError, match="no numeric column 'quality'"):
        company.dataset(["colour"], view=View(extras=("quality",)))
    with pytest.raises(InputError, match="no column 'quality'"):
        company.read("colour", LAST, View(extras=("quality",)))
    with pytest.raises(InputError, match="a tuple of names"):
        View(extras="quality")


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """Synthetic features: two a second for `body`, thirty for `clip`, and one an utterance for `roberta`."""
    turns = [("a", 0, 0.6, 0), ("b", 0.6, 0.9, 0), ("a", 0.6, 0.9, 0), ("c", 0.9, 1.2, 0), ("a", 1, 2.51, 1)]
    turns += [("a", 3.01, 3.02, 1), ("b", 4, 5.51, 0)]
    folder = tmp_path_factory.mktemp("sampled")
    return egocache.open(fabricated.build(folder, ["train"], turns, ["body", "clip", "roberta"]))


def test_a_slow_stream_is_held_from_the_first_step_of_even_the_shortest_utterance(sampled):
    earlier, held = sampled.read("body", "clip0:a:0-600"), sampled.read("body", "clip0:a:600-900", View(rate_hz=10))
    assert (earlier.times[-1], held.present.tolist()) == (0.5, [True] * 3)
    np.testing.assert_array_equal(held.values, earlier.values[[-1] * 3])
    assert sampled.read("roberta", "clip0:a:3010-3020", View(rate_hz=10)).present.tolist() == [True]


def test_a_window_does_not_blend_a_sample_from_before_it_into_its_first(sampled):
    """The window begins at 4.01 s, within the frame of the sample at 4 s."""
    samples = sampled.read("body", "clip0:b:4000-5510")
    window = sampled.read("body", "clip0:b:4000-5510", View(window_s=1.5, rate_hz=2))
    assert samples.present[:2].all()
    np.testing.assert_array_equal(window.values, samples.values[1:])


def test_no_reader_gets_a_shorter_window_than_it_asks_for(sampled):
    body = sampled.recipe("body")
    short = msgspec.structs.replace(body, settings={"context_s": 2})
    for recipe in short, msgspec.structs.replace(body, stage="derived", upstream={"body": short}):
        entry = Entry(entry_path(sampled.store, body, sampled.clip("clip0")), recipe)
        with pytest.raises(InputError, match=r"covers 2 s of context, not 3.*body\.context_s=3"):
            View(window_s=3).read(entry, Span("a", 1000, 2510))


def test_one_place_on_the_person_axis_is_one_person_in_every_stream(sampled):
    """b speaks between two of `body`'s samples, so only `clip` has them."""
    view, name = View(window_s=2, people="all", pool="mean"), "clip0:a:1000-2510"
    data = sampled.dataset(["body", "clip"], view=view)
    batch = data.collate([data[[example.id for example in data.examples].index(name)]])
    body, clip = (sampled.read(stage, name, view) for stage in ("body", "clip"))
    assert (body.people, clip.people) == (("a", "c"), ("a", "b", "c"))
    assert batch["body"].present[0, :, 0].tolist() == [True, True, False]
    np.testing.assert_array_equal(batch["clip"].values[0], clip.values[[0, 2, 1]])


def test_two_unknown_speakers_are_not_taken_for_one():
    spans = [Span("-1", 0, 10), Span("-1", 20, 30)]
    assert Turns(spans, "w").before(spans[1], 2).values[:, 2].tolist() == [0, 2]


def test_a_recipe_can_be_named_by_its_settings(cache):
    first = egocache.open().recipe("grey")
    egocache.extract(stages=CHEAP, settings={"colour.offset": 8})
    opened = egocache.open()
    assert opened.recipe("grey@colour.offset=0") == first
    assert opened.recipe("colour@offset=8") == opened.recipe("colour")
    with pytest.raises(NotExtractedError, match=r"extract --stage colour --set colour\.offset=5"):
        opened.recipe("colour@offset=5")
