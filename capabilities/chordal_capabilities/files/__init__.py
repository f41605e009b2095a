"""The built-ins that read, write and list the workspace's files."""

from typing import Annotated

from pydantic import Field

from chordal import Call, Setup, capability
from chordal_capabilities.files.diff import diff
from chordal_capabilities.files.reading import listing, read_lines
from chordal_capabilities.workspace import Workspace

Line = Annotated[int, Field(ge=1)]


def load(setup: Setup) -> None:
    workspace = Workspace(setup)

    @capability(effect="read")
    def read_file(path: str, start_line: Line = 1, end_line: Line | None = None) -> str:
        """Read a text file and return its contents.

        Args:
            path: The file's path in the workspace.
            start_line: The first line to read.
            end_line: The last line to read. Leave it out to read to the end.
        """
        return read_lines(workspace, path, start_line, end_line)

    def ask(call: Call, path: str, content: str) -> str | None:
        workspace.writable(path)
        return workspace.protection(path)

    def preview(call: Call, path: str, content: str) -> str:
        return diff(workspace, path, content)

    @capability(effect="write", ask=ask, preview=preview)
    def write_file(path: str, content: str, call: Call) -> str:
        """Write text to a file: create and save a new file, or overwrite an existing one.

        Args:
            path: The file's path in the workspace.
            content: The whole new text of the file.
        """
        data = content.encode()
        workspace.write(call, path, data)
        return f"Wrote {len(data):,} bytes to {path}."

    @capability(effect="read")
    def list_directory(path: str = ".") -> str:
        """List the names of the files and folders in a directory.

        Args:
            path: The directory's path in the workspace.
        """
        return listing(workspace, path)

    setup.provide("the built-in file capabilities", [read_file, write_file, list_directory])
