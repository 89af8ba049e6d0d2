"""Run frozen backbones over first-person video once; train Talking-to-Me heads from the cache."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from egocache.workflows import (
        dry_run,
        evaluate,
        extract,
        gc,
        ingest,
        open,
        status,
        submit,
        sweep,
        train_head,
        use,
        verify,
    )

__all__ = [
    "dry_run",
    "evaluate",
    "extract",
    "gc",
    "ingest",
    "open",
    "status",
    "submit",
    "sweep",
    "train_head",
    "use",
    "verify",
]


def __getattr__(name: str) -> object:
    """The API loads on first use, so that `egocache --help` waits for none of it."""
    if name not in __all__:
        raise AttributeError(f"module 'egocache' has no attribute '{name}'")
    return getattr(import_module("egocache.workflows"), name)
