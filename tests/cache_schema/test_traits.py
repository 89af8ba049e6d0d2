"""Recipes that were stored without their stage's declarations get them when they are read."""

import msgspec
import pytest
from support import STAGE_FILES, TINY_WHISPER

from egocache.cache_schema.recipe import Recipe, Traits
from egocache.pipeline.extraction.graph import Graph
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.support.markers import FormerDefault
from egocache.support.settings import by_stage

STAGES = ["whisper", "whisper-noisy", "whisper-noisy-eval", "transcript", "clip", "clip-face", "landmark-pose"]


def undeclared(recipe):
    stored = msgspec.to_builtins(recipe)
    del stored["declared"]
    return msgspec.convert(stored, Recipe)


def test_the_filled_in_traits_are_those_that_the_stages_declare():
    stages = [*STAGES, "speakers", "speaker-faces", STAGE_FILES["loudness"]]
    graph = Graph(Request([*map(RequestedStage, stages)], settings=by_stage(TINY_WHISPER), marked=[FormerDefault]))
    for recipe in map(graph.recipe, graph.stages):
        assert undeclared(recipe).key == recipe.key
        assert undeclared(recipe).traits == msgspec.structs.replace(recipe.traits, earlier_values={}), recipe.stage


@pytest.mark.parametrize("files", [{"code": "digest"}, {"imported": "digest"}])
def test_features_that_only_share_a_built_in_stages_name_get_none_of_its_traits(files):
    fields = {"version": 1, "settings": {}, "upstream": {}, "reads": (), "tracks": "utterance", "columns": {}}
    assert Recipe(stage="voice", files=files, rate_hz=None, **fields).traits == Traits()


def test_a_setting_that_one_recipe_leaves_out_still_tells_backbones_apart():
    fields = {"version": 1, "files": {}, "upstream": {}, "reads": (), "tracks": "utterance", "columns": {}}
    upgraded = Traits(earlier_values={"int8": False})
    released, exact, quick = (
        Recipe(stage="s", settings=settings, declared=declared, rate_hz=None, **fields)
        for settings, declared in (({}, None), ({}, upgraded), ({"int8": True}, upgraded))
    )
    assert released.has_backbone_of(exact)
    assert exact.has_backbone_of(released)
    assert not any([quick.has_backbone_of(released), released.has_backbone_of(quick), exact.has_backbone_of(quick)])
    assert quick.changes_from(released) == ["s: int8 False -> True"]
