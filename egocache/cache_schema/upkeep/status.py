"""What a cache holds: for each recipe, its coverage and size, and why any clip is not ready."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.coverage import Condition, coverage
from egocache.cache_schema.recipe import Recipe
from egocache.support.settings import command
from egocache.support.terminal import log, some, table


@dataclass(frozen=True)
class Problem:
    clip: str
    condition: Condition
    reason: str


@dataclass(frozen=True)
class RecipeStatus:
    stage: str
    recipe: str
    current: bool  # what a reader gets by the stage's name
    settings: dict[str, Any]
    changes: list[str]  # from this recipe to the current one
    ready: int  # clips
    size_bytes: int
    present_share: float | None  # of the steps; the rest are masked
    problems: list[Problem]
    warnings: list[str]

    def remarks(self) -> list[str]:
        if not self.current:
            return [f"{self.recipe} is not current. {'; '.join(self.changes)}"]
        clips: dict[str, list[str]] = {}
        for problem in self.problems:
            clips.setdefault(f"{problem.reason} ({problem.condition})", []).append(problem.clip)
        problems = [f"{self.stage}, clip {some(names)}: {reason}" for reason, names in clips.items()]
        return problems + [f"{self.stage}, {warning}" for warning in self.warnings]


@dataclass(frozen=True)
class Status:
    cache: str
    clips: int
    utterances: int
    labelled: dict[str, int]  # by split
    recipes: list[RecipeStatus]

    def describe(self) -> str:
        dataset = f"{self.cache}: {describe_dataset(self.clips, self.utterances, self.labelled)}"
        if not self.recipes:
            return f"{dataset}\nNo features yet. See: egocache extract --help"
        rows = [
            (
                ("* " if r.current else "  ") + r.recipe,
                f"{r.ready:,}/{r.ready + len(r.problems):,}",
                decimal(r.size_bytes),
                "" if r.present_share is None else f"{1 - r.present_share:.0%}",
                " ".join(f"{key}={value}" for key, value in r.settings.items()),
            )
            for r in self.recipes
        ]
        lines = [
            dataset,
            table(("Recipe", "Clips", "Size", "Masked", "Settings"), rows),
            "* is what readers get. To choose another: egocache use STAGE@KEY",
            *(remark for recipe in self.recipes for remark in recipe.remarks()),
        ]
        return "\n".join(lines)


def describe_dataset(clips: int, utterances: int, labelled: dict[str, int]) -> str:
    splits = ", ".join(f"{count:,} {split or 'in no split'}" for split, count in sorted(labelled.items()))
    return f"{clips:,} clips and {utterances:,} utterances (labelled: {splits or 'none'})"


def status(cache: Cache) -> Status:
    catalog = cache.stored_catalog
    labelled = Counter(
        clip.split for clip in catalog.clips.values() for u in catalog.utterances[clip.id] if u.label is not None
    )
    readable = cache.store.recipes()
    if len(readable) < len(cache.store.recipe_paths()):
        log.warning("A damaged recipe is left out. See: %s", command("verify", "--cache", cache.store.root))
    current = {recipe.stage: recipe for recipe in readable if cache.current.get(recipe.stage) == recipe.key}
    recipes = [_status_of(cache, recipe, current.get(recipe.stage, recipe)) for recipe in readable]
    return Status(
        cache=str(cache.store.root),
        clips=len(catalog.clips),
        utterances=sum(map(len, catalog.utterances.values())),
        labelled=dict(labelled),
        recipes=sorted(recipes, key=lambda recipe: (recipe.stage, not recipe.current)),
    )


def _status_of(cache: Cache, recipe: Recipe, current: Recipe) -> RecipeStatus:
    standings = coverage(cache.store, recipe, map(cache.clip, cache.stored_catalog.clips))
    if recipe.is_detection:  # it runs only where annotations are lacking
        standings = {
            clip: found for clip, found in standings.items() if found.group or cache.clip(clip).awaits_detection
        }
    elif recipe.traits.role == "training noise":  # only the train split needs it
        standings = {
            clip: found for clip, found in standings.items() if found.group or cache.clip(clip).split == "train"
        }
    ready = {clip: found.group for clip, found in standings.items() if found.group}
    steps, present = (sum(group.attributes[name] for group in ready.values()) for name in ("steps", "present_steps"))
    return RecipeStatus(
        stage=recipe.stage,
        recipe=recipe.name,
        current=cache.current.get(recipe.stage) == recipe.key,
        settings=recipe.locations | recipe.settings,
        changes=current.changes_from(recipe),
        ready=len(ready),
        size_bytes=sum({group.path: group.size_bytes for group in ready.values()}.values()),
        present_share=present / steps if steps else None,
        problems=[Problem(clip, s.condition, s.reason) for clip, s in standings.items() if not s.group],
        warnings=[f"clip {clip}: {text}" for clip, group in ready.items() for text in group.attributes["warnings"]],
    )
