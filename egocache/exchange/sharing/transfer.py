"""Copies what one cache lacks from another. Readers get the new catalog and recipes in one last step."""

import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.splits import clips_in
from egocache.cache_schema.store import Store, size_on_disk
from egocache.exchange.sharing.folder import SEALED_GROUP, Folder
from egocache.support.errors import DamagedError, InputError
from egocache.support.terminal import progress, some

_THREADS = 16


@dataclass(frozen=True)
class TransferReport:
    """The counts are of entries, and of clips' boxes."""

    source: str
    destination: str
    copied: int
    reused: int
    absent: int  # that the source has not extracted
    size_bytes: int
    recipes: list[str]
    not_current: list[str]  # current at the source, while the destination keeps another recipe of the stage

    def describe(self) -> str:
        lines = [
            f"Copied {self.copied:,} entries ({decimal(self.size_bytes)}) from {self.source} to {self.destination}, "
            f"which had {self.reused:,} already. Recipes: {', '.join(self.recipes) or 'none'}."
        ]
        if self.absent:
            lines.append(f"{self.absent:,} entries of these recipes have not been extracted at the source.")
        if self.not_current:
            lines.append(
                f"The destination keeps its own current recipes. --replace switches to {some(self.not_current)}."
            )
        return "\n".join(lines)


@contextmanager
def open_url(url: str, for_writing: bool) -> Iterator[Folder]:
    """The cache at a URL. A URL that is refused is not repeated, since it may hold a secret."""
    if re.fullmatch(r"file://(localhost)?/[^?#]*", url):
        yield Folder(Store(unquote(urlsplit(url).path)))
    elif re.fullmatch(r"(s3|gs)://[\w.-]+(/[^?#]*)?", url):
        from egocache.exchange.sharing.bucket import open_bucket

        with open_bucket(url.rstrip("/"), for_writing) as bucket:
            yield bucket
    else:
        raise InputError(
            "Give a URL of the form s3://BUCKET/PATH, gs://BUCKET/PATH or file:///PATH, with no password or query in "
            "it. Credentials come from the environment and your cloud's own files."
        )


def transfer(
    source: Folder, destination: Folder, stages: Sequence[str], splits: Sequence[str], replace: bool
) -> TransferReport:
    """Copy the catalog, and these stages' entries for these splits. No `stages` or no `splits` means all."""
    reader = Reader(source.store.root)
    if not (catalog := reader.stored_catalog).clips:
        raise InputError(f"{source.name} has no clips. If a push to it was interrupted, run that again.")
    # Without names it is every recipe, since runs may use any.
    recipes = in_order(
        map(reader.recipe, stages) if stages else map(source.store.read_recipe, source.store.recipe_paths())
    )
    wanted = _groups_of(catalog, recipes, splits)
    groups = [group for group in wanted if source.exists(group) or group.startswith("boxes/")]
    # Of several recipes of a stage, readers are to get the source's current one.
    keys = {r.stage: r.key for r in sorted(recipes, key=lambda r: r.key in reader.current.values())}

    store = destination.store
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
        absent=len(wanted) - len(groups),
        size_bytes=sum(sizes),
        recipes=[recipe.name for recipe in recipes],
        not_current=[r.name for r in recipes if keys[r.stage] == r.key != latest.current[r.stage]],
    )


def _groups_of(catalog: Catalog, recipes: list[Recipe], splits: Sequence[str]) -> list[str]:
    """Every clip's boxes, which belong to the catalog, and the entries of the clips in these splits."""
    facets = [catalog.clips[clip_id].facets for clip_id in clips_in(catalog, splits)]
    groups = {f"features/{r.stage}/{r.key}/{r.entry_key(each)}" for r in recipes for each in facets}
    groups |= {f"boxes/{c.annotations[kind]}" for c in catalog.clips.values() for kind in ("faces", "bodies")}
    groups.discard("boxes/")
    if not all(re.fullmatch(SEALED_GROUP, group) for group in groups):
        raise DamagedError("The catalog or a recipe has a name that cannot be a folder of a cache.")
    return sorted(groups)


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
    for clip_id in dropped:
        existing.remove(clip_id)
    for clip_id in incoming.clips.keys() - (shared - changed):  # an unchanged clip keeps its own path to its video
        existing.put(incoming.clips[clip_id], incoming.utterances[clip_id])
    existing.watched |= incoming.watched
    return existing


def _copy_all(source: Folder, destination: Folder, groups: list[str], workspace: Path) -> list[int]:
    """Returns the size in bytes of each group that had to be copied."""
    sizes: list[int] = []
    damage: list[str] = []

    def copy(group: str) -> None:
        target = workspace / uuid.uuid4().hex
        try:
            if not destination.is_sound(group, source.store.root / group):
                sizes.append(size_on_disk(source.fetch(group, target)))
                destination.add(group, target)
        except DamagedError as error:
            damage.append(f"{group} ({str(error).replace(f'{target}/', '')})")
        finally:
            shutil.rmtree(target, ignore_errors=True)

    with ThreadPoolExecutor(_THREADS) as pool, progress("Copying", len(groups), "entries") as advance:
        for _ in pool.map(copy, groups):  # on an error or Ctrl-C, `map` cancels those that have not begun
            advance(1)
    if damage:
        raise DamagedError(
            f"{source.name} is damaged, so readers of {destination.name} get no new clips or recipes: "
            f"{some(sorted(damage), shown=3)}. In a folder, run `egocache verify` and then `extract`. In a bucket, "
            "delete those entries and push again."
        )
    return sizes
