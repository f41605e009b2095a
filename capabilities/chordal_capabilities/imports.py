"""Whether a file, once written, could be imported by a worker."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

_CODE = (".py", ".pyc", ".so")
_METADATA = (".dist-info", ".egg-info")  # Their entry points name plug-ins to load.


def could_be_imported(file: Path, project: Path) -> bool:
    searched = {Path(entry).resolve() for entry in sys.path}
    # The project's folder always counts: `celery -A` and `python -m` look there first.
    for folder in searched | {project}:
        if folder not in file.parents:
            continue
        *packages, last = [part.casefold() for part in file.relative_to(folder).parts]
        if packages and packages[0].endswith(_METADATA):
            return True
        names = [*packages, last.partition(".")[0]]
        if not last.endswith(_CODE) or not all(name.isidentifier() for name in names):
            continue
        if names[0] in {name.casefold() for name in _names_in_use(folder)}:
            return True
        # Libraries try to import optional modules, so any new name may be picked up.
        top = file.relative_to(folder).parts[0].removesuffix(".py")
        if folder in searched and not any(_sources(folder, top)):
            return True
    return file.suffix in _CODE and any(file == own.resolve() for own in _own_modules())


def _names_in_use(folder: Path) -> set[str]:
    """Top-level modules that are loaded, or that code loaded from the folder may import later."""
    names = {name.partition(".")[0] for name in sys.modules.copy()} | sys.stdlib_module_names
    pending = [file for file in _own_modules() if file.is_relative_to(folder)]
    followed: set[str] = set()
    while pending:
        for name in set(_imports(pending.pop())) - followed:
            followed.add(name)
            pending += _sources(folder, name)
    return names | followed


def _own_modules() -> Iterator[Path]:
    """The files of loaded modules, other than Python's and the installed libraries'."""
    installed = (f"{sys.base_prefix}/lib", f"{sys.prefix}/lib")
    for module in sys.modules.copy().values():
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(installed):
            yield Path(file)


def _sources(folder: Path, name: str) -> Iterator[Path]:
    """The files that are imported by or under a top-level name."""
    for file in chain([folder / f"{name}.py"], (folder / name).rglob("*.py")):
        parts = file.relative_to(folder).with_suffix("").parts
        if all(map(str.isidentifier, parts)) and file.is_file():
            yield file


def _imports(file: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
