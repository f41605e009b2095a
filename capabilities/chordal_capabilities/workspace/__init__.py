"""The folder that built-in capabilities may touch, and the rules that they meet there."""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import chain, takewhile
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_state_path

from chordal import Call, CallError, Setup
from chordal_capabilities.workspace import tenants
from chordal_capabilities.workspace.checkpoints import Changed, Checkpoints, Lease
from chordal_capabilities.workspace.names import as_on_disk, lookalike
from chordal_capabilities.workspace.rules import (
    HIDDEN_NAME,
    LOGINS,
    READ,
    could_be_imported,
    holds_private_key,
    is_inbox,
    is_kept_by_inbox,
)
from chordal_capabilities.workspace.versions import Version, digest_of, look, replace, same

_MAX_PATH = 4096
_PROTECTED_NAMES = {
    ".git": "is Git's own data, which can make Git run commands",
    "chordal.yaml": "is a project file, which sets the rules",
    "__pycache__": "is compiled code that Python would run",
}


class Workspace:
    """Its methods raise `CallError`, worded for the model. Each `Path` that they take or give is
    absolute; `resolve` and `writable` make one from what a model sent."""

    def __init__(self, setup: Setup, tenant: str | None = None) -> None:
        """The project's workspace, or a tenant's own. In a capability, use `of(call)`."""
        settings = setup.settings
        self.tenant = tenant
        self.root = settings.workspace
        if tenant:
            self.root = tenants.folder_of(settings, tenant) / "workspace"
            with explained("The tenant's workspace"):
                tenants.make_folder(settings, self.root)
        self.checkpoints = Checkpoints(setup, self.root, tenant)
        self._setup = setup

    def of(self, call: Call) -> "Workspace":
        """The workspace that this call works in."""
        tenant = tenants.owner(self._setup, call)
        return self if tenant == self.tenant else Workspace(self._setup, tenant)

    def name(self, path: Path) -> str:
        """Return the path relative to the workspace, as the model should see it."""
        return str(path.relative_to(self.root))

    def resolve(self, path: str) -> Path:
        """Where a path leads, if that is in the workspace and not hidden. It need not exist."""
        if "\0" in path or len(path) > _MAX_PATH:
            raise CallError(f"A path has at most {_MAX_PATH} characters, and no NUL.")
        spelled = as_on_disk(self.root, path)
        target = self._real(self.root / spelled)
        # What follows a loop is left unresolved.
        if target != self.root / spelled and real(target) != target:
            raise CallError(f"{path} leads through a loop of links.")
        if path.partition("/")[0] == "~" or not target.is_relative_to(self.root):
            raise CallError(f"{path} is outside the workspace. Give a path inside it.")
        if self.hides(self.root / spelled):
            raise CallError(f"{path} is hidden, because it may hold secrets.")
        return target

    def existing(self, path: str) -> Path:
        """Like `resolve`, and refuses a path that doesn't exist, naming one that looks the same."""
        target = self.resolve(path)
        with explained(path):
            try:
                target.stat()
            except FileNotFoundError:
                if not (other := lookalike(self.root, target)) or self.hides(other):
                    raise
                name = json.dumps(self.name(other))  # Escaped, to show what the eye would miss.
                raise CallError(f"{path} does not exist, but {name} does.") from None
        return target

    def writable(self, path: str) -> Path:
        """Like `resolve`, and refuses a path where no approval could put a file."""
        target = self.resolve(path)
        with explained(path):
            with suppress(FileNotFoundError):
                mode = target.stat().st_mode
                _require_file(path, mode)
                if not mode & 0o222:
                    raise CallError(f"{path} is read-only.")
            if path.endswith("/"):
                raise CallError(f"{path} names a folder. Add the file's name.")
        return target

    def hides(self, path: Path) -> bool:
        return not any(self.visible([path]))

    def visible(self, paths: Iterable[Path]) -> Iterator[Path]:
        """Yield the paths that are hidden neither by their own name nor by where they lead."""
        places = self.secret_places()
        files = {identity for place in places if (identity := _identity(place))}
        for path in paths:
            target = self._real(path)
            if not (
                any(map(HIDDEN_NAME.fullmatch, self._parts(path) + self._parts(target)))
                or any(_within(target, place) for place in places)
                or is_kept_by_inbox(target)
                or _identity(target) in files  # A hard link.
                or (self._parts(target) and holds_private_key(target))
            ):
                yield path

    def protection(self, path: str, target: Path | None = None) -> str | None:
        """Why writing there needs approval, if it does. `target` is the path, if resolved."""
        target, places = target or self.resolve(path), self.protected_places()
        unresolved = Path(os.path.normpath(self.root / as_on_disk(self.root, path)))
        for form in dict.fromkeys([target, unresolved]):
            for part in self._parts(form):
                if reason := _PROTECTED_NAMES.get(part.casefold()):
                    return f"{path} {reason}"
            if any(_within(form, place) for place in places) or is_inbox(form.parent):
                return f"{path} changes the rules, or runs outside the sandbox"
            if could_be_imported(form, self._setup.project.folder):
                return f"{path} could be imported by a worker, outside the sandbox"
        return None

    def protected_places(self) -> list[Path]:
        """Files and folders, which need not exist, besides those protected for their name."""
        return [self._real(place) for place in self.declared_places()]

    def declared_places(self) -> list[Path]:
        """Like `protected_places`, but links are not followed."""
        places = [*self._setup.protected, self.root / ".git"]
        # A skill or a Git hook is often a link to a file that is kept elsewhere.
        for folder in (*self._setup.protected, self.root / ".git/hooks"):
            places += _links(str(folder), depth=2)
        if not self.root.is_relative_to(_real_once(Path(sys.prefix))):
            places.append(Path(sys.prefix))
        return places

    def open(self, path: str, target: Path | None = None) -> BinaryIO:
        """An ordinary file, for reading. `target` is the path, if resolved."""
        target = target or self.existing(path)
        with explained(path):
            _require_file(path, target.stat().st_mode)
            with self.folder(target.parent) as folder:
                return os.fdopen(os.open(target.name, READ, dir_fd=folder), "rb")

    def write(
        self,
        call: Call,
        path: str,
        content: bytes | Callable[[], bytes],
        target: Path | None = None,
    ) -> None:
        """Replace a file whole or not at all, after a checkpoint, making its folders as needed.

        A function that gives the content may read files: no other write comes in between.
        `target` is what `writable` returned for the path, if the caller has it.
        """
        target = target or self.writable(path)
        # Asked again, since a link may have changed since the call was let through.
        if not call.approved_by and (reason := self.protection(path, target)):
            raise CallError(f"Nothing was written: {reason}, and nobody approved this call.")
        # A new folder must be in one checkpoint only, so making it locks the whole workspace too.
        one_file = not callable(content) and target.parent.is_dir()
        file = self.name(target) if one_file else None
        with self.checkpoints.lock(call, file) as lease, explained(path):
            call.recheck()
            data = content() if callable(content) else content
            if self.checkpoints.cover(call):
                self._record(lease, call, target, data)
            with self.folder(target.parent, make=True) as folder:
                replace(folder, target.name, data)

    def _record(self, lease: Lease, call: Call, target: Path, content: bytes) -> None:
        before, old = None, None
        with suppress(FileNotFoundError), self.folder(target.parent) as folder:
            before, old = look(folder, target.name)
        if same(before, after := Version("file", digest=digest_of(content))):
            return
        made = takewhile(lambda folder: not folder.exists(), target.parents)
        files = [Changed(self.name(folder), None, Version("folder")) for folder in made]
        files.append(Changed(self.name(target), before, after))
        copies = {before.digest: old} if before and old is not None else {}
        self.checkpoints.record_write(lease, self.checkpoints.new(call, files=files), copies)

    @contextmanager
    def folder(self, path: Path, make: bool = False) -> Iterator[int]:
        """Open a resolved folder without following links, since a new one could lead outside."""
        folder = os.open(self.root, os.O_DIRECTORY)
        try:
            for part in path.relative_to(self.root).parts:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(part, dir_fd=folder)
                parent, folder = folder, os.open(part, READ | os.O_DIRECTORY, dir_fd=folder)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def _parts(self, path: Path) -> tuple[str, ...]:
        """Return the names below the root, or none for a path that is outside."""
        depth = len(self.root.parts)
        return path.parts[depth:] if path.parts[:depth] == self.root.parts else ()

    def _real(self, path: Path) -> Path:
        """`real`, with fewer system calls: the root and the folders above it are no links."""
        way, parts = str(self.root), self._parts(path)
        for part in parts:
            if part == ".." or os.path.islink(way := f"{way}/{part}"):  # noqa: PTH114
                return real(path)
        return path if parts else real(path)

    @cached_property
    def _logins(self) -> list[Path]:
        """The places in the workspace that hold logins.

        They include other projects' homes, which have the passwords to approve with.
        """
        if self.tenant:
            return []
        logins = [user_state_path("chordal"), *(Path.home() / name for name in LOGINS)]
        return [place for place in logins if self.root in real(place).parents]

    def secret_places(self) -> list[Path]:
        settings = self._setup.settings
        folders = {self.root, self._setup.project.folder, Path.cwd()}
        fixed = [settings.home, tenants.tenants_folder(settings)]
        places = [*chain.from_iterable(map(_env_files, folders)), *self._logins]
        if (url := settings.database_url or "").startswith("sqlite:///"):
            places += [Path(url.removeprefix("sqlite:///") + end) for end in ("", "-wal", "-shm")]
        # A workspace that was put inside the home is meant to be seen.
        found = (*map(_real_once, fixed), *map(self._real, places))
        return [place for place in found if not f"{self.root.parent}/".startswith(f"{place}/")]


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Words the system's errors for the model, by the path that it gave."""
    try:
        yield
    except FileNotFoundError:
        raise CallError(f"{path} does not exist.") from None
    except OSError as error:
        raise CallError(f"{path}: {error.strerror}.") from None


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `Path.resolve`, it never raises.


@lru_cache(64)
def _real_once(path: Path) -> Path:
    """`real`, cached, for the few folders that don't move while a worker runs."""
    return real(path)


def _links(folder: str, depth: int) -> list[Path]:
    """List the links in a folder, down to this depth."""
    found = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                found.append(Path(entry.path))
            with suppress(OSError):  # A loop of links.
                if depth > 1 and entry.is_dir():
                    found += _links(entry.path, depth - 1)
    return found


def _env_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder) if name.startswith(".env")]  # noqa: PTH208
    return []


def _within(path: Path, place: Path) -> bool:
    """In any letter case, since the disk may not tell them apart."""
    return f"{path}/".casefold().startswith(f"{place}/".casefold())


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _require_file(path: str, mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise CallError(f"{path or '.'} is a folder, not a file.")
    if not stat.S_ISREG(mode):
        raise CallError(f"{path} is a pipe, socket or device, not a file.")
