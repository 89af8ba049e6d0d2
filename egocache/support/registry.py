"""Finds a stage or a head by name. Each is one file, built in or the user's own, imported on demand."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

from egocache.support.digests import digest_file
from egocache.support.errors import InputError
from egocache.support.settings import suggest

Plugin = TypeVar("Plugin")


def is_file_reference(reference: str) -> bool:
    return reference.endswith(".py")


def name_of(reference: str) -> str:
    """`landmark-pose`, for that name itself or for a path to `landmark_pose.py`."""
    return Path(reference).stem.replace("_", "-") if is_file_reference(reference) else reference


@dataclass(frozen=True)
class Registry(Generic[Plugin]):
    kind: str
    package: str  # one module per built-in, named after it
    base: type[Plugin]

    def names(self) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return sorted(module.name.replace("_", "-") for module in modules)

    def find(self, reference: str) -> type[Plugin]:
        """The class for a built-in name, or the one that a Python file defines."""
        if is_file_reference(reference):
            module = _import_file(Path(reference))
        elif reference in self.names():
            module = importlib.import_module(f"{self.package}.{reference.replace('-', '_')}")
        else:
            raise InputError(f"There is no {self.kind} '{reference}'. {suggest(reference, self.names())}")
        classes = [
            member
            for _, member in inspect.getmembers(module, inspect.isclass)
            if issubclass(member, self.base) and member.__module__ == module.__name__
        ]
        if len(classes) != 1:
            raise InputError(f"{reference} must define one subclass of {self.base.__name__}, not {len(classes)}.")
        return classes[0]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    name = f"egocache_plugin_{digest_file(path)}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_loader(name, loader=None)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(path.absolute())
        try:
            # Compiled from source: cached bytecode can outlive an edit made within the same second.
            exec(compile(path.read_bytes(), module.__file__, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
