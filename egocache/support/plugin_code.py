"""Imports a user's Python file, knows which other files it is made of, and explains the errors that it raises."""

import ast
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from egocache.support.digests import digest_file
from egocache.support.errors import EgocacheError, InputError
from egocache.support.trust import remember_as_trusted

FILE_MODULE_PREFIX = "egocache_plugin_"

plugin_modules: set[str] = set()  # the names of all that were asked for so far, from files and entry points
_digests_when_loaded: dict[type | ModuleType, str] = {}
_folders: list[str] = []  # those that were added to sys.path, the latest first
_imported_late: dict[str, Path] = {}  # neighbours that a file imports only inside its functions


def import_file(path: Path) -> ModuleType:
    """The file as a module that is named after its content, so that an edited file is imported afresh."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    name, absolute = f"{FILE_MODULE_PREFIX}{digest_file(path)}", str(path.absolute())
    neighbours = neighbours_of(path)
    has_rivals = _make_importable(path, neighbours)
    plugin_modules.update([name, *neighbours])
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
            refuse_edited(sys.modules[each], file)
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
            if name not in plugin_modules:
                raise InputError(f"{path} imports '{name}', and that is already {loaded}. Rename {file}.")
            del sys.modules[name]
            has_rivals = True
    folder = str(path.absolute().parent)
    if neighbours and (folder not in sys.path or folder in _folders):
        # After the libraries, so that a file named `whisper.py` hides none, and before other plug-ins' folders.
        _folders[:] = [folder, *(other for other in _folders if other != folder)]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]
    return has_rivals


def refuse_edited(loaded: type | ModuleType, path: Path) -> None:
    """Refuse code whose file has changed since it was imported: its results would get the new code's key."""
    if _digests_when_loaded.setdefault(loaded, digest := digest_file(path)) != digest:
        raise InputError(f"{path} has changed since it was imported. Restart Python to use it.")


def describe_error(error: BaseException) -> str:
    """The error in one line, with the last line of a plug-in's code that it passed through, if any."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__") in plugin_modules]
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
