"""Finds a cache's recipes and entries, and says why one cannot be read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import coverage, entry_path, why_outdated
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import Store
from egocache.cache_schema.views import Features, View
from egocache.cache_schema.watching import ChangedFile, ingest_command
from egocache.support.errors import DamagedError, InputError, NotExtractedError
from egocache.support.registry import CODE
from egocache.support.settings import as_options, command, parse_assignments
from egocache.support.terminal import log, some


class Reader:
    """Access by recipe and clip. `Cache` adds what users call: the table of utterances, `read` and `dataset`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.store = Store(path)
        state = self.store.state()
        self.current = state.current
        self.stored_catalog = Catalog.read(self.store, state.catalog)  # even if the annotation files have changed
        self.watched = dict(self.stored_catalog.watched)
        self.catalog_key = state.catalog
        self._recipes: dict[str, Recipe] = {}
        self._clips: dict[str, Clip] = {}
        self._entries: dict[tuple[str, str], Entry] = {}

    def __repr__(self) -> str:
        return f"<Cache {self.store.root}: {len(self.stored_catalog.clips)} clips, stages {self.stages}>"

    @cached_property
    def catalog(self) -> Catalog:
        """The clips and utterances, unless an annotation file has changed since they were ingested."""
        self.refuse_changed_files()
        return self.stored_catalog

    def changed_files(self) -> list[ChangedFile]:
        """The annotation files within reach that have changed, appeared or gone since they were ingested."""
        return [change for watched in self.watched.values() for change in watched.changes()]

    def refuse_changed_files(self) -> None:
        if changes := self.changed_files():
            is_outdated = self.store.state().catalog != self.catalog_key
            advice = "Open the cache again." if is_outdated else f"Run: {ingest_command(changes, self.store.root)}"
            files = some([f"{change.path} has {change.change}" for change in changes], shown=3)
            raise InputError(f"The annotations in {self.store.root} are out of date: {files}. {advice}")

    @property
    def stages(self) -> list[str]:
        return sorted(self.current)

    def recipe(self, name: str) -> Recipe:
        """The recipe that `stage`, `stage@key` or `stage@setting=value` names."""
        stage, _, prefix = name.partition("@")
        if name not in self._recipes and "=" in prefix:
            self._recipes[name] = self._recipe_with(stage, parse_assignments(prefix.split(",")))
        elif name not in self._recipes:
            paths = self.store.recipe_paths(stage)
            matches = [path for path in paths if path.name.startswith(prefix or self.current.get(stage, "-"))]
            if prefix and len(matches) != 1:
                known = ", ".join(f"{stage}@{path.name[:8]}" for path in paths) or "none"
                raise InputError(f"{name} does not pick one recipe in {self.store.root}. It has: {known}.")
            if not matches:
                raise NotExtractedError(
                    f"{self.store.root} has no '{stage}' features (it has: {', '.join(self.stages) or 'none'}). "
                    f"Run: {self.extract_command([stage])}"
                )
            recipe = self.store.read_recipe(matches[0])
            if not prefix and (advice := self.advice_if_outdated(recipe)):
                raise NotExtractedError(advice)
            self._recipes[name] = recipe
        return self._recipes[name]

    def advice_if_outdated(self, recipe: Recipe) -> str:
        """Why the stage would give other features today, and the command that computes them. Empty if it would not."""
        if not (reason := why_outdated(self.store, recipe)):
            return ""
        own = [each for each in recipe.lineage if CODE in each.files or each is recipe]
        values = {f"{r.stage}.{key}": v for r in own for key, v in (r.locations | r.settings).items() if key != CODE}
        extract = self.extract_command((r.locations.get(CODE, r.stage) for r in own), *as_options(values))
        return f"'{recipe.stage}' is out of date: {reason}. Run: {extract}\nOr name the old features: {recipe.name}"

    def _recipe_with(self, stage: str, settings: Mapping[str, object]) -> Recipe:
        """Of the recipes with these settings, the one that differs least from the current one."""
        matches = [recipe for recipe in self.store.recipes(stage) if recipe.has_settings(settings)]
        options = as_options({key if "." in key else f"{stage}.{key}": value for key, value in settings.items()})
        wanted = " and ".join(options[1::2])
        if not matches:
            extract = self.extract_command([stage], *options)
            raise NotExtractedError(f"{self.store.root} has no '{stage}' features with {wanted}. Run: {extract}")
        distances = [len(recipe.changes_from(self.recipe(stage))) for recipe in matches]
        nearest = [recipe for recipe, distance in zip(matches, distances, strict=True) if distance == min(distances)]
        if len(nearest) > 1:
            raise InputError(f"Several recipes have {wanted}. Name one: {', '.join(r.name for r in nearest)}.")
        return nearest[0]

    def clip(self, clip_id: str) -> Clip:
        """A clip, with the digest of its media as it is now if the file is within reach."""
        if clip_id not in self._clips:
            self._clips[clip_id] = self.stored_catalog.clips[clip_id].refreshed()
        return self._clips[clip_id]

    def gaps(self, recipe: Recipe, clip_ids: Iterable[str]) -> dict[str, str]:
        """The clips whose entry cannot be read, each with the reason."""
        standings = coverage(self.store, recipe, map(self.clip, clip_ids))
        return {clip: f"{found.condition}: {found.reason}" for clip, found in standings.items() if not found.group}

    def complete_clips(
        self, recipes: Iterable[Recipe], clip_ids: Sequence[str], skip_incomplete: bool, fix: str | None = None
    ) -> list[str]:
        """The clips that have every recipe's entry. Any other is an error, unless `skip_incomplete` leaves some.

        `fix` is the command that the error suggests, in place of a plain `extract`.
        """
        gaps = [(recipe, found) for recipe in recipes if (found := self.gaps(recipe, clip_ids))]
        incomplete = {clip for _, found in gaps for clip in found}
        complete = [clip for clip in clip_ids if clip not in incomplete]
        if incomplete and not (skip_incomplete and complete):
            lines = [" ".join(describe_gaps(recipe, found) for recipe, found in gaps)]
            lines.append(f"Run: {fix or self.extract_command(recipe.name for recipe, _ in gaps)}")
            if complete:
                lines.append("Or leave those clips out with --skip-incomplete.")
            raise NotExtractedError("\n".join(lines))
        if incomplete:
            log.warning("Leaving out clips with incomplete features: %s", some(sorted(incomplete)))
        return complete

    def extract_command(self, stages: Iterable[str], *options: str) -> str:
        names = [word for stage in stages for word in ("--stage", stage)]
        return command("extract", *names, *options, "--cache", self.store.root)

    def entry(self, recipe: Recipe, clip_id: str) -> Entry:
        if (recipe.key, clip_id) not in self._entries:
            path = entry_path(self.store, recipe, self.clip(clip_id))
            if not path.exists():
                gaps = describe_gaps(recipe, self.gaps(recipe, [clip_id]))
                raise NotExtractedError(f"{gaps} Run: {self.extract_command([recipe.name])}")
            try:
                if (failure := self.store.failure(path.name)) and failure.damaged:
                    raise DamagedError(failure.cause)
                self._entries[recipe.key, clip_id] = Entry(path, recipe)
            except DamagedError as error:
                raise DamagedError(
                    f"{recipe.stage} of clip {clip_id} is damaged: {error}. Run "
                    f"{command('verify', '--cache', self.store.root)}, then {self.extract_command([recipe.name])}"
                ) from None
        return self._entries[recipe.key, clip_id]

    def features(self, recipe: Recipe, clip_id: str, span: Span) -> Features:
        """An utterance's own steps, with every column."""
        extras = tuple(name for name in recipe.columns if name != "values")
        return View(extras=extras).read(self.entry(recipe, clip_id), span)


def describe_gaps(recipe: Recipe, gaps: Mapping[str, str]) -> str:
    clips = some([f"{clip} ({reason})" for clip, reason in gaps.items()], shown=3)
    return f"'{recipe.stage}' is not ready for {'clip' if len(gaps) == 1 else 'clips'} {clips}."
