"""Running ripgrep in the workspace. What it finds is shown only after `Workspace.visible`."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from chordal import Call, CallError
from chordal_capabilities.files.walking import walk
from chordal_capabilities.wording import not_text
from chordal_capabilities.workspace import Workspace, explained

MAX_PATTERN = 10_000
# Its messages could name a hidden file, or quote one that an ignore file links to.
_OPTIONS = "--no-config --null --hidden --no-messages --no-ignore-messages --no-ignore-global"
_OPTIONS += " --no-require-git --color=never"


class Ripgrep:
    """For one call, in one folder or file."""

    def __init__(self, workspace: Workspace, call: Call, path: str) -> None:
        self._workspace = workspace
        self._call = call
        target = workspace.resolve(path)
        with explained(path):
            target.stat()
        self.folder, self._start = target, "."
        if not target.is_dir():
            with workspace.open(path) as file:
                if b"\0" in file.read(8192):
                    raise CallError(not_text(path))
            self.folder, self._start = target.parent, f"./{target.name}"

    def walk(self, *options: str, glob: str | None = None) -> bytes:
        """Over all that isn't ignored. Names in the output start with `./`."""
        globs = [f"--glob={glob.removeprefix('./')}"] if glob else []
        return self.run(*options, *globs, "--glob=!.git", "--", self._start)

    def files(self, *options: str, glob: str | None = None) -> Iterator[Path]:
        """In order of name. The options must make it print only names, and may only save the
        caller work: without ripgrep they are not applied."""
        if not shutil.which("rg"):
            found: Iterable[Path] = [self.folder / self._start]
            if self._start == ".":
                found = walk(
                    self._workspace, self._call, self.folder, glob and glob.removeprefix("./")
                )
            return self._workspace.visible(sorted(found, key=os.fsencode))
        return self.visible(self.walk(*options, glob=glob).split(b"\0")[:-1])

    def visible(self, names: Iterable[bytes]) -> Iterator[Path]:
        """Checked one by one as they are taken, so that a page costs only its own files."""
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
