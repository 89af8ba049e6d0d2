"""An upgrade that adds a setting or changes a default recomputes nothing."""

import logging
from typing import Annotated

import numpy as np
import pytest
from support import write_tables

import egocache
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.extraction.graph import STAGES, build
from egocache.pipeline.stage import DerivedStage, Exact, FullPrecision, Precision
from egocache.support.errors import InputError
from egocache.support.markers import Earlier, FormerDefault
from egocache.support.settings import Settings


class Released(Settings):
    scale: float = 1
    language: str = "en"
    stride: Annotated[int, Exact(1)] = 5
    precision: Precision = "auto"


class Upgraded(Released):
    language: Annotated[str, FormerDefault("en")] = "auto"
    int8: Annotated[bool, Earlier(False), Exact(False), FullPrecision(False)] = True


class Leader(DerivedStage):
    Settings = Released
    tracks, rate_hz = "utterance", None

    def columns(self):
        return {"values": Column.of("float32", feature=1)}

    def compute(self, clip, upstream):
        yield Steps(np.array([0]), np.array([0.0]), np.array([True]), {"values": np.ones((1, 1))})


class Follower(Leader):
    follows = "leader"


@pytest.fixture
def extract(tmp_path, monkeypatch):
    """Extracts with stages that count as built in, and returns the report and the last stage."""
    monkeypatch.setattr(type(STAGES), "find", lambda self, name: {"leader": Leader, "follower": Follower}[name])
    monkeypatch.setattr(type(STAGES), "names", lambda self: ["leader", "follower"])
    monkeypatch.setattr(type(STAGES), "outside_code", lambda self, plugin: {})
    utterance = {"clip": "c", "speaker": "a", "start": 0, "end": 1}
    egocache.ingest(write_tables(tmp_path / "data", [{"clip": "c"}], [utterance]), cache=tmp_path / "cache")

    def run(kind, *stages, **options):
        monkeypatch.setattr(Leader, "Settings", kind)
        report = egocache.extract(stages=stages or ["leader"], cache=tmp_path / "cache", **options)
        return report.computed, build(egocache.open(tmp_path / "cache").recipe(report.recipes[-1])).settings

    return run


def test_a_new_cache_gets_the_new_defaults(extract):
    assert extract(Upgraded) == (1, Upgraded())


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"float32": True}, {"settings": {"leader.stride": 1}}])
def test_a_cache_goes_on_with_its_earlier_or_more_exact_recipe_and_says_so(extract, caplog, options):
    _, released = extract(Released, **options)
    with caplog.at_level(logging.INFO, "egocache"):
        assert extract(Upgraded) == (0, Upgraded(**released.model_dump(), int8=False))
    assert "leader.int8=false" in caplog.text


def test_what_the_user_sets_wins_and_the_rest_is_kept(extract):
    extract(Released)
    assert extract(Upgraded, settings={"leader.scale": 2}) == (1, Upgraded(scale=2, language="en", int8=False))
    assert extract(Upgraded, settings={"leader.int8": True}) == (1, Upgraded(language="en"))
    assert extract(Upgraded) == (0, Upgraded(language="en"))


def test_an_ordinary_setting_lasts_for_one_command(extract):
    extract(Upgraded, settings={"leader.scale": 2, "leader.stride": 1})
    assert extract(Upgraded) == (1, Upgraded())


def test_exact_and_float32_set_the_declared_values(extract):
    assert extract(Upgraded, exact=True)[1] == Upgraded(stride=1, int8=False)
    assert extract(Upgraded, float32=True)[1] == Upgraded(precision="float32", int8=False)
    assert extract(Upgraded, exact=True, settings={"leader.stride": 2})[1].stride == 2


def test_exact_refuses_a_named_recipe_that_is_not(extract, tmp_path):
    extract(Upgraded)
    with pytest.raises(InputError, match="--exact or --float32 would change leader@"):
        extract(Upgraded, egocache.open(tmp_path / "cache").recipe("leader").name, exact=True)


def test_a_new_leader_matches_the_follower_that_the_cache_holds(extract):
    extract(Released, "follower")
    assert extract(Upgraded, "follower", "leader") == (1, Upgraded(language="en", int8=False))


def test_a_new_follower_matches_the_leader_that_the_cache_holds(extract):
    extract(Released, exact=True)
    assert extract(Upgraded, "follower") == (1, Upgraded(language="en", stride=1, int8=False))
