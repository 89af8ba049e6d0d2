"""Finds a stage or a head by name: built in, installed through an entry point, or in the user's own file.

Each is imported on demand, so a broken plug-in fails only the commands that name it.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from egocache.support import plugin_code
from egocache.support.errors import InputError
from egocache.support.plugin_code import explained, import_file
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
        return sorted({point.name for point in self._points()})

    def built_in(self) -> dict[str, type[Plugin]]:
        """By name. This imports them all."""
        return {point.name: self._class_in(point.load(), point.name) for point in self._points() if not point.dist}

    def providers(self, name: str) -> list[str]:
        """Who offers this name. More than one is a clash."""
        packages = [point.dist for point in self._points() if point.name == name]
        return sorted(f"package {each.name} {each.version}" if each else BUILT_IN for each in packages)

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
        if not providers:
            is_file = Path(f"{reference}.py").is_file()
            advice = f"Did you mean '{reference}.py'?" if is_file else suggest(reference, self.names())
            raise InputError(f"There is no {self.kind} '{reference}'. {advice}")
        if len(providers) > 1:
            raise InputError(
                f"Several {self.kind}s are named '{reference}' ({'; '.join(providers)}). "
                "Uninstall a package, or rename its entry point."
            )
        (point,) = (point for point in self._points() if point.name == reference)
        if not point.dist:
            return self._class_in(point.load(), reference)
        owner = f"{self.kind.capitalize()} '{reference}' of {providers[0]}"
        with explained(f"{owner} cannot be loaded", "Fix or uninstall that package."):
            plugin_code.plugin_modules.add(point.module)
            plugin = self._class_in(point.load(), owner)
        self.outside_code(plugin)  # notes its files' digests, so that a later edit is noticed
        return plugin

    def outside_code(self, plugin: type[Plugin]) -> dict[str, Path]:
        """By module, the files outside egocache that a plug-in is made of, its own first.

        They define it and its base classes, or lie beside a plug-in's own file and are imported by it.
        """
        files = {}
        for each in plugin.__mro__:
            if issubclass(each, self.base) and not _is_ours(each.__module__):
                files[each.__module__] = Path(inspect.getfile(each))
                plugin_code.refuse_edited(each, files[each.__module__])
        if plugin.__module__.startswith(plugin_code.FILE_MODULE_PREFIX):
            files |= plugin_code.neighbours_of(files[plugin.__module__])
        return files

    def _points(self) -> list[EntryPoint]:
        return _entry_points(self.package, f"egocache.{self.kind}s", tuple(sys.path))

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
def _entry_points(package: str, group: str, search_path: tuple[str, ...]) -> list[EntryPoint]:
    """The built-in modules, which have no `dist`, and the installed ones. Finding those is slow, hence the cache."""
    modules = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    built_in = [EntryPoint(module.replace("_", "-"), f"{package}.{module}", group) for module in modules]
    return [*built_in, *entry_points(group=group)]


def _is_ours(module: str) -> bool:
    return module.startswith("egocache.")
