"""Hashing the user's code that a capability depends on.

The hash is of source and not of values, which may differ between two workers with the same code.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib.util import resolve_name
from pathlib import Path

from chordal.core.capability import Capability, Definition

Place = tuple[str, str]
"""A module, and a name at its top level."""
_ALL = "*"


class Revisions:
    """The user's code is the listed modules' packages, and what lies beside the project file."""

    def __init__(self, folder: Path, modules: tuple[str, ...]) -> None:
        self._folder = folder
        self._packages = {name.partition(".")[0] for name in modules}
        self._revised: dict[int, Capability] = {}
        self._parts = cache(self._parse)
        self._digest = cache(self._reach)

    def revised(self, capability: Capability, place: Place) -> Capability:
        """Add the hash of the code that a capability uses to its revision.

        A capability that two modules export gets the same copy each time.
        """
        if capability.version is not None:
            return capability
        if id(capability) not in self._revised:
            old = capability.definition
            module, name = place
            used = self._digest((module, name if name in self._parts(module) else _ALL))
            revision = old.revision + used
            new = Definition(**old.model_dump() | {"revision": revision})
            self._revised[id(capability)] = replace(capability, definition=new)
        return self._revised[id(capability)]

    def _reach(self, start: Place) -> str:
        texts, seen, left = set(), {start}, [start]
        while left:
            module, name = left.pop()
            parts = self._parts(module)
            for text, uses in parts.get(name) or parts.get(_ALL) or ():
                texts.add(text)
                left += uses - seen
                seen |= uses
        return sha256(repr(sorted(texts)).encode()).hexdigest()[:12]

    def _parse(self, module: str) -> dict[str, list[tuple[str, set[Place]]]]:
        """By name: each statement that gives it its value, and the names which that uses."""
        if not (file := self._file(module)):
            return {}
        try:
            body = ast.parse(file.read_bytes()).body
        except (OSError, SyntaxError):  # It has changed since it was imported, or never was.
            return {}
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        parts: dict[str, list[tuple[str, set[Place]]]] = defaultdict(list)
        for statement in body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for name, place in _imports(statement, package):
                    parts[name].append((repr(place), {place}))
        bound = [(each, _bound(each)) for each in body]
        known = parts.keys() | {name for _, names in bound for name in names}
        for statement, names in bound:
            uses = {(module, name) for name in _names(statement) & known}
            uses |= {place for each in ast.walk(statement) for _, place in _imports(each, package)}
            part = sha256(ast.dump(statement).encode()).hexdigest(), uses
            for name in names:
                parts[name].append(part)
        starred = {place for _, uses in parts.pop(_ALL, ()) for place in uses}
        for statements in parts.values():
            statements.append(("", starred))
        return parts | {_ALL: [("", {(module, name) for name in parts} | starred)]}

    def _file(self, module: str) -> Path | None:
        """Find the file of one of the user's modules, even if it is not imported yet."""
        top, *below = module.split(".")
        start = self._folder / top
        if top in self._packages:
            loaded = sys.modules.get(top)
            found = getattr(loaded, "__path__", None) or [getattr(loaded, "__file__", None) or top]
            start = Path(next(iter(found))).with_suffix("") if loaded else start
        path = start.joinpath(*below)
        return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _bound(statement: ast.stmt) -> set[str]:
    """Return the names that a statement gives a value.

    Where that is not plain, as in `RATES.update(more)`, return all the names that it mentions.
    """
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    if isinstance(statement, definitions):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return {name for target in statement.targets for name in _names(target)}
    if isinstance(statement, ast.AnnAssign | ast.AugAssign):
        return _names(statement.target)
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set()
    inside = [*ast.walk(statement)]
    names = {each.name for each in inside if isinstance(each, definitions)}
    return names | _names(statement) | {name for each in inside for name, _ in _imports(each, "")}


def _imports(node: ast.AST, package: str) -> Iterator[tuple[str, Place]]:
    """Each name that an import binds, and what it may stand for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], (alias.name, _ALL)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        with suppress(ImportError):
            module = resolve_name(module, package)
        for alias in node.names:
            yield alias.asname or alias.name, (module, alias.name)
            yield alias.asname or alias.name, (f"{module}.{alias.name}", _ALL)
