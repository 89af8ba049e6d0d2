"""Users' head and stage files, which a run keeps so that it works after a move, and runs only if they are trusted."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from egocache.cache_schema.recipe import Recipe
from egocache.heads.head import HEADS
from egocache.support.digests import digest_file, digest_json
from egocache.support.errors import InputError
from egocache.support.files import write_atomically
from egocache.support.registry import CODE, neighbours_of
from egocache.support.terminal import log, some
from egocache.support.trust import is_trusted

HEAD_FOLDER = "code/head"


def head_files(head: str) -> list[Path]:
    """A head's own file, and then the other files outside egocache that it is made of. None for a built-in head."""
    return list(HEADS.outside_code(HEADS.find(head)).values())


def digest_of_head(head: str) -> str:
    files = head_files(head)
    return digest_json([digest_file(path) for path in files]) if files else ""


def stage_files(recipe: Recipe) -> list[Path]:
    """A user's stage file and the modules beside it that it imports, if they are still as they were at extraction."""
    main = Path(recipe.locations[CODE])
    files = [main, *neighbours_of(main).values()] if main.is_file() and digest_file(main) == recipe.files[CODE] else []
    if files and all(digest_file(path) in recipe.files.values() for path in files):
        return files
    log.warning("%s has moved or changed since %s was extracted, so the run cannot keep that code.", main, recipe.name)
    return []


def keep(files: list[Path], folder: Path) -> None:
    """Copies the first file, and those of the rest that lie beside it. Installed packages are not copied."""
    for path in files:
        if path.is_relative_to(files[0].parent) and not (copy := folder / path.relative_to(files[0].parent)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, path.read_bytes())


def runnable(run: Path, folder: str, original: Path, trust_code: bool) -> Path:
    """A file that has the code which the run was made with, and that may be imported.

    Args:
        folder: where in the run the copy is kept. A run that has none may have the file anywhere inside it.
        original: where the file was at training. A run can claim any place, so that alone proves nothing.
    """
    copies = [run / folder / original.name, *sorted(run.rglob("*.py"))]
    copy = next((path for path in copies if path.name == original.name and path.is_file()), None)
    if copy is None and not original.is_file():
        raise InputError(
            f"{run} needs {original}, which is no longer there. Copy that file, with the modules that it imports, "
            f"into {run / folder}, and repeat the command with --trust-code."
        )
    files = [copy, *sorted(set(copy.parent.rglob("*.py")) - {copy})] if copy else [original]
    contents = {path.relative_to(files[0].parent): path.read_bytes() for path in files}
    is_in_place = _is_users_own(original, run) and all(
        (path := original.parent / name).is_file() and path.read_bytes() == each for name, each in contents.items()
    )
    if not (trust_code or (copy and is_trusted(files)) or (is_in_place and not (run / folder).exists())):
        raise InputError(
            f"{run} needs code that you have not run before: {some(list(map(str, files)))}. It can do anything that "
            "you can. Read it, and if you trust it, repeat the command with --trust-code."
        )
    if is_in_place or not copy:
        return original  # it may read other files that lie beside it
    # Only the files that were checked are imported: compiled modules in the run's folder could hold anything.
    private = user_cache_path("egocache") / "code" / digest_json([[str(n), c.hex()] for n, c in contents.items()])
    keep(files, private)
    return private / original.name


def _is_users_own(file: Path, run: Path) -> bool:
    """Whether it belongs to this user, and did not arrive inside the run."""
    # A relative path, or one through /proc/self/cwd, could reach a file that was unpacked together with the run.
    is_fixed = file.is_absolute() and {"proc", "fd"}.isdisjoint(file.parts)
    is_outside = file.is_file() and not file.resolve().is_relative_to(run.resolve())
    return is_fixed and is_outside and file.stat().st_uid == os.getuid()
