"""Finds a stage or a head by name: built in, installed through an entry point, or in the user's own file.

Each is imported on demand, so a broken plug-in fails only the commands that name it.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from egocache.support.errors import InputError
from egocache.support.plugin_code import (
    FILE_MODULE_PREFIX,
    explained,
    import_file,
    neighbours_of,
    plugin_modules,
    refuse_edited,
)
from egocache.support.settings import suggest

Plugin = TypeVar("Plugin")

BUILT_IN = "built in"
CODE = "code"  # a stage from outside egocache depends on its source as on any other file, under this label


def is_file_reference(reference: str) -> bool:
    return reference.endswith(".py")


def name_of(reference: str) -> str:
    """`landmark-pose`, for that name itself or for a path to `landmark_pose.py`."""
    return Path(reference).stem.replace("_", "-") if is_file_reference(reference) else reference


@dataclass(frozen=True)
class Registry(Generic[Plugin]):
    """All the stages, or all the heads."""

    kind: str  # the entry points' group is `egocache.KINDs`
    package: str  # one module per built-in, named after it
    base: type[Plugin]

    def names(self) -> list[str]:
        return sorted({*self._built_in(), *(point.name for point in self._installed())})

    def built_in(self) -> dict[str, type[Plugin]]:
        """By name. This imports them all."""
        return {name: self._import_built_in(name) for name in self._built_in()}

    def providers(self, name: str) -> list[str]:
        """Who offers this name. More than one is a clash."""
        installed = [_provider(point) for point in self._installed() if point.name == name]
        return [BUILT_IN, *sorted(installed)] if name in self._built_in() else sorted(installed)

    def offers(self, reference: str) -> bool:
        """Whether it is a registered name, or a file that defines this kind of plug-in."""
        if is_file_reference(reference):
            return bool(self._candidates(import_file(Path(reference))))
        return reference in self.names()

    def find(self, reference: str) -> type[Plugin]:
        """The class for a registered name, or the one that a Python file defines."""
        if is_file_reference(reference):
            return self._class_in(import_file(Path(reference)), reference)
        providers = self.providers(reference)
        if not providers and Path(f"{reference}.py").is_file():
            raise InputError(f"There is no {self.kind} '{reference}'. Did you mean '{reference}.py'?")
        if not providers:
            raise InputError(f"There is no {self.kind} '{reference}'. {suggest(reference, self.names())}")
        if len(providers) > 1:
            raise InputError(
                f"Several {self.kind}s are named '{reference}' ({'; '.join(providers)}). "
                "Uninstall a package, or rename its entry point."
            )
        if providers == [BUILT_IN]:
            return self._import_built_in(reference)
        (point,) = (point for point in self._installed() if point.name == reference)
        owner = f"{self.kind.capitalize()} '{reference}' of {providers[0]}"
        with explained(f"{owner} cannot be loaded", "Fix or uninstall that package."):
            plugin_modules.add(point.module)
            target = point.load()
        plugin = self._class_in(target, owner)
        self.outside_code(plugin)
        return plugin

    def outside_code(self, plugin: type[Plugin]) -> dict[str, Path]:
        """By module, the files outside egocache that a plug-in is made of, its own first.

        They define it and its base classes, or lie beside a plug-in's own file and are imported by it.
        """
        files = {}
        for each in plugin.__mro__:
            if issubclass(each, self.base) and not _is_ours(each.__module__):
                files[each.__module__] = Path(inspect.getfile(each))
                refuse_edited(each, files[each.__module__])
        if plugin.__module__.startswith(FILE_MODULE_PREFIX):
            files |= neighbours_of(files[plugin.__module__])
        return files

    def _built_in(self) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return [module.name.replace("_", "-") for module in modules]

    def _import_built_in(self, name: str) -> type[Plugin]:
        return self._class_in(importlib.import_module(f"{self.package}.{name.replace('-', '_')}"), name)

    def _installed(self) -> importlib.metadata.EntryPoints:
        return _entry_points(f"egocache.{self.kind}s", tuple(sys.path))

    def _candidates(self, target: object) -> set[type[Plugin]]:
        """`target` is a class, or a module, in which the classes that others there build on do not count."""
        members: list[Any] = [target]
        if isinstance(target, ModuleType):
            members = [each for each in vars(target).values() if getattr(each, "__module__", "") == target.__name__]
        classes = {member for member in members if inspect.isclass(member) and issubclass(member, self.base)}
        return classes - {ancestor for each in classes for ancestor in each.__mro__[1:]}

    def _class_in(self, target: object, owner: str) -> type[Plugin]:
        classes = self._candidates(target)
        if len(classes) != 1:
            found = ", ".join(sorted(each.__name__ for each in classes)) or "none"
            raise InputError(f"{owner} must define one subclass of {self.base.__name__}, and it has: {found}.")
        (plugin,) = classes
        if inspect.isabstract(plugin):
            methods = " and ".join(f"`{name}`" for name in sorted(vars(plugin)["__abstractmethods__"]))
            raise InputError(f"{owner}: class {plugin.__name__} must define {methods}.")
        # Settings must extend those of the kind of plug-in that this is, which egocache's own code reads.
        kind: Any = next(each for each in plugin.__mro__ if inspect.isabstract(each) and _is_ours(each.__module__))
        settings = inspect.getattr_static(plugin, "Settings")
        if not (inspect.isclass(settings) and issubclass(settings, kind.Settings)):
            raise InputError(f"{owner}: {plugin.__name__}.Settings must be a subclass of {kind.Settings.__name__}.")
        return plugin


def blamed(plugin: type, what: str) -> AbstractContextManager[None]:
    """Reports an error in a user's plug-in with its file and line. A built-in one keeps its traceback."""
    return nullcontext() if _is_ours(plugin.__module__) else explained(what)


@functools.cache
def _entry_points(group: str, search_path: tuple[str, ...]) -> importlib.metadata.EntryPoints:
    """Finding them reads every installed package's metadata, so it is done again only if the path changes."""
    return importlib.metadata.entry_points(group=group)


def _is_ours(module: str) -> bool:
    return module.startswith("egocache.")


def _provider(point: importlib.metadata.EntryPoint) -> str:
    return f"package {point.dist.name} {point.dist.version}" if point.dist else point.value
