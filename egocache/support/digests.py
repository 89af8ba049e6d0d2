"""Content digests: 128-bit XXH3 in hex. Stored keys depend on these, so their results never change."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash
from platformdirs import user_cache_path

from egocache.support.files import write_atomically

_WORTH_REMEMBERING_BYTES = 10_000_000


def digest_json(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return xxhash.xxh3_128_hexdigest(text.encode())


def digest_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder, in a fixed order, without hidden ones such as `.DS_Store`."""
    return [Path(file.path) for file in _visible_entries(folder)]


def _visible_entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Several times as fast as `rglob`, which counts for Ego4D's folders of small files."""
    entries = []
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        entries = sorted((e for e in os.scandir(folder) if not e.name.startswith(".")), key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _visible_entries(entry.path)
        elif entry.is_file():
            yield entry


def digest_path(path: Path) -> str:
    """A file by its bytes; a folder by the names and bytes of the files in it."""
    if not path.is_dir():
        return digest_file(path)
    return digest_json({file.relative_to(path).as_posix(): digest_file(file) for file in visible_files(path)})


def stamp_of(path: Path) -> str:
    """Changes whenever a file, or a file in a folder, may have. It costs no reading."""
    files = _visible_entries(path) if path.is_dir() else [path]
    statuses = [(file.name, file.stat()) for file in files]
    return digest_json([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses])


def remembered_digest(path: Path) -> str:
    """Videos, weights and noise folders run to gigabytes, so they are read again only when they may have changed."""
    if path.is_file() and path.stat().st_size < _WORTH_REMEMBERING_BYTES:
        return digest_path(path)
    note = user_cache_path("egocache") / "digests" / digest_json([str(path.resolve()), stamp_of(path)])
    with suppress(OSError):
        return note.read_text()
    digest = digest_path(path)
    remember(note, digest.encode())
    return digest


def remember(note: Path, content: bytes) -> None:
    """Keep a result that only saves time, if the user's cache folder will take it."""
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, content)
