"""The folder that training writes to. It must be new, empty or training's own, and has one writer at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from filelock import Timeout

from egocache.heads.training.loop import Record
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
def writing_to(folder: Path, tensorboard: bool) -> Iterator[Callable[[list[Record]], None]]:
    """Locks the folder. Yields a function that takes the history so far, and draws it for TensorBoard if wanted."""
    if tensorboard and not find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard. Install it with: pip install 'egocache[tensorboard]'")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = file_lock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training into {folder}. Choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        remove_abandoned(folder)  # such as a checkpoint that a kill cut short
        yield partial(_draw, folder / "tensorboard") if tensorboard else lambda history: None


def _draw(folder: Path, history: list[Record]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, purge_step=1) as writer:  # these curves replace the shorter ones that were drawn before
        for step, record in enumerate(history, start=1):
            for name, value in record.items():
                if isinstance(value, int | float):
                    writer.add_scalar(name, value, step)
