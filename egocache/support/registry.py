"""Finds a stage or a head by name: built in, installed through an entry point, or in the user's own file.

Each is imported on demand, so a broken plug-in fails only the commands that name it.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from egocache.support.digests import digest_file
from egocache.support.errors import EgocacheError, InputError
from egocache.support.settings import suggest
from egocache.support.trust import remember_as_trusted

Plugin = TypeVar("Plugin")

BUILT_IN = "built in"
CODE = "code"  # a stage from outside egocache depends on its source as on any other file, under this label
_FILE_MODULE_PREFIX = "egocache_plugin_"

_plugin_modules: set[str] = set()  # the names of all that were asked for so far, from files and entry points
_digests_when_loaded: dict[type | ModuleType, str] = {}
_folders: list[str] = []  # those that were added to sys.path, the latest first
_imported_late: dict[str, Path] = {}  # neighbours that a file imports only inside its functions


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
            return bool(self._candidates(_import_file(Path(reference))))
        return reference in self.names()

    def find(self, reference: str) -> type[Plugin]:
        """The class for a registered name, or the one that a Python file defines."""
        if is_file_reference(reference):
            return self._class_in(_import_file(Path(reference)), reference)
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
            _plugin_modules.add(point.module)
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
                _refuse_edited(each, files[each.__module__])
        if plugin.__module__.startswith(_FILE_MODULE_PREFIX):
            files |= neighbours_of(files[plugin.__module__])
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


def _import_file(path: Path) -> ModuleType:
    """The file as a module that is named after its content, so that an edited file is imported afresh."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    name, absolute = f"{_FILE_MODULE_PREFIX}{digest_file(path)}", str(path.absolute())
    neighbours = neighbours_of(path)
    has_rivals = _make_importable(path, neighbours)
    _plugin_modules.update([name, *neighbours])
    if has_rivals or name not in sys.modules or sys.modules[name].__file__ != absolute:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = absolute
        try:
            with explained(f"{path} cannot be loaded"):
                # Compiled from source, because cached bytecode can outlive an edit made within the same second.
                exec(compile(path.read_bytes(), absolute, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
        _imported_late.update({each: file for each, file in neighbours.items() if each not in sys.modules})
    for each, file in neighbours.items():
        if each in sys.modules:
            _refuse_edited(sys.modules[each], file)
    remember_as_trusted([path, *neighbours.values()])
    return sys.modules[name]


def neighbours_of(path: Path) -> dict[str, Path]:
    """By name, the modules in a file's folder that it imports, directly or through each other.

    Their bytes are part of keys. So they are found in the source, which also shows imports that have not run yet.
    """
    folder, found, unread = path.absolute().parent, dict[str, Path](), [path]
    while unread:
        source = unread.pop()
        with explained(f"{source} cannot be loaded"):
            nodes = list(ast.walk(ast.parse(source.read_bytes(), source)))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        for name in sorted({name.partition(".")[0] for name in names} - {"egocache", *sys.stdlib_module_names}):
            is_package = (folder / name / "__init__.py").is_file()
            for file in sorted((folder / name).rglob("*.py")) if is_package else folder.glob(f"{name}.py"):
                module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                if module not in found and file != path.absolute():
                    found[module] = file
                    unread.append(file)
    return found


def _make_importable(path: Path, neighbours: dict[str, Path]) -> bool:
    """Make `import` find these neighbours. Returns whether another plug-in's modules had to make way for them.

    Two runs may each bring a `helpers.py`. The first keeps its own, unless it has yet to import it.
    """
    has_rivals = False
    for name, file in neighbours.items():
        late = _imported_late.get(name, file)
        loaded = Path(getattr(sys.modules[name], "__file__", None) or name) if name in sys.modules else file
        if late.is_file() and digest_file(late) != digest_file(file):
            raise InputError(f"{path} imports '{name}', and that is already {late}. Rename {file}.")
        if loaded.resolve() != file.resolve():
            if name not in _plugin_modules:
                raise InputError(f"{path} imports '{name}', and that is already {loaded}. Rename {file}.")
            del sys.modules[name]
            has_rivals = True
    folder = str(path.absolute().parent)
    if neighbours and (folder not in sys.path or folder in _folders):
        # After the libraries, so that a file named `whisper.py` hides none, and before other plug-ins' folders.
        _folders[:] = [folder, *(other for other in _folders if other != folder)]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]
    return has_rivals


def _refuse_edited(loaded: type | ModuleType, path: Path) -> None:
    """Refuse code whose file has changed since it was imported: its results would get the new code's key."""
    if _digests_when_loaded.setdefault(loaded, digest := digest_file(path)) != digest:
        raise InputError(f"{path} has changed since it was imported. Restart Python to use it.")


def describe_error(error: BaseException) -> str:
    """The error in one line, with the last line of a plug-in's code that it passed through, if any."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__") in _plugin_modules]
    place = f" ({lines[-1][0].f_code.co_filename}, line {lines[-1][1]})" if lines else ""
    return f"{type(error).__name__}: {error}{place}"


@contextmanager
def explained(what: str, advice: str = "") -> Iterator[None]:
    """Turns whatever a plug-in's code raises into an InputError that says where."""
    try:
        yield
    except EgocacheError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}. {describe_error(error)}. {advice}".rstrip()) from error
