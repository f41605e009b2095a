"""The built-ins that show how source code is laid out, from its syntax tree."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from chordal import Call, CallError, Setup, capability
from chordal_capabilities.files import Offset
from chordal_capabilities.files.search import Ripgrep, page, shown
from chordal_capabilities.workspace import Workspace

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
    """The names of the enclosing definitions, and then its own."""
    first: int
    last: int
    heading: str


def symbols(source: bytes, ending: str) -> list[Symbol]:
    """List a file's definitions in order. Raises `CallError` with a reason that names no file."""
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
        text = f"class {node.name}" + (f"({bases})" if bases else "")
    else:
        word = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
        text = f"{word} {node.name}({ast.unparse(node.args)})"
        text += f" -> {ast.unparse(node.returns)}" if node.returns else ""
    summary = (ast.get_docstring(node) or "").partition("\n")[0]
    return _brief(text) + (f"  # {_brief(summary)}" if summary else "")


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
    packages = [package, *(["javascript"] if package == "typescript" else [])]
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


MAX_BYTES = 1_000_000
OUTLINE_LINES = 300
FOUND_LINES = 50
# A type, unlike a glob, brings back no ignored file.
_SOURCES = (f"--type-add=source:*.{{{','.join(ENDINGS)}}}", "--type=source")


def load(setup: Setup) -> None:
    workspace = Workspace(setup)

    def sources(call: Call, path: str, *options: str) -> Iterator[Path]:
        files = Ripgrep(workspace.of(call), call, path).files(*options, *_SOURCES)
        return (file for file in files if file.suffix[1:].lower() in ENDINGS)

    def read(call: Call, file: Path, holding: str = "") -> list[Symbol] | str:
        """A file's symbols, or a line that says why it has none."""
        if call.stopped.is_set():
            raise CallError("The call was stopped.")
        own = workspace.of(call)
        try:
            with own.open(own.name(file)) as opened:
                source = opened.read(MAX_BYTES + 1)
            if len(source) > MAX_BYTES:
                raise CallError(f"it has more than {MAX_BYTES:,} bytes")
            return symbols(source, file.suffix[1:].lower()) if holding.encode() in source else []
        except CallError as error:
            return f"[{shown(own, file)} was not read: {str(error).rstrip('.')}.]"

    def outline(call: Call, file: Path, depth: int) -> Iterator[str]:
        if isinstance(found := read(call, file), str):
            yield found
            return
        yield shown(workspace.of(call), file)
        for symbol in found:
            if len(symbol.names) <= depth:
                yield f"{'  ' * len(symbol.names)}{_lines(symbol)} {symbol.heading}"

    @capability(effect="read")
    def outline_code(
        path: str,
        call: Call,
        depth: Annotated[int, Field(ge=1, le=10)] = 2,
        offset: Offset = 0,
    ) -> str:
        """Outline the structure of a source file or package: its classes, functions and methods,
        with their signatures and line numbers.

        Args:
            path: A source file, or a folder of them.
            depth: 1 for top-level definitions, 2 for their members too, and so on.
            offset: How many lines of the outline to skip.
        """
        own = workspace.of(call)
        if (target := own.resolve(path)).is_dir():
            files = sources(call, path, "--files")
        else:
            own.open(path).close()
            files = iter([target])
        lines = (line for file in files for line in outline(call, file, depth))
        return page(lines, offset, OUTLINE_LINES, f"[No file here ends in {', '.join(ENDINGS)}.]")

    def definitions(call: Call, file: Path, names: tuple[str, ...]) -> Iterator[str]:
        if isinstance(found := read(call, file, names[-1]), str):
            yield found
            return
        for symbol in found:
            if (*file.with_suffix("").parts, *symbol.names)[-len(names) :] == names:
                place = f"{shown(workspace.of(call), file)}:{_lines(symbol)}"
                yield f"{place} {'.'.join(symbol.names)}: {symbol.heading}"

    @capability(effect="read")
    def find_symbol(name: str, call: Call, path: str = ".", offset: Offset = 0) -> str:
        """Look up where a function, class, method, type or constant is defined in the source
        code. It gives definitions only; search_files finds uses.

        Args:
            name: The exact name, such as `parse` or `Reader.parse`.
            path: The folder or file to look in.
            offset: How many results to skip.
        """
        if not all(names := tuple(re.split(r"\.|::", name.strip().removesuffix("()")))):
            raise CallError("Give a name, such as `parse` or `Reader.parse`.")
        words = ("--files-with-matches", "-Fw", f"--regexp={names[-1]}")
        files = sources(call, path, *words)
        lines = (line for file in files for line in definitions(call, file, names))
        nothing = f"[No definition of {name} in files that end in {', '.join(ENDINGS)}.]"
        return page(lines, offset, FOUND_LINES, nothing)

    setup.provide("the built-in code capabilities", [outline_code, find_symbol])


def _lines(symbol: Symbol) -> str:
    return f"{symbol.first}" + (f"-{symbol.last}" if symbol.last > symbol.first else "")
