"""Reading a cache. It needs no media, weights or network, takes no lock and writes nothing."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from egocache.cache_schema.annotations import Span, utterance_id
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import coverage, entry_path
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import Store
from egocache.cache_schema.views import Features, View
from egocache.support.errors import DamagedError, InputError, NotExtractedError
from egocache.support.settings import as_options, command, parse_assignments
from egocache.support.terminal import some

if TYPE_CHECKING:
    import pandas as pd

    from egocache.cache_schema.dataset import UtteranceDataset


class Cache:
    """A view of a cache as it was when opened. Later ingests and choices of recipe do not change it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.store = Store(path)
        state = self.store.state()
        self.current = state.current
        self.catalog = Catalog.read(self.store, state.catalog)
        self._recipes: dict[str, Recipe] = {}
        self._clips: dict[str, Clip] = {}
        self._entries: dict[tuple[str, str], Entry] = {}

    def __repr__(self) -> str:
        return f"<Cache {self.store.root}: {len(self.catalog.clips)} clips, stages {self.stages}>"

    @property
    def stages(self) -> list[str]:
        return sorted(self.current)

    @cached_property
    def utterances(self) -> "pd.DataFrame":
        """One row per utterance. `label` is missing on those that are context only."""
        import pandas as pd  # slow to import, and most commands do without it

        rows = [
            (
                utterance_id(clip.id, span),
                *(clip.id, span.speaker, span.start_ms / 1000, span.end_ms / 1000, label, clip.split),
                *(clip.group, text, span.speaker == clip.wearer),
            )
            for clip in self.catalog.clips.values()
            for span, text, label in self.catalog.utterances[clip.id]
        ]
        names = ["id", "clip", "speaker", "start", "end", "label", "split", "group", "text", "by_wearer"]
        return pd.DataFrame(rows, columns=names).astype({"label": "Int8"})

    def read(self, stage: str, utterance_id: str, view: View | None = None) -> Features:
        """`stage` is a name, for its current recipe, or `name@key` or `name@setting=value` for a particular one."""
        if utterance_id not in self._spans:
            raise InputError(f"{self.store.root} has no utterance '{utterance_id}'. See `cache.utterances.id`.")
        recipe, (clip_id, span) = self.recipe(stage), self._spans[utterance_id]
        return view.read(self.entry(recipe, clip_id), span) if view else self.features(recipe, clip_id, span)

    def dataset(
        self,
        stages: Sequence[str],
        split: str | None = None,
        *,
        view: View | Mapping[str, View] | None = None,
        turns: int = 0,
        labelled: bool = True,
        unknown_speakers: bool = False,
        skip_incomplete: bool = False,
    ) -> "UtteranceDataset":
        """A torch Dataset of the utterances that others than the wearer speak, with a `collate` function.

        Args:
            stages: what to read, named as in `read`.
            split: None means every split.
            view: how to read them: one for all, or one for each of some stages.
            turns: add a stream of this name, with up to this many of the latest utterances' times and speakers.
            labelled: only utterances that have a label.
            unknown_speakers: keep speaker "-1", who never has a face and is nearly always negative.
            skip_incomplete: leave out clips whose features are absent, stale or failed, instead of raising.
        """
        from egocache.cache_schema.dataset import UtteranceDataset, select  # imports torch

        names = [stages] if isinstance(stages, str) else stages
        examples = select(self, split, labelled=labelled, unknown_speakers=unknown_speakers)
        views = dict.fromkeys(names, view) if isinstance(view, View) else view or {}
        for name in views.keys() - set(names):
            raise InputError(f"There is a view for '{name}', which is not among the stages: {', '.join(names)}.")
        recipes = {name: self.recipe(name) for name in names}
        return UtteranceDataset(self, recipes, examples, skip_incomplete, views=views, turns=turns)

    def recipe(self, name: str) -> Recipe:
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
            self._recipes[name] = self.store.read_recipe(matches[0])
        return self._recipes[name]

    def _recipe_with(self, stage: str, settings: Mapping[str, object]) -> Recipe:
        """Of the recipes with these settings, the one that differs least from the current one."""
        matches = [recipe for recipe in self.store.recipes(stage) if recipe.has_settings(settings)]
        options = as_options({key if "." in key else f"{stage}.{key}": value for key, value in settings.items()})
        wanted = " and ".join(options[1::2])
        if not matches:
            mend = self.extract_command([stage], *options)
            raise NotExtractedError(f"{self.store.root} has no '{stage}' features with {wanted}. Run: {mend}")
        distances = [len(recipe.changes_from(self.recipe(stage))) for recipe in matches]
        nearest = [recipe for recipe, distance in zip(matches, distances, strict=True) if distance == min(distances)]
        if len(nearest) > 1:
            raise InputError(f"Several recipes have {wanted}. Name one: {', '.join(r.name for r in nearest)}.")
        return nearest[0]

    def clip(self, clip_id: str) -> Clip:
        """A clip, with the digest of its media as it is now if the file is within reach."""
        if clip_id not in self._clips:
            self._clips[clip_id] = self.catalog.clips[clip_id].refreshed()
        return self._clips[clip_id]

    def gaps(self, recipe: Recipe, clip_ids: Iterable[str]) -> dict[str, str]:
        """The clips whose entry cannot be read, each with the reason."""
        standings = coverage(self.store, recipe, map(self.clip, clip_ids))
        return {clip: f"{found.condition}: {found.reason}" for clip, found in standings.items() if not found.group}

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
        entry = self.entry(recipe, clip_id)
        steps = entry.read(entry.rows_of(span))
        extras = dict(steps.columns)
        return Features(extras.pop("values"), steps.time_s, steps.present, extras)

    @cached_property
    def _spans(self) -> dict[str, tuple[str, Span]]:
        return {
            utterance_id(clip, utterance.span): (clip, utterance.span)
            for clip, utterances in self.catalog.utterances.items()
            for utterance in utterances
        }


def describe_gaps(recipe: Recipe, gaps: Mapping[str, str]) -> str:
    clips = some([f"{clip} ({reason})" for clip, reason in gaps.items()], shown=3)
    return f"'{recipe.stage}' is not ready for {'clip' if len(gaps) == 1 else 'clips'} {clips}."
