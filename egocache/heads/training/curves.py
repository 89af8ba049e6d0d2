"""Learning curves for TensorBoard, which is an optional extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from egocache.heads.training.checkpoint import Record
from egocache.support.errors import InputError


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard. Install it with: pip install 'egocache[tensorboard]'")


@contextmanager
def curves(folder: Path, is_wanted: bool) -> Iterator[Callable[[list[Record]], None]]:
    """Yields a function that takes the history so far, and writes what is new in it to `folder/tensorboard`."""
    if not is_wanted:
        yield lambda history: None
        return
    from torch.utils.tensorboard import SummaryWriter

    written = 0

    def write(history: list[Record]) -> None:
        nonlocal written
        for step, record in enumerate(history[written:], start=written + 1):
            for name, value in record.items():
                if value is not None:
                    writer.add_scalar(name, value, step)
        written = len(history)
        writer.flush()

    with SummaryWriter(folder / "tensorboard", purge_step=1) as writer:  # these curves replace an earlier attempt's
        yield write
