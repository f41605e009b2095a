"""The Python environments that a command may use."""

import os
import sys
from pathlib import Path

_MANAGED = ("~/.local/share/uv/python", "~/.pyenv/versions")
_SOURCES = ("platform/chordal", "workers/chordal_workers", "capabilities/chordal_capabilities")


def activated() -> Path | None:
    """The environment that was active when the worker started. Its programs are on the worker's
    `PATH` and so protected. Those of one that merely lies in the workspace are not, and a `git`
    written there would pass for the one that an allow rule names."""
    if name := os.environ.get("VIRTUAL_ENV"):
        folder = Path(name).resolve()
        if folder / "bin" in (Path(each).resolve() for each in os.get_exec_path()):
            return folder
    return None


def programs() -> list[str]:
    """The start of a command's `PATH`."""
    active = activated()
    return [*([str(active / "bin")] if active else []), str(Path(sys.executable).parent)]


def readable(workspace: Path) -> list[Path]:
    folders = [Path(sys.base_prefix), Path(sys.prefix)]
    # A clone's environment only points to Chordal's code, and pytest fails without its plug-in.
    clone = Path(__file__).parents[3]
    folders += [(clone / source).parent for source in _SOURCES if (clone / source).is_dir()]
    if (link := Path(sys.executable)).is_symlink():  # It may lead there by another name.
        folders.append((link.parent / link.readlink()).parent.parent)
    active = activated()
    if active and not (active.is_relative_to(workspace) or workspace.is_relative_to(active)):
        folders.append(active)
    # A command can point an environment anywhere, so only folders of interpreters are opened.
    python = Path(os.path.realpath((active or workspace / ".venv") / "bin/python"))
    managed = (Path(folder).expanduser() for folder in _MANAGED)
    return folders + [folder for folder in managed if python.is_relative_to(folder.resolve())]


def hints(workspace: Path) -> dict[str, str]:
    """By what a command prints when it has missed the workspace's own environment."""
    own = workspace / ".venv"
    if not (own / "pyvenv.cfg").exists() or own in (activated(), Path(sys.prefix).resolve()):
        return {}
    hint = "The workspace's `.venv` is not active. Name its programs, as in `.venv/bin/python`."
    return {"No module named": hint, "command not found": hint}
