"""Pages of file names and of matching lines, in the same order each time."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from chordal_capabilities.files.ripgrep import Ripgrep
from chordal_capabilities.wording import quoted
from chordal_capabilities.workspace import Workspace

MAX_COLUMNS = 300
_COUNT = re.compile(rb"([^\0]+)\0(\d+)\r?\n")
_LINE = re.compile(rb"([^\0]+)\0(\d+)([:-])([^\n]*)\n")


def shown(workspace: Workspace, path: Path) -> str:
    return quoted(workspace.name(path))


def page(lines: Iterable[str], offset: int, limit: int, nothing: str) -> str:
    taken = list(islice(lines, offset, offset + limit + 1))
    return _ended(taken[:limit], len(taken) > limit, offset, limit, nothing)


def _ended(lines: list[str], more: bool, offset: int, limit: int, nothing: str) -> str:
    if not lines:
        return f"[There are no more than {offset:,} results.]" if offset else nothing
    return "\n".join(lines + [f"[There are more. Go on with offset={offset + limit}.]"] * more)


class Search:
    """Counts first, on all cores, and then fetches lines from the page's files alone. Ripgrep's
    own sorting would take one core, and all the lines could fill the memory."""

    NOTHING = "[No match. Ignored, hidden and binary files are not searched.]"

    def __init__(
        self, workspace: Workspace, ripgrep: Ripgrep, pattern: list[str], glob: str | None
    ) -> None:
        """`pattern` is in ripgrep's options."""
        self._workspace = workspace
        self._ripgrep = ripgrep
        self._pattern = [*pattern, "--crlf", "--with-filename"]
        self._counts = dict(_COUNT.findall(ripgrep.walk(*self._pattern, "--count", glob=glob)))

    def _files(self) -> Iterator[tuple[Path, bytes, int]]:
        for path in self._ripgrep.visible(self._counts):
            name = b"./" + os.fsencode(path.relative_to(self._ripgrep.folder))
            yield path, name, int(self._counts[name])

    def counts(self, offset: int, limit: int) -> str:
        lines = (f"{shown(self._workspace, path)}: {count}" for path, _, count in self._files())
        return page(lines, offset, limit, self.NOTHING)

    def lines(self, context: int, offset: int, limit: int) -> str:
        wanted: dict[bytes, tuple[Path, range]] = {}
        passed = 0
        for path, name, count in self._files():
            if matches := range(max(offset - passed, 0), min(offset + limit - passed, count)):
                wanted[name] = path, matches
            if (passed := passed + count) > offset + limit:
                break
        found = self._fetch(wanted, context)
        lines = [
            line
            for name, (path, matches) in wanted.items()
            for line in _excerpt(shown(self._workspace, path), found[name], matches, context)
        ]
        return _ended(lines, passed > offset + limit, offset, limit, self.NOTHING)

    def _fetch(
        self, wanted: dict[bytes, tuple[Path, range]], context: int
    ) -> dict[bytes, list[tuple[int, str, bytes]]]:
        found: dict[bytes, list[tuple[int, str, bytes]]] = {name: [] for name in wanted}
        if wanted:
            most = max(matches.stop for _, matches in wanted.values())
            options = f"--line-number --no-heading --text --max-count={most} --context={context}"
            options += f" --no-context-separator --max-columns={MAX_COLUMNS} --max-columns-preview"
            names = map(os.fsdecode, wanted)
            output = self._ripgrep.run(*self._pattern, *options.split(), "--", *names)
            for name, number, mark, text in _LINE.findall(output):
                found[name].append((int(number), mark.decode(), text))
        return found


def _excerpt(
    name: str, lines: list[tuple[int, str, bytes]], matches: range, context: int
) -> Iterator[str]:
    numbers = [number for number, mark, _ in lines if mark == ":"][matches.start : matches.stop]
    own = set(numbers)
    near = {number + step for number in numbers for step in range(-context, context + 1)}
    for number, _, text in lines:
        if number in near:
            mark = ":" if number in own else "-"
            yield f"{name}{mark}{number}{mark}" + text.decode(errors="replace").removesuffix("\r")
