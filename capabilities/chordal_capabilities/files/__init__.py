"""The built-ins that read, write, find and pin the workspace's files."""

from functools import partial
from itertools import chain
from typing import Annotated, Any

from pydantic import Field

from chordal import Call, File, Setup, capability
from chordal_capabilities.files.pins import Pins
from chordal_capabilities.files.search import Ripgrep, Search, page, shown
from chordal_capabilities.files.text import (
    diff,
    edited,
    in_file_conventions,
    listing,
    read_lines,
    read_media,
)
from chordal_capabilities.workspace import Workspace, tenants
from chordal_capabilities.workspace.versions import MAX_KEPT_BYTES

Line = Annotated[int, Field(ge=1)]
Offset = Annotated[int, Field(ge=0, le=1_000_000)]
Limit = Annotated[int, Field(ge=1, le=500)]


def load(setup: Setup) -> None:
    workspace = Workspace(setup)
    pins = Pins(workspace)
    setup.hooks.append(pins)
    setup.erasers.append(partial(tenants.erase, setup.settings))
    groups = (_reading(workspace), _writing(workspace), _finding(workspace))
    setup.provide("the built-in file capabilities", chain(*groups))
    setup.provide("the built-in pins", _pinning(pins))


def _reading(workspace: Workspace) -> list[object]:
    @capability(effect="read")
    def read_file(
        path: str, call: Call, start_line: Line = 1, end_line: Line | None = None
    ) -> str | File:
        """Read a text file and return its contents. It also shows images and PDFs.

        Args:
            path: The file's path in the workspace.
            start_line: The first line to read.
            end_line: The last line to read. Leave it out to read to the end.
        """
        own = workspace.of(call)
        return read_media(own, path) or read_lines(own, path, start_line, end_line)

    @capability(effect="read")
    def list_directory(call: Call, path: str = ".") -> str:
        """List the names of the files and folders in a directory.

        Args:
            path: The directory's path in the workspace.
        """
        return listing(workspace.of(call), path)

    return [read_file, list_directory]


def _writing(workspace: Workspace) -> list[object]:
    def ask(call: Call, path: str, **_: object) -> str | None:
        own = workspace.of(call)
        target = own.writable(path)
        if target.exists() and target.stat().st_size > MAX_KEPT_BYTES:
            return f"{path} is too large for a checkpoint, so this could not be undone"
        return own.protection(path, target)

    def preview_write(call: Call, path: str, content: str) -> str:
        own = workspace.of(call)
        return diff(own, path, in_file_conventions(own, path, own.writable(path), content))

    @capability(effect="write", ask=ask, preview=preview_write)
    def write_file(path: str, content: str, call: Call) -> str:
        """Write text to a file: create and save a new file, or overwrite an existing one.

        Args:
            path: The file's path in the workspace.
            content: The whole new text of the file.
        """
        own = workspace.of(call)
        text = in_file_conventions(own, path, target := own.writable(path), content)
        own.write(call, path, data := text.encode(), target)
        kept = "" if text == content else " The file keeps its line endings and byte order mark."
        return f"Wrote {len(data):,} bytes to {path}.{kept}"

    def after(call: Call, path: str, old_text: str, new_text: str, replace_all: bool) -> str:
        return edited(workspace.of(call), path, old_text, new_text, replace_all)

    def ask_edit(call: Call, path: str, **edit: Any) -> str | None:
        after(call, path, **edit)  # Raises if the edit can't be made, so that nobody is asked.
        return ask(call, path)

    def preview_edit(call: Call, path: str, **edit: Any) -> str:
        return diff(workspace.of(call), path, after(call, path, **edit))

    @capability(effect="write", ask=ask_edit, preview=preview_edit)
    def edit_file(
        path: str, old_text: str, new_text: str, call: Call, replace_all: bool = False
    ) -> str:
        """Edit an existing file: replace one exact passage of its text, and keep the rest.

        Args:
            path: The file's path in the workspace.
            old_text: The text to replace, exactly as it is in the file, where it must occur once.
            new_text: The text to put in its place.
            replace_all: Replace every occurrence.
        """
        workspace.of(call).write(
            call, path, lambda: after(call, path, old_text, new_text, replace_all).encode()
        )
        return f"Edited {path}."

    return [write_file, edit_file]


def _finding(workspace: Workspace) -> list[object]:
    @capability(effect="read")
    def glob_files(
        pattern: str, call: Call, path: str = ".", offset: Offset = 0, limit: Limit = 200
    ) -> str:
        """Find files by name or extension, with a glob pattern, in a folder and all below it.

        Args:
            pattern: Such as `*.py` (at any depth) or `src/**/*.{ts,tsx}`.
            path: The folder to look in.
            offset: How many files to skip.
            limit: How many files to return.
        """
        own = workspace.of(call)
        files = Ripgrep(own, call, path).files("--files", glob=pattern)
        names = (shown(own, file) for file in files)
        return page(names, offset, limit, "[No file matches. Ignored folders are left out.]")

    @capability(effect="read")
    def search_files(
        pattern: str,
        call: Call,
        path: str = ".",
        glob: str | None = None,
        literal: bool = False,
        ignore_case: bool = False,
        context: Annotated[int, Field(ge=0, le=20)] = 0,
        count: bool = False,
        offset: Offset = 0,
        limit: Limit = 100,
    ) -> str:
        """Search the contents of files for text or a regular expression, like grep, and return
        the matching lines as `path:line:text`.

        Args:
            pattern: A regular expression in ripgrep's syntax. It matches within one line.
            path: The folder or file to search.
            glob: Only files whose names match, such as `*.py`, or don't, such as `!*.md`.
            literal: The pattern is plain text.
            ignore_case: Match in any letter case.
            context: How many lines to show before and after each match.
            count: Return each file's number of matching lines, in place of the lines.
            offset: How many results to skip.
            limit: How many results to return.
        """
        options = [
            f"--regexp={pattern}",
            *(["-F"] if literal else []),
            *(["-i"] if ignore_case else []),
        ]
        own = workspace.of(call)
        search = Search(own, Ripgrep(own, call, path), options, glob)
        return search.counts(offset, limit) if count else search.lines(context, offset, limit)

    return [glob_files, search_files]


def _pinning(pins: Pins) -> list[object]:
    @capability(effect="read")
    def pin_file(path: str, call: Call) -> str:
        """Pin a file to the context, so that its up-to-date text stays in view for this task.

        Args:
            path: The file's path in the workspace.
        """
        return pins.pin(call, path)

    @capability(effect="read")
    def unpin_file(path: str, call: Call) -> str:
        """Unpin a pinned file, which takes its text out of the context.

        Args:
            path: The path that was pinned.
        """
        return pins.unpin(call, path)

    return [pin_file, unpin_file]
