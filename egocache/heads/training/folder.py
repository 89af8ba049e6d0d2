"""The folder that training writes to. It must be new, empty or training's own, and has one writer at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from egocache.support.errors import InputError
from egocache.support.files import remove_abandoned
from egocache.support.locks import file_lock


def checked_folder(out: str | os.PathLike[str], marker: str, kind: str) -> Path:
    """Refuses a folder that holds anything but an earlier attempt, which the file named `marker` identifies."""
    if "://" in str(out):
        raise InputError(f"--out {out} is an address. Name a local folder.")
    folder = Path(out).expanduser()
    is_in_use = folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*"))
    if is_in_use and not (folder / marker).is_file():
        raise InputError(f"{folder} exists and is not {kind}. Choose a new or empty folder for --out.")
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = file_lock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training into {folder}. Choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        remove_abandoned(folder)  # such as a checkpoint that a kill cut short
        yield
