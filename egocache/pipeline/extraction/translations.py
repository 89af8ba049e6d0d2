"""Finds the stored transcripts that are translations. egocache 0.1 made Whisper write English for any speech."""

from contextlib import suppress
from itertools import product

from platformdirs import user_cache_path

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.coverage import entry_path, standing
from egocache.cache_schema.recipe import IMPORTED, Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.integrity import mark_damaged
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.builtin.transcript import Transcript
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.errors import MediaError
from egocache.support.terminal import progress


def retire_translations(store: Store, catalog: Catalog, recipes: list[Recipe], device: str) -> None:
    """Mark these recipes' translated entries, and all that was built on them, so that they are computed again.

    Only listening tells which they are. That is done once for each old entry, when its sound and weights are at hand.
    """
    found_english = user_cache_path("egocache") / "english"
    unchecked = [
        (recipe, clip)
        for recipe, clip in product(recipes, catalog.clips.values())
        if recipe.traits.role == "words" and recipe.settings.get("language") == "en" and IMPORTED not in recipe.files
        if "media" in recipe.reads and clip.media and not (found_english / recipe.entry_key(clip.facets)).exists()
        if (entry := standing(store, recipe, clip).group) and "egocache" not in entry.attributes
    ]
    if not unchecked:
        return
    from egocache.pipeline.extraction.worker import Worker  # it imports torch

    worker = Worker(device)
    with progress("Checking the language", len(unchecked), "clips") as advance, suppress(WeightsUnavailable):
        for recipe, clip in unchecked:
            stage, data = worker.load([recipe])[0].stage, ClipData(store, recipe, clip, catalog.utterances[clip.id])
            with suppress(MediaError, OSError):
                if isinstance(stage, Transcript) and (language := stage.survey(data, lambda _: None)) != "en":
                    for each in reversed(in_order(store.recipes())):  # the transcript is last, in case this is cut off
                        is_affected = recipe.key in {part.key for part in each.lineage} and IMPORTED not in each.files
                        if is_affected and (path := entry_path(store, each, clip)).exists():
                            mark_damaged(store, path, clip.id, f"its speech was translated from '{language}'")
                else:
                    found_english.mkdir(parents=True, exist_ok=True)
                    (found_english / recipe.entry_key(clip.facets)).touch()
            advance(1)
