"""The definitions in a source file, from its syntax tree."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import Any

from chordal import CallError

PYTHON = ("py", "pyi")
GRAMMARS = {
    **dict.fromkeys(("js", "jsx", "mjs", "cjs"), ("javascript", "language")),
    **dict.fromkeys(("ts", "mts", "cts"), ("typescript", "language_typescript")),
    "tsx": ("typescript", "language_tsx"),
    "go": ("go", "language"),
    "rs": ("rust", "language"),
    "java": ("java", "language"),
    "rb": ("ruby", "language"),
    "cs": ("c_sharp", "language"),
    **dict.fromkeys(("c", "h", "cc", "cpp", "cxx", "hpp"), ("cpp", "language")),
}
"""By extension: the tree-sitter package, and its function that gives the grammar."""
ENDINGS = (*PYTHON, *GRAMMARS)
# Definitions that the grammars' own queries leave out.
_MORE = {
    "typescript": "(type_alias_declaration name: (_) @name) @definition.type "
    "(enum_declaration name: (_) @name) @definition.type",
    "rust": "(impl_item type: [(type_identifier) @name (generic_type type: (_) @name)]) "
    "@definition.impl",
    "java": "(enum_declaration name: (_) @name) @definition.type "
    "(record_declaration name: (_) @name) @definition.type",
}
_MAX_HEADING = 200


@dataclass(frozen=True)
class Symbol:
    names: tuple[str, ...]
    """Of what it stands in, and last its own."""
    first: int
    last: int
    heading: str


def symbols(source: bytes, ending: str) -> list[Symbol]:
    """In the order of the file. Raises `CallError` with a reason that names no file."""
    if ending in GRAMMARS:
        return list(_tagged(source, *GRAMMARS[ending]))
    if ending not in PYTHON:
        raise CallError(f"only {', '.join(ENDINGS)} files have outlines; use search_files")
    try:
        return list(_defined(ast.parse(source), ()))
    except SyntaxError as error:
        place = f" at line {error.lineno}" if error.lineno else ""
        raise CallError(f"the worker's Python can't parse it{place} ({error.msg})") from None
    except (ValueError, RecursionError, MemoryError):
        raise CallError("the worker's Python can't parse it") from None


def _defined(parent: ast.AST, scope: tuple[str, ...], local: bool = False) -> Iterator[Symbol]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(each.lineno for each in (node, *node.decorator_list))
            yield Symbol((*scope, node.name), first, node.end_lineno or first, _heading(node))
            yield from _defined(node, (*scope, node.name), not isinstance(node, ast.ClassDef))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not local:
            hint = f": {ast.unparse(node.annotation)}" if isinstance(node, ast.AnnAssign) else ""
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in getattr(target, "elts", [target]):
                    if isinstance(name, ast.Name):
                        last = node.end_lineno or node.lineno
                        yield Symbol((*scope, name.id), node.lineno, last, _brief(name.id + hint))
        elif not isinstance(node, ast.expr):  # Such as `if` and `try`.
            yield from _defined(node, scope, local)


def _heading(node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(ast.unparse(base) for base in (*node.bases, *node.keywords))
        text = f"class {node.name}" + f"({bases})" * bool(bases)
    else:
        word = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
        text = f"{word} {node.name}({ast.unparse(node.args)})"
        text += f" -> {ast.unparse(node.returns)}" if node.returns else ""
    summary = (ast.get_docstring(node) or "").partition("\n")[0]
    return _brief(text) + f"  # {_brief(summary)}" * bool(summary)


def _brief(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _MAX_HEADING else line[: _MAX_HEADING - 1] + "…"


@cache
def _grammar(package: str, function: str) -> tuple[Any, Any]:
    try:
        from tree_sitter import Language, Query

        language = Language(getattr(import_module(f"tree_sitter_{package}"), function)())
    except ImportError:
        raise CallError("languages other than Python need the extra `chordal[code]`") from None
    # TypeScript's query holds only what it adds to JavaScript's.
    packages = [package, *["javascript"] * (package == "typescript")]
    tags = [(files(f"tree_sitter_{name}") / "queries/tags.scm").read_text() for name in packages]
    return language, Query(language, "\n".join([*tags, _MORE.get(package, "")]))


def _tagged(source: bytes, package: str, function: str) -> Iterator[Symbol]:
    language, query = _grammar(package, function)
    from tree_sitter import Parser, QueryCursor

    found: dict[int, tuple[Any, Any]] = {}
    for _, captures in QueryCursor(query).matches(Parser(language).parse(source).root_node):
        for role, (node, *_) in captures.items():
            if role.startswith("definition.") and "name" in captures:
                while node.type.endswith("_declarator") and node.parent:  # C's tags omit the body.
                    node = node.parent
                found[captures["name"][0].start_byte] = node, captures["name"][0]
    around: list[tuple[Any, str]] = []
    for _, (node, name) in sorted(found.items()):
        around = [pair for pair in around if pair[0] != node and pair[0].end_byte >= node.end_byte]
        around.append((node, name.text.decode(errors="replace")))
        start = max(source.rfind(b"\n", 0, name.start_byte) + 1, name.start_byte - 100)
        line = source[start : start + 2 * _MAX_HEADING].partition(b"\n")[0]
        heading = _brief(line.decode(errors="replace")).removesuffix("{").strip()
        names = (*_receiver(node), *(name for _, name in around))
        yield Symbol(names, node.start_point[0] + 1, node.end_point[0] + 1, heading)


def _receiver(node: Any) -> list[str]:
    """Go declares a method outside its type."""
    receiver = node.child_by_field_name("receiver")
    return (
        re.findall(r"(\w+)(?:\[.*\])?\)$", receiver.text.decode(errors="replace"))
        if receiver
        else []
    )
