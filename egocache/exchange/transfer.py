"""Copies what one cache lacks from another. Readers get the new catalog and recipes in one last step.

A sealed group (a catalog, boxes or an entry) is named by its path within the cache, and is copied whole or not at all.
"""

import re
import shutil
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog, clips_in
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import in_order
from egocache.cache_schema.sealed import METADATA, SealedGroup, read_attributes
from egocache.cache_schema.store import Store, size_on_disk
from egocache.support.errors import DamagedError, InputError
from egocache.support.files import sync
from egocache.support.terminal import progress, some

THREADS = 16
# Names at the source may come from anyone. Only those of these shapes are ever used as local paths.
RECIPE = r"features/\w[\w. -]*/[0-9a-f]{32}"
_GROUP_FILE = re.compile(rf"(catalogs|boxes|{RECIPE})/[0-9a-f]{{32}}/(\w+/)?(zarr\.json|c(\.0)+)")


@dataclass(frozen=True)
class TransferReport:
    """The counts are of entries, and of clips' boxes."""

    source: str
    destination: str
    copied: int
    reused: int
    size_bytes: int
    recipes: list[str]
    not_current: list[str]  # current at the source, while the destination keeps another recipe of the stage

    def describe(self) -> str:
        text = (
            f"Copied {self.copied:,} entries ({decimal(self.size_bytes)}) from {self.source} to {self.destination}, "
            f"which had {self.reused:,} already. Recipes: {', '.join(self.recipes) or 'none'}."
        )
        if self.not_current:
            text += f"\nThe destination keeps its own current recipes. --replace switches to {some(self.not_current)}."
        return text


class Folder:
    """One end of a copy: a cache on a file system, which others may be reading and writing meanwhile."""

    def __init__(self, store: Store) -> None:
        self.store, self.name = store, str(store.root)

    def exists(self, group: str) -> bool:
        return (self.store.root / group).exists()

    def is_sound(self, group: str) -> bool:
        """Whether the group is here and need not be copied. Like `status`, this compares sizes, not checksums."""
        try:
            SealedGroup(self.store.root / group).check_sizes()
        except DamagedError:
            return False
        return not self._is_marked_damaged(group)

    def fetch(self, group: str, target: Path) -> None:
        """Make a verified copy of the group at `target`."""
        if self._is_marked_damaged(group):
            raise DamagedError("`verify` found it damaged")

        def fetch_file(name: str) -> None:
            if not _GROUP_FILE.fullmatch(f"{group}/{name}"):
                raise DamagedError(f"it has a name that egocache never writes: {name!r}")
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # the check at the end names it
                self.download(f"{group}/{name}", target / name)

        fetch_file(METADATA)
        for name in read_attributes(target).get("files", ()):
            fetch_file(name)
        SealedGroup.checked(target)

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self.store.root / name, target)

    def add(self, group: str, copy: Path) -> None:
        """Take in a group from a folder in this store's workspace."""
        for path in [*copy.rglob("*"), copy]:
            sync(path)
        self.store.commit(copy, self.store.root / group, replace=not self.is_sound(group))
        self.store.clear_failure(Path(group).name)

    def publish(self) -> None:
        """Let readers see what was written to `store`. Here they already do."""

    def _is_marked_damaged(self, group: str) -> bool:
        failure = self.store.failure(Path(group).name)
        return failure is not None and failure.damaged


def transfer(
    source: Folder, destination: Folder, stages: Sequence[str], splits: Sequence[str], replace: bool
) -> TransferReport:
    """Copy the catalog, and these stages' entries for these splits. No `stages` or no `splits` means all."""
    reader, store = Reader(source.store.root), destination.store
    if not (catalog := reader.stored_catalog).clips:
        raise InputError(f"{source.name} has no clips. If a push to it was interrupted, run that again.")
    every_recipe = map(source.store.read_recipe, source.store.recipe_paths())  # since runs may use any
    recipes = in_order(map(reader.recipe, stages) if stages else every_recipe)
    facets = [catalog.clips[clip_id].facets for clip_id in clips_in(catalog, splits)]
    entries = {f"features/{r.stage}/{r.key}/{r.entry_key(each)}" for r in recipes for each in facets}
    boxes = {clip.annotations[kind] for clip in catalog.clips.values() for kind in ("faces", "bodies")} - {""}
    groups = sorted(filter(source.exists, entries)) + [f"boxes/{digest}" for digest in boxes]
    if not all(_GROUP_FILE.fullmatch(f"{group}/{METADATA}") for group in [*entries, *groups]):
        raise DamagedError(f"The catalog or a recipe of {source.name} has a name that cannot be a folder of a cache.")
    # Of several recipes of a stage, readers are to get the source's current one.
    keys = {r.stage: r.key for r in sorted(recipes, key=lambda r: r.key in reader.current.values())}

    store.create()
    _merge(Catalog.read(store, store.state().catalog), catalog, destination.name, replace)  # refuses before any work
    with store.workspace() as workspace:
        known = {recipe.key for recipe in store.recipes()}
        for recipe in recipes:
            if recipe.key not in known:
                store.add_recipe(recipe)
        sizes = _copy_all(source, destination, groups, workspace)
        with store.changing_state() as latest:
            merged = _merge(Catalog.read(store, latest.catalog), catalog, destination.name, replace)
            latest.catalog = merged.write(store, workspace)
            latest.current = latest.current | keys if replace else keys | latest.current
    destination.publish()
    return TransferReport(
        source=source.name,
        destination=destination.name,
        copied=len(sizes),
        reused=len(groups) - len(sizes),
        size_bytes=sum(sizes),
        recipes=[recipe.name for recipe in recipes],
        not_current=[r.name for r in recipes if keys[r.stage] == r.key != latest.current[r.stage]],
    )


def _merge(existing: Catalog, incoming: Catalog, name: str, replace: bool) -> Catalog:
    """Adds the incoming clips to `existing`, and returns it. Where the two disagree, the user must decide."""

    def content(catalog: Catalog, clip_id: str) -> object:
        clip = catalog.clips[clip_id]
        return clip.facets, clip.split, clip.group, catalog.utterances[clip_id]

    shared = existing.clips.keys() & incoming.clips.keys()
    changed = {clip for clip in shared if content(existing, clip) != content(incoming, clip)}
    datasets = {existing.clips[clip].source for clip in shared}
    dropped = {clip.id for clip in existing.clips.values() if clip.source in datasets} - shared
    if (changed or dropped) and not replace:
        clips = [f"{clip} ({'differs' if clip in changed else 'only there'})" for clip in sorted(changed | dropped)]
        raise InputError(
            f"{name} has another version of this dataset, in clips {some(clips)}. Copy to a new place, or pass "
            "--replace to give it the source's clips and labels. Its features are kept either way."
        )
    existing.remove(*dropped)
    for clip_id in incoming.clips.keys() - (shared - changed):  # an unchanged clip keeps its own path to its video
        existing.put(incoming.clips[clip_id], incoming.utterances[clip_id])
    existing.watched |= incoming.watched
    return existing


def _copy_all(source: Folder, destination: Folder, groups: list[str], workspace: Path) -> list[int]:
    """Returns the size in bytes of each group that had to be copied."""
    sizes, damage = [], []

    def copy(group: str) -> None:
        target = workspace / uuid.uuid4().hex
        try:
            if not destination.is_sound(group):
                source.fetch(group, target)
                sizes.append(size_on_disk(target))
                destination.add(group, target)
        except DamagedError as error:
            damage.append(f"{group} ({str(error).replace(f'{target}/', '')})")
        shutil.rmtree(target, ignore_errors=True)

    with ThreadPoolExecutor(THREADS) as pool, progress("Copying", len(groups), "entries") as advance:
        for _ in pool.map(copy, groups):  # on an error or Ctrl-C, `map` cancels those that have not begun
            advance(1)
    if damage:
        raise DamagedError(
            f"{source.name} is damaged, so readers of {destination.name} get no new clips or recipes: "
            f"{some(sorted(damage), shown=3)}. In a folder, run `egocache verify` and then `extract`. In a bucket, "
            "delete those entries and push again."
        )
    return sizes
