"""Run frozen backbones over first-person video once; train Talking-to-Me heads from the cache."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from egocache.api import *  # noqa: F403

# By default torch's idle threads spin 30 times as long, on cores that decoding needs. It reads this when imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def __getattr__(name: str) -> object:
    """The API loads on first use, so that `egocache --help` waits for none of it."""
    if name == "__all__" or (not name.startswith("_") and name in __dir__()):
        return getattr(import_module("egocache.api"), name)
    raise AttributeError(f"module 'egocache' has no attribute '{name}'")


def __dir__() -> list[str]:
    return import_module("egocache.api").__all__
