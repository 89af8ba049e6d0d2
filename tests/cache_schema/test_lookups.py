"""Looking up by time gives what a visit to every track would."""

import numpy as np
import pytest

from egocache.cache_schema.annotations import Boxes, Span
from egocache.cache_schema.entry import Entry, EntryWriter, Steps
from egocache.cache_schema.recipe import Column, Recipe

PEOPLE = [f"face{index}" for index in range(12)]


def test_no_box_belongs_to_someone_who_is_not_near():
    rng = np.random.default_rng(0)
    boxes = Boxes.of(rng.choice(PEOPLE, 200), rng.uniform(0, 20, 200), np.ones((200, 4)))
    for first in range(0, 600, 3):
        frames = range(first, first + 2)
        in_view = {person for person in [*PEOPLE, "face", "z"] if np.isfinite(boxes.at(person, np.array(frames))).any()}
        assert in_view <= set(boxes.people_near(frames))


@pytest.mark.parametrize("rate_hz", [None, 0.5, 30])
def test_rows_are_found_and_read_in_any_order(tmp_path, rate_hz):
    rng = np.random.default_rng(0)
    layout = {"tracks": "person", "rate_hz": rate_hz, "columns": {"values": Column("int32")}}
    recipe = Recipe(stage="s", version=0, settings={}, files={}, upstream={}, reads=(), **layout)
    writer, times_s = EntryWriter(tmp_path / "entry", recipe, PEOPLE), rng.integers(0, 1800, 300) / 30
    writer.append(Steps(rng.integers(0, 12, 300), times_s, np.ones(300, bool), {"values": np.arange(300)}))
    writer.seal({})
    entry = Entry(writer.path, recipe)
    for start_ms in range(0, 60_000, 777):
        end_ms = start_ms + 400
        with_rows = {p for p in PEOPLE if len(entry.rows_during(Span(p, start_ms, end_ms), in_force=True))}
        assert with_rows <= set(entry.people_during(start_ms, end_ms))
        first_s, last_s = start_ms / 1000, end_ms / 1000
        between = np.flatnonzero((first_s <= times_s) & (times_s <= last_s))
        np.testing.assert_array_equal(entry.rows_between(first_s, last_s), between)
        rows = rng.integers(0, 300, rng.integers(0, 30))
        assert entry.read(rows).columns["values"].tolist() == rows.tolist()
