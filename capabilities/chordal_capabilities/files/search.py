"""Finding files by name and lines by pattern, with ripgrep where the worker has it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from chordal import Call, CallError
from chordal_capabilities.workspace import Workspace
from chordal_capabilities.workspace.names import not_text, quoted

MAX_CHOICES = 1000
MAX_SPELLINGS = 64
_OUTSIDE_BRACKETS = re.compile(r"(\[[^]]*\])|[^[]+")
_BRACES = re.compile(r"\{([^{}]*)\}")


class _Rule(NamedTuple):
    """A line of an ignore file, or a glob, which has the same form."""

    depth: int
    """How many parts the path of the rule's folder has."""
    names: list[str]
    negated: bool
    folders_only: bool

    def matches(self, parts: tuple[str, ...], is_folder: bool) -> bool:
        parts, reached = parts[self.depth :], {0}
        if (self.folders_only and not is_folder) or not fnmatchcase(parts[-1], self.names[-1]):
            return False
        for name in self.names:
            if name == "**":
                reached = {*range(min(reached, default=len(parts) + 1), len(parts) + 1)}
            else:
                reached = {n + 1 for n in reached if n < len(parts) and fnmatchcase(parts[n], name)}
        return len(parts) in reached


def _rule(folder: Path, line: str) -> _Rule:
    text = line.removeprefix("!").rstrip("/")
    names = text.lstrip("/").split("/") if "/" in text else ["**", text]
    if names[-1] == "**":  # What is in a folder, and not the folder.
        names.append("*")
    return _Rule(len(folder.parts), names, line.startswith("!"), line.endswith("/"))


def _choices(glob: str) -> list[str]:
    globs = [glob]
    for each in globs:
        if found := _BRACES.search(each):
            globs += [each.replace(found[0], choice, 1) for choice in found[1].split(",")]
        if len(globs) > MAX_CHOICES:
            raise CallError(f"A glob has at most {MAX_CHOICES:,} alternatives.")
    return [each for each in globs if not _BRACES.search(each)]


def _spellings(glob: str) -> list[str]:
    """The glob with each name's accents composed or decomposed, since disks have both."""
    names = []
    for name in normalize("NFC", glob.removeprefix("./")).split("/"):
        decomposed = _OUTSIDE_BRACKETS.sub(
            lambda found: found[1] or normalize("NFD", found[0]), name
        )
        names.append(dict.fromkeys((name, decomposed)))
    spelled = islice(map("/".join, product(*names)), MAX_SPELLINGS)
    return [*dict.fromkeys((glob.removeprefix("./"), *spelled))]


def _ignores(workspace: Workspace, folder: Path) -> Iterator[_Rule]:
    for name in (".gitignore", ".ignore"):
        if (folder / name).is_file():
            with suppress(CallError), workspace.open(workspace.name(folder / name)) as file:
                lines = map(str.rstrip, file.read().decode("utf-8-sig", "replace").splitlines())
                yield from (_rule(folder, line) for line in lines if line and line[0] != "#")


def walk(workspace: Workspace, call: Call, top: Path, glob: str | None) -> Iterator[Path]:
    """Yield the files that ripgrep would list, for a worker without it. Some may be hidden."""
    globs = [_rule(top, each) for one in _spellings(glob) for each in _choices(one)] if glob else []
    wanting = any(not each.negated for each in globs)
    above = [folder for folder in reversed(top.parents) if folder.is_relative_to(workspace.root)]
    pending = [(top, [rule for folder in above for rule in _ignores(workspace, folder)])]
    while pending:
        if call.stopped.is_set():
            raise CallError("The search was stopped before it finished.")
        folder, inherited = pending.pop()
        rules = [*inherited, *_ignores(workspace, folder)]
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                parts, is_folder = (*folder.parts, entry.name), entry.is_dir(follow_symlinks=False)
                if any(each.matches(parts, is_folder) for each in globs):
                    kept = wanting
                else:
                    last = next((r for r in reversed(rules) if r.matches(parts, is_folder)), None)
                    kept = (is_folder or not wanting) and (not last or last.negated)
                if not kept or entry.name == ".git":
                    continue
                if is_folder:
                    pending.append((folder / entry.name, rules))
                elif entry.is_file(follow_symlinks=False):
                    yield folder / entry.name


MAX_PATTERN = 10_000
# Its messages could name a hidden file, or quote one that an ignore file links to.
_OPTIONS = (
    "--no-config --null --hidden --no-messages --no-ignore-messages --no-ignore-global "
    "--no-require-git --color=never"
)


class Ripgrep:
    """Runs ripgrep for one call, in one folder or file."""

    def __init__(self, workspace: Workspace, call: Call, path: str) -> None:
        self._workspace = workspace
        self._call = call
        target = workspace.existing(path)
        self.folder, self._start = target, "."
        if not target.is_dir():
            with workspace.open(path, target) as file:
                if b"\0" in file.read(8192):
                    raise CallError(not_text(path))
            self.folder, self._start = target.parent, f"./{target.name}"

    def walk(self, *options: str, glob: str | None = None) -> bytes:
        """Run ripgrep on all files that aren't ignored. Names in the output start with `./`."""
        globs = [f"--glob={each}" for each in _spellings(glob)] if glob else []
        return self.run(*options, *globs, "--glob=!.git", "--", self._start)

    def files(self, *options: str, glob: str | None = None) -> Iterator[Path]:
        """Yield the visible files, by name.

        The options must make ripgrep print only names. They are ignored without ripgrep, so the
        caller must filter the files too.
        """
        if not shutil.which("rg"):
            found: Iterable[Path] = [self.folder / self._start]
            if self._start == ".":
                found = walk(self._workspace, self._call, self.folder, glob)
            return self._workspace.visible(sorted(found, key=os.fsencode))
        return self.visible(self.walk(*options, glob=glob).split(b"\0")[:-1])

    def visible(self, names: Iterable[bytes]) -> Iterator[Path]:
        """Sort the names and skip hidden ones, lazily, so that a page checks only its own."""
        return self._workspace.visible(self.folder / os.fsdecode(name) for name in sorted(names))

    def run(self, *arguments: str) -> bytes:
        if not (program := shutil.which("rg")):
            raise CallError(
                "This needs ripgrep, and the capability worker has no `rg` on its PATH. Install it "
                "with `apt install ripgrep` or `brew install ripgrep`."
            )
        if any("\0" in word or len(word) > MAX_PATTERN for word in arguments):
            raise CallError(f"A pattern has at most {MAX_PATTERN:,} characters, and no NUL.")
        with subprocess.Popen(
            [Path(program).absolute(), *_OPTIONS.split(), *arguments],
            cwd=self.folder,
            env={},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as process:
            output, errors = self._wait(process)
        if process.returncode < 0:
            raise CallError("The search was stopped before it finished.")
        if process.returncode > 1 and errors and not errors.startswith(b"No files were searched"):
            raise CallError(errors.decode(errors="replace").removeprefix("rg: ").strip())
        return output

    def _wait(self, process: subprocess.Popen[bytes]) -> tuple[bytes, bytes]:
        while True:
            try:
                return process.communicate(timeout=0.2)
            except subprocess.TimeoutExpired:
                if self._call.stopped.is_set():
                    process.kill()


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
    if more:
        lines = [*lines, f"[There are more. Go on with offset={offset + limit}.]"]
    return "\n".join(lines)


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
