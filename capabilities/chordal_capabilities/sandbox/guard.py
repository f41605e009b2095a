"""Hidden and protected paths: kept from a command, and set aside if it makes them.

What exists can be fenced off before the command starts. What doesn't exist yet can't, so that is
looked for when the command has ended, and set aside.
"""

import os
import re
import shutil
import stat
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from secrets import token_hex
from threading import Lock

from chordal import Setup
from chordal_capabilities.workspace import Workspace, real
from chordal_capabilities.workspace.changes import Change, Changes
from chordal_capabilities.workspace.rules import (
    HIDDEN_NAME,
    INBOX_FOLDERS,
    INBOX_MARK,
    holds_private_key,
    importable,
    imported_places,
    may_matter,
)
from chordal_capabilities.workspace.tenants import tenants_folder

REFUSED = ".refused"
PROTECTED_NAMES = (".git", "chordal.yaml")
_SET_ASIDE = re.compile(r"\.refused(-[0-9a-f]+)?$")
_CACHE = "__pycache__"
_OF_A_NEW_REPOSITORY = re.compile(r"HEAD|config|description|info/exclude|hooks/[\w-]+\.sample")
_NEW_CONFIG_BYTES = 140
"""The config of `git init` is shorter than this. That of a clone, with its remote, is longer."""


def _all_changes(root: Path, changes: Callable[[], dict[str, Change]]) -> dict[str, Change]:
    """The changes, also within folders that the command closed to their owner."""
    found: dict[str, Change] = {}
    with suppress(OSError), _opened_folder(root, 0o500):
        pass
    while news := changes():
        closed = False
        for path, (before, after) in news.items():
            found[path] = Change(found[path].before if path in found else before, after)
            if after and stat.S_ISDIR(after.mode) and after.mode & 0o500 != 0o500:
                with suppress(OSError), _opened_folder(Path(path), 0o500):
                    closed = True
        if not closed:
            break
    return found


def _sweep(
    root: Path,
    project: Path,
    changes: dict[str, Change],
    writable: Collection[Path],
    settled: set[Path],
    absent: list[Path],
    links: dict[Path, Path],
) -> tuple[list[str], list[str]]:
    """Set aside the hidden and protected paths that a command made, and put back its broken links.

    Returns the names of those paths, and of the empty repositories that were removed.
    """
    made = {
        Path(path): change
        for path, change in changes.items()
        if change.after and not _SET_ASIDE.search(path)
        if _CACHE in path.casefold() or _suspect(path.rpartition("/")[2], change.after.mode)
    }
    made = {
        path: change
        for path, change in made.items()
        if settled.isdisjoint(way := {path, *path.parents}) and not way.isdisjoint(writable)
    }
    new = {path for path, change in made.items() if not change.before}
    refused = {*importable(made, project, new)}
    for path in made:
        if _CACHE in (path.name.casefold(), path.parent.name.casefold()):
            refused.discard(path)
            with suppress(OSError), _opened_folder(path.parent) as folder:
                os.unlink(path.name, dir_fd=folder)  # Python compiles it again.
        elif path.name.casefold() in PROTECTED_NAMES or (
            path.name[0] == "." and HIDDEN_NAME.fullmatch(path.name)
        ):
            refused.add(path)
    for path in absent:
        # Through a new link, the place would lie wherever the command liked.
        leads = [part for part in reversed(path.parents) if part.is_symlink()]
        refused.update(leads[:1] or filter(os.path.lexists, [path]))
    broken = {link for link, to in links.items() if not _leads(link, to)}
    refused.update(filter(os.path.lexists, broken))
    dropped = {path for path in refused - broken if path.name == ".git" and _drop_if_unused(path)}
    refused -= dropped
    for path in sorted(refused, reverse=True):
        with suppress(OSError):
            set_aside(path)
    for link in broken:
        with suppress(OSError), _opened_folder(link.parent) as folder:
            os.symlink(links[link], link.name, dir_fd=folder)
    return _names(refused | broken, root), _names(dropped, root)


def set_aside(path: Path) -> None:
    with _opened_folder(path.parent) as folder:
        name = path.name[:50] + REFUSED
        if os.path.lexists(f"{path}{REFUSED}") or len(path.name) > 50:
            name += f"-{token_hex(4)}"
        os.rename(path.name, name, src_dir_fd=folder, dst_dir_fd=folder)


def _names(paths: set[Path], root: Path) -> list[str]:
    return [os.path.relpath(path, root) for path in sorted(paths)]


def _drop_if_unused(git: Path) -> bool:
    """Delete a new, empty `.git`, as `uv init` and `cargo new` make. Return whether it was one."""
    with suppress(OSError), _opened_folder(git.parent) as folder:
        files = [each for each in git.rglob("*") if not stat.S_ISDIR(each.lstat().st_mode)]
        if git / "HEAD" in files and all(_is_as_made(git, file) for file in files):
            shutil.rmtree(git.name, dir_fd=folder)
            return True
    return False


def _is_as_made(git: Path, file: Path) -> bool:
    status, name = file.lstat(), str(file.relative_to(git))
    if not (_OF_A_NEW_REPOSITORY.fullmatch(name) and stat.S_ISREG(status.st_mode)):
        return False
    return name != "config" or status.st_size <= _NEW_CONFIG_BYTES


def _suspect(name: str, mode: int) -> bool:
    return (
        name[0] == "."
        or name.casefold() in PROTECTED_NAMES
        or may_matter(name)
        or stat.S_ISLNK(mode)
    )


def _leads(link: Path, to: Path) -> bool:
    return link.is_symlink() and link.readlink() == to


@contextmanager
def _opened_folder(path: Path, rights: int = 0o700) -> Iterator[int]:
    """Open a folder and give its owner these rights. Refuse a link that a command swapped in."""
    folder = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        handle = Path(f"/proc/self/fd/{folder}")
        if handle.readlink() != path:
            raise FileNotFoundError(path)
        if (mode := os.fstat(folder).st_mode) & rights != rights:
            handle.chmod(mode & 0o7777 | rights)
        yield folder
    finally:
        os.close(folder)


# The parts of a repository that say what Git runs, or where it looks for those.
_GIT_RULES = ("config", "config.worktree", "commondir", "gitdir", "hooks", "modules", "worktrees")


@dataclass
class Fence:
    hidden: list[Path] = field(default_factory=list)
    protected: list[Path] = field(default_factory=list)
    links: list[Path] = field(default_factory=list)
    """Hidden or protected too, but nothing can be mounted on a link. They are put back."""
    in_use: list[Path] = field(default_factory=list)
    """The hidden and protected paths that Chordal itself may read at any moment."""
    refused: list[str] = field(default_factory=list)
    """What the command made and must not have. Known when it has ended."""
    dropped: list[str] = field(default_factory=list)
    """Likewise the repositories that it made and put nothing in."""

    @property
    def guarded(self) -> list[Path]:
        return [*self.hidden, *self.protected]


class Guard:
    def __init__(self, setup: Setup, workspace: Workspace) -> None:
        self._workspace = workspace
        self._root = self._workspace.root
        self._settings = setup.settings
        self._declared = setup.protected
        self._project = setup.project.folder
        unseen = {
            str(tenants_folder(setup.settings)),
            str(setup.settings.home),
            os.path.realpath(sys.prefix),
        }
        self.cleanup = ExitStack()
        """Closed when nothing uses the guard any more, so it must hold no reference to it."""
        self.close = weakref.finalize(self, self.cleanup.close)
        self.changes = Changes(self._root, partial(_skips, unseen))
        self.cleanup.callback(self.changes.close)
        self._news: Callable[[], dict[str, Change]] | None = None
        self._hidden: set[str] = set()
        self._named: set[str] = set()
        self._imported: tuple[int, list[Path]] = (0, [])
        self._links: dict[Path, Path] = {}
        self._running = 0
        self._lock = Lock()

    @contextmanager
    def fence(
        self,
        unlocked: Collection[Path],
        seen: Collection[Path],
        writable: Collection[Path],
        survey: bool = True,
        git: bool = False,
    ) -> Iterator[Fence]:
        """Yield the paths to keep from one command, and afterwards set aside those that it made.

        An unlocked `.git` keeps its config and hooks protected. With `git`, every `.git` outside
        protected folders is unlocked, and the command may make new ones.
        """
        hidden = self._secrets()
        if not (survey or writable) or not _overlap([self._root], seen):
            found = _overlap(hidden, seen)
            yield Fence(found, _overlap(_git_rules(unlocked), writable), in_use=self._in_use(found))
            return
        with self._lock:
            hidden, protected = self._survey(hidden)
            if not self._running:  # Or else a link might be the work of another command.
                self._links = {
                    path: path.readlink()
                    for path in (*hidden, *protected, *self._workspace.declared_places())
                    if self._root in path.parents and path.is_symlink()
                }
            links = {link: to for link, to in self._links.items() if link not in unlocked}
            self._running += 1
        try:
            if not writable:
                fence = Fence(_overlap(hidden, seen))
                fence.in_use = self._in_use(fence.guarded)
                yield fence
                return
            protected += [*self._workspace.protected_places(), *map(real, links.keys() - hidden)]
            if git:
                above = set(protected)
                free = (path for path in protected if above.isdisjoint(path.parents))
                unlocked = [*unlocked, *filter(_is_repository, free)]
            protected = [path for path in protected if not _opened(path, unlocked)]
            protected += _git_rules(unlocked)
            absent = [
                path
                for path in protected
                if not os.path.lexists(path) and any(top in path.parents for top in writable)
            ]
            fence = Fence(_overlap(hidden, seen), _overlap(protected, writable), [*links])
            fence.in_use = self._in_use(fence.guarded)
            with self._settings.distrusting(writable), self.changes.follow() as changes:
                try:
                    yield fence
                finally:
                    settled = {*fence.hidden, *fence.protected, *links, *unlocked}
                    made = _all_changes(self._root, changes)
                    if git:
                        new = (Path(path) for path in made if path.endswith("/.git"))
                        settled.update(filter(_is_repository, new))
                        absent = [path for path in absent if path not in settled]
                    refused, fence.dropped = _sweep(
                        self._root, self._project, made, writable, settled, absent, links
                    )
                    fence.refused += refused
        finally:
            with self._lock:
                self._running -= 1

    def locked(self, paths: Collection[Path]) -> list[Path]:
        """Return the paths that a command may write only if they are unlocked."""
        with self._lock:
            _, protected = self._survey(self._secrets())
        places = {*protected, *self._workspace.protected_places()}
        found = {*importable(paths, self._project)}
        return [
            path
            for path in paths
            if path in found
            or not places.isdisjoint((path, *path.parents))
            or path.name.casefold() in PROTECTED_NAMES
        ]

    def _in_use(self, guarded: list[Path]) -> list[Path]:
        if not guarded or any(p.is_relative_to(self._root) for p in (self._project, Path.cwd())):
            return [path for path in guarded if ".git" not in path.parts]
        own = set(self._root.glob(".env*"))
        places = [*map(real, (*self._declared, Path(sys.prefix))), *self._imported[1]]
        places += [place for place in self._secrets() if place not in own]
        places += [Path(path).parent for path in [*self._named] if path.endswith(f"/{INBOX_MARK}")]
        return _overlap(guarded, [place for place in places if place not in self._root.parents])

    def _secrets(self) -> list[Path]:
        return [place for place in self._workspace.secret_places() if place.exists()]

    def _survey(self, secrets: list[Path]) -> tuple[list[Path], list[Path]]:
        """The paths that are hidden, and those protected for their name or as Python modules."""
        self._news = self._news or self.cleanup.enter_context(self.changes.follow(everything=True))
        inodes = {place.stat().st_ino for place in secrets}
        modules, imported = self._imported
        for path, (_, entry) in self._news().items():
            name = path.rpartition("/")[2]
            self._hidden.discard(path)
            self._named.discard(path)
            if may_matter(name) or (entry and stat.S_ISLNK(entry.mode)):
                modules = 0
            if not entry:
                continue
            if name.casefold() in PROTECTED_NAMES or name == INBOX_MARK:
                self._named.add(path)
            if (
                HIDDEN_NAME.fullmatch(name)
                or stat.S_ISSOCK(entry.mode)
                or (entry.inode in inodes and self._workspace.hides(Path(path)))
                or (stat.S_ISREG(entry.mode) and entry.size > 64 and holds_private_key(path))
                or (stat.S_ISDIR(entry.mode) and _enterable_unseen(path))
            ):
                self._hidden.add(path)
        if modules != len(sys.modules):
            imported = imported_places(self._root, self._project)
            self._imported = len(sys.modules), imported
        named = [*map(Path, self._named)]
        inboxes = [path.parent for path in named if path.name == INBOX_MARK]
        kept = [inbox / name for inbox in inboxes for name in INBOX_FOLDERS]
        return [*secrets, *kept, *map(Path, self._hidden)], [*imported, *inboxes, *named]


def _skips(unseen: Collection[str], folder: str) -> bool:
    name = folder.rpartition("/")[2]
    return name.casefold() == ".git" or folder in unseen or bool(HIDDEN_NAME.fullmatch(name))


def _is_repository(path: Path) -> bool:
    return path.name == ".git" and path.is_dir() and not path.is_symlink()


def _enterable_unseen(folder: str) -> bool:
    """Whether a command could get into a folder that the survey can't list."""
    with suppress(OSError):
        if not os.access(folder, os.R_OK):
            return os.access(folder, os.X_OK) or os.lstat(folder).st_uid == os.getuid()
    return False


def _opened(place: Path, unlocked: Collection[Path]) -> bool:
    return any(path.is_relative_to(place) for path in unlocked)


def _git_rules(unlocked: Collection[Path]) -> list[Path]:
    folders = {folder for path in unlocked for folder in (path, *path.parents)}
    gits = [git for git in folders if ".git" in str(git) and (git / "HEAD").is_file()]
    return [git / name for git in gits for name in _GIT_RULES if git / name not in folders]


def _overlap(paths: Collection[Path], folders: Collection[Path]) -> list[Path]:
    """The outermost places that are in both, exist and are no links."""
    ones, others = [*map(str, paths)], [*map(str, folders)]
    found = [place for place in ones if _under(place, others)]
    found += [place for place in others if _under(place, ones)]
    kept: list[str] = []
    for place in sorted(found, key=lambda place: place.split("/")):
        if not _under(place, kept[-1:]) and os.path.exists(place) and not os.path.islink(place):  # noqa: PTH110, PTH114
            kept.append(place)
    return [*map(Path, kept)]


def _under(place: str, folders: Collection[str]) -> bool:
    return any(f"{place}/".startswith(f"{folder}/") for folder in folders)
