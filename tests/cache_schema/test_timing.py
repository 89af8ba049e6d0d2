import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from egocache.cache_schema.annotations import Boxes, Span, utterance_id
from egocache.cache_schema.timing import frame_at, frames_of, to_ms

frames = st.integers(0, 30 * 86400)
spans = st.builds(Span, st.text("a:%3A-", max_size=4), st.integers(0, 2), st.integers(0, 2))
clip_ids = st.text("a:%3A-", max_size=4)


@given(frames, st.integers(1, 5000))
def test_frame_boundaries_survive_rounding_to_milliseconds(first, count):
    assert frames_of(to_ms(first / 30), to_ms((first + count) / 30)) == range(first, first + count)


@given(st.integers(0, 86_400_000), st.integers(1, 100_000))
def test_an_interval_has_the_frames_that_it_touches(start_ms, length_ms):
    found = frames_of(start_ms, start_ms + length_ms)
    assert len(found) >= 1
    assert -0.5 <= start_ms - found.start * 1000 / 30 < 1000 / 30
    assert -0.5 <= found.stop * 1000 / 30 - (start_ms + length_ms) < 1000 / 30


@given(frames)
def test_frame_at_inverts_the_grid(frame):
    assert frame_at(np.array([frame / 30])).tolist() == [frame]


@given(st.sets(st.tuples(clip_ids, spans), max_size=30))
def test_utterances_never_share_an_id(utterances):
    assert len({utterance_id(*utterance) for utterance in utterances}) == len(utterances)


def test_ids_with_colons_stay_apart():
    assert utterance_id("a:b", Span("c", 0, 1)) != utterance_id("a", Span("b:c", 0, 1))


def test_boxes_bridge_short_gaps_only():
    boxes = Boxes.of(["a"] * 3, [1.0, 1.5, 2.1], [[0, 0, 10, 10], [15, 0, 10, 10], [99, 0, 10, 10]])
    x = boxes.at("a", np.arange(90))[:, 0]
    assert np.flatnonzero(~np.isnan(x)).tolist() == [*range(30, 46), 63]
    np.testing.assert_allclose(x[30:46], np.arange(16), atol=0.02)
    assert np.isnan(boxes.at("b", np.arange(90))).all()
