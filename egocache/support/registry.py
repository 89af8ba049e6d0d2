"""Finds a stage or a head by name: built in, installed through an entry point, or in the user's own file.

Each is imported on demand, so a broken plug-in fails only the commands that name it.
"""

import ast
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from egocache.support.digests import digest_file
from egocache.support.errors import EgocacheError, InputError
from egocache.support.settings import suggest

Plugin = TypeVar("Plugin")

BUILT_IN = "built in"
CODE = "code"  # a stage from outside egocache depends on its source as on any other file, under this label

_plugin_modules: set[str] = set()  # those asked for so far, from files and entry points
_digests_when_loaded: dict[type | ModuleType, str] = {}
_FILE_MODULE = "egocache_plugin_"


def is_file_reference(reference: str) -> bool:
    return reference.endswith(".py")


def name_of(reference: str) -> str:
    """`landmark-pose`, for that name itself or for a path to `landmark_pose.py`."""
    return Path(reference).stem.replace("_", "-") if is_file_reference(reference) else reference


@dataclass(frozen=True)
class Registry(Generic[Plugin]):
    kind: str  # the entry points' group is `egocache.KINDs`
    package: str  # one module per built-in, named after it
    base: type[Plugin]

    def names(self) -> list[str]:
        return sorted({*self._built_in(), *(point.name for point in self._installed())})

    def providers(self, name: str) -> list[str]:
        """Who offers this name. More than one is a clash."""
        installed = [_provider(point) for point in self._installed() if point.name == name]
        return [BUILT_IN] * (name in self._built_in()) + sorted(installed)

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
            return self._class_in(importlib.import_module(f"{self.package}.{reference.replace('-', '_')}"), reference)
        (point,) = (point for point in self._installed() if point.name == reference)
        owner = f"{self.kind.capitalize()} '{reference}' of {providers[0]}"
        with explained(f"{owner} cannot be loaded", "Mend or uninstall that package."):
            _plugin_modules.add(point.module)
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
                _refuse_edited(each, files[each.__module__])
        if plugin.__module__.startswith(_FILE_MODULE):
            files |= _checked_neighbours(files[plugin.__module__])
        return files

    def _built_in(self) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return [module.name.replace("_", "-") for module in modules]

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


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    name = f"{_FILE_MODULE}{digest_file(path)}"
    _plugin_modules.add(name)
    if name not in sys.modules or sys.modules[name].__file__ != str(path.absolute()):
        spec = importlib.util.spec_from_loader(name, loader=None)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(path.absolute())
        try:
            with explained(f"{path} cannot be loaded"):
                # Compiled from source: cached bytecode can outlive an edit made within the same second.
                code = compile(path.read_bytes(), module.__file__, "exec")
                # Last on the path, so that a file named `random.py` or `whisper.py` hides no library.
                if _checked_neighbours(path) and (folder := str(path.absolute().parent)) not in sys.path:
                    sys.path.append(folder)
                exec(code, module.__dict__)
                _checked_neighbours(path)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _checked_neighbours(path: Path) -> dict[str, Path]:
    """The modules beside a file that it imports, directly or through each other, as they were when imported."""
    folder, found, unread = path.absolute().parent, dict[str, Path](), [path]
    while unread:
        for name in sorted(_imported_by(unread.pop()) - {"egocache", *sys.stdlib_module_names}):
            is_package = (folder / name / "__init__.py").is_file()
            for file in sorted((folder / name).rglob("*.py")) if is_package else folder.glob(f"{name}.py"):
                module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                if module not in found and file != path.absolute():
                    found[module] = file
                    unread.append(file)
    for module, file in found.items():
        if loaded := sys.modules.get(module):
            if Path(origin := getattr(loaded, "__file__", None) or module).resolve() != file.resolve():
                raise InputError(f"{path} imports '{module}', and that is already {origin}. Rename {file}.")
            _refuse_edited(loaded, file)
    _plugin_modules.update(found)
    return found


def _imported_by(path: Path) -> set[str]:
    """Top-level names, wherever in the file they are imported."""
    with explained(f"{path} cannot be loaded"):
        nodes = list(ast.walk(ast.parse(path.read_bytes(), path)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _refuse_edited(loaded: type | ModuleType, path: Path) -> None:
    """Or the old code's results would be stored under the new code's key."""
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
def explained(what: str, mend: str = "") -> Iterator[None]:
    """Turns whatever a plug-in's code raises into an InputError that says where."""
    try:
        yield
    except EgocacheError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}. {describe_error(error)}. {mend}".rstrip()) from error


def blamed(plugin: type, what: str) -> AbstractContextManager[None]:
    """A fault in a plug-in's code is its author's to mend, so it is reported with its line. Ours keep a traceback."""
    return nullcontext() if _is_ours(plugin.__module__) else explained(what)


@functools.cache
def _entry_points(group: str, search_path: tuple[str, ...]) -> importlib.metadata.EntryPoints:
    """Finding them reads every installed package's metadata, so it is done again only if the path changes."""
    return importlib.metadata.entry_points(group=group)


def _is_ours(module: str) -> bool:
    return module.startswith("egocache.")


def _provider(point: importlib.metadata.EntryPoint) -> str:
    return f"package {point.dist.name} {point.dist.version}" if point.dist else point.value
