"""Importing the user's modules, which may lie in the project file's folder.

That folder stays off `sys.path`. It is often the workspace too, and libraries try optional
imports, so a `brotli.py` that a model wrote there would run outside the sandbox. Django finds
everything by name, so it gets the folder, and the workspace's rules then hold such a file.
"""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import reduce
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from threading import RLock
from types import FrameType, ModuleType
from typing import Any

from chordal import wrapping
from chordal.config.settings import Settings, export
from chordal.core.errors import ChordalError, InvalidInput

_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external")
_DJANGO = "DJANGO_SETTINGS_MODULE"
_lock = RLock()
logger = logging.getLogger(__name__)


class _Finder:
    """Finds a module in the folder for the project file, and for modules found in this way."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._found: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None:  # Part of a package, which has its own path.
            return None
        importer = _importer(sys._getframe(1))
        if importer != __name__ and importer.partition(".")[0] not in self._found:
            return None
        if spec := PathFinder.find_spec(name, [str(self.folder)]):
            self._found.add(name)
        return spec


def _importer(frame: FrameType | None) -> str:
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if name.partition(".")[0] not in _MACHINERY:
            return name
        frame = frame.f_back
    return ""


def prepare_imports(folder: Path) -> None:
    """Make the folder's modules importable, and set Django up if the environment names it."""
    with _lock:
        if any(isinstance(each, _Finder) and each.folder == folder for each in sys.meta_path):
            return
        export(_DJANGO)
        if (module := os.environ.get(_DJANGO)) and not wrapping.framework:
            _set_up_django(folder, module)
        # Last, so that a file in the folder can't stand in for a library.
        others = [each for each in sys.meta_path if not isinstance(each, _Finder)]
        sys.meta_path[:] = [*others, _Finder(folder)]


def _set_up_django(folder: Path, module: str) -> None:
    if not find_spec("django"):
        return logger.warning("%s is set, but Django is not installed.", _DJANGO)
    from chordal.django_support import Django

    top, places = module.partition(".")[0], (folder, Path.cwd())
    root = next((each for each in places if PathFinder.find_spec(top, [str(each)])), folder)
    if str(root) not in sys.path:
        sys.path.append(str(root))
    most_connections = Settings.load().django_connections
    try:
        wrapping.framework = Django(most_connections)
    except Exception as error:
        cause = _explained(error, root)
        raise InvalidInput(f"{_DJANGO} is {module}, but Django can't start: {cause}") from None
    return None


def import_user_module(folder: Path, name: str, where: str) -> ModuleType:
    """Import a module that is installed or lies in the folder. `where` says who named it."""
    prepare_imports(folder)
    try:
        with wrapping.wrapped(users=False, limited=False):
            module = import_module(name)
    except Exception as error:
        cause = _explained(error, folder)
        raise InvalidInput(f"{where}: can't import {name}: {cause}") from None
    beside, found = folder / f"{name}.py", getattr(module, "__file__", None)
    if beside.is_file() and not (found and beside.samefile(found)):
        raise InvalidInput(f"{where}: an installed module is also named {name}. Rename {beside}.")
    return module


def find_function(folder: Path, reference: str, where: str) -> Callable[..., Any]:
    """The function that `module:name` stands for."""
    name, _, path = reference.partition(":")
    module: Any = import_user_module(folder, name, where)
    found = reduce(lambda found, part: getattr(found, part, None), path.split("."), module)
    if not callable(found):
        raise InvalidInput(f"{where}: {name} has no function {path}.")
    function: Callable[..., Any] = found
    return function


def _explained(error: Exception, folder: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(str(folder))]
    text = str(error) if isinstance(error, ChordalError) else f"{type(error).__name__}: {error}"
    text += f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing and "." not in missing and PathFinder.find_spec(missing, [str(folder)]):
        text += f". For a library to load {missing} by name, list it first under `capabilities:`."
    return text
