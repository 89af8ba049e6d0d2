"""What a cache holds: for each recipe, its coverage and size, and why any clip is not ready."""

from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from egocache.cache_schema.coverage import Condition, coverage
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import subgroups
from egocache.cache_schema.upkeep.garbage import predictions_root
from egocache.cache_schema.watching import ChangedFile, ingest_command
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
    outdated: str  # if readers refuse the whole recipe: why, and what to run

    def row(self) -> tuple[str, ...]:
        name, clips = ("* " if self.current else "  ") + self.recipe, self.ready + len(self.problems)
        masked = "" if self.present_share is None else f"{1 - self.present_share:.0%}"
        settings = " ".join(f"{key}={value}" for key, value in self.settings.items())
        return name, f"{self.ready:,}/{clips:,}", decimal(self.size_bytes), masked, settings

    def remarks(self) -> list[str]:
        if not self.current:
            return [f"{self.recipe} is not current. {'; '.join(self.changes)}"]
        clips: dict[str, list[str]] = {}
        for problem in self.problems:
            clips.setdefault(f"{problem.reason} ({problem.condition})", []).append(problem.clip)
        problems = [f"{self.stage}, clip {some(names)}: {reason}" for reason, names in clips.items()]
        return [*self.outdated.splitlines(), *problems, *(f"{self.stage}, {warning}" for warning in self.warnings)]


@dataclass(frozen=True)
class Status:
    cache: str
    clips: int
    utterances: int
    labelled: dict[str, int]  # by split
    recipes: list[RecipeStatus]
    notices: list[str]  # such as that the data is synthetic
    changed_files: list[ChangedFile]  # annotation files that differ from what was ingested
    predicted_videos: int  # how many caches `predict` keeps for this user

    def describe(self) -> str:
        lines = [f"{self.cache}: {describe_dataset(self.clips, self.utterances, self.labelled)}", *self.notices]
        if self.recipes:
            lines.append(table(("Recipe", "Clips", "Size", "Masked", "Settings"), [r.row() for r in self.recipes]))
            lines.append("* is what readers get. To choose another: egocache use STAGE@KEY")
            lines += [remark for recipe in self.recipes for remark in recipe.remarks()]
        else:
            lines.append("No features yet. See: egocache extract --help")
        if self.changed_files:
            lines += [f"Out of date: {change.path} has {change.change}." for change in self.changed_files]
            lines.append(f"To take that in, run: {ingest_command(self.changed_files, self.cache)}")
        if self.predicted_videos:
            lines.append(f"`predict` keeps {self.predicted_videos:,} caches too. See: egocache status --predictions")
        return "\n".join(lines)


def describe_dataset(clips: int, utterances: int, labelled: dict[str, int]) -> str:
    splits = ", ".join(f"{count:,} {split or 'in no split'}" for split, count in sorted(labelled.items()))
    return f"{clips:,} clips and {utterances:,} utterances (labelled: {splits or 'none'})"


def status(cache: Reader) -> Status:
    catalog = cache.stored_catalog
    readable = cache.store.recipes()
    if len(readable) < len(cache.store.recipe_paths()):
        log.warning("A damaged recipe is left out. See: %s", command("verify", "--cache", cache.store.root))
    current = {recipe.stage: recipe for recipe in readable if cache.current.get(recipe.stage) == recipe.key}
    recipes = [_recipe_status(cache, recipe, current.get(recipe.stage, recipe)) for recipe in readable]
    return Status(
        cache=str(cache.store.root),
        clips=len(catalog.clips),
        utterances=sum(map(len, catalog.utterances.values())),
        labelled=catalog.label_counts(catalog.clips),
        recipes=sorted(recipes, key=lambda recipe: (recipe.stage, not recipe.current)),
        notices=catalog.notices,
        changed_files=cache.changed_files(),
        predicted_videos=len(subgroups(predictions_root())),
    )


def _recipe_status(cache: Reader, recipe: Recipe, current: Recipe) -> RecipeStatus:
    standings = coverage(cache.store, recipe, map(cache.clip, cache.stored_catalog.clips))
    for clip in map(cache.clip, list(standings)):
        # Detection runs only where annotations are lacking, and only the train split needs training noise.
        is_needed = {"detection": clip.awaits_detection, "training noise": clip.split == "train"}
        if not (standings[clip.id].group or is_needed.get(str(recipe.traits.role), True)):
            del standings[clip.id]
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
        outdated=cache.advice_if_outdated(recipe),
    )
