"""Which of a workspace's files are secret, and which a worker could import as code."""

import ast
import os
import re
import stat
import sys
from collections.abc import Collection, Container, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from types import ModuleType

READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a FIFO would wait for a writer.
HIDDEN_NAME = re.compile(
    r"\.env.*|\.ssh|\.gnupg|\.aws|\.netrc|\.pgpass|\.pypirc|\.git-credentials"
    r"|\.azure|\.kube|\.vault-token|.*\.(env|tfstate|tfstate\.backup)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|.*\.(pem|key|p8|p12|pfx|ppk|jks|keystore)",
    re.IGNORECASE | re.DOTALL,
)
# Under the user's home, for when Chordal is run there. A project's file of such a name is ordinary.
LOGINS = (
    ".cache/huggingface/token",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh",
    ".docker/config.json",
    ".npmrc",
)
# With what follows the header, so that code which merely mentions one stays readable.
PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])*"
    rb"([A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)"
)
INBOX_MARK = ".taken"
"""An inbox is known by this folder, since only its watcher need have been told where it is."""
INBOX_FOLDERS = frozenset({INBOX_MARK, "done", "failed", "originals"})


def is_inbox(folder: Path) -> bool:
    return os.path.lexists(folder / INBOX_MARK)


def is_kept_by_inbox(path: Path) -> bool:
    return not INBOX_FOLDERS.isdisjoint(path.parts) and any(
        each.name in INBOX_FOLDERS and is_inbox(each.parent) for each in (path, *path.parents)
    )


def holds_private_key(path: Path | str) -> bool:
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with os.fdopen(os.open(path, READ), "rb", 0) as file:
                return bool(PRIVATE_KEY.search(file.read(8192) or b""))
    return False


_CODE = (".py", ".pyc", ".so")
_METADATA = (".dist-info", ".egg-info")  # Their entry points name plug-ins to load.
_last_look: tuple[dict[str, ModuleType], set[Path]] = ({}, set())


def could_be_imported(file: Path, project: Path) -> bool:
    return any(importable([file], project))


def may_matter(name: str) -> bool:
    """Whether a file or folder of this name can bear on what is imported."""
    return name.casefold().endswith((*_CODE, *_METADATA))


def importable(paths: Collection[Path], project: Path, new: Container[Path] = ()) -> Iterator[Path]:
    """Yield the paths that a worker could import. `new` ones are judged as if not there yet."""
    if not paths:
        return
    searched = cache(_searched)
    in_use = cache(lambda folder: {name.casefold() for name in _names_in_use(folder)})
    own = _own_modules()

    @cache
    def is_unclaimed(folder: Path, top: str) -> bool:
        return folder / top in new or all(file in new for file in _sources(folder, top))

    def reaches(folder: Path, path: Path) -> bool:
        parts = [part.casefold() for part in path.relative_to(folder).parts]
        if parts[0].endswith(_METADATA):
            return True
        if path in new and path.is_symlink() and not may_matter(path.name):
            parts.append("__init__.py")  # It may lead to a package, now or later.
        names = [*parts[:-1], parts[-1].partition(".")[0]]
        if not parts[-1].endswith(_CODE) or not all(name.isidentifier() for name in names):
            return False
        top = path.relative_to(folder).parts[0].removesuffix(".py")
        if names[1:] not in ([], ["__init__"]) and _loses_to_python(folder / top):
            return False
        # Libraries try to import optional modules, so any new name may be picked up.
        return names[0] in in_use(folder) or (folder in searched() and is_unclaimed(folder, top))

    for path in paths:
        if path in own:
            yield path
        elif path in new or any(map(may_matter, path.parts)):
            # The project's folder always counts: `celery -A` and `python -m` look there first.
            folders = (searched() | {project}).intersection(path.parents)
            if any(reaches(folder, path) for folder in folders):
                yield path


def imported_places(root: Path, project: Path) -> list[Path]:
    """The modules, whole packages and metadata in and around `root` that could be imported."""
    places = _own_modules_in(root)
    for folder in _searched() | {project}:
        near = folder.is_relative_to(root) or root.is_relative_to(folder)
        if not near or folder.is_relative_to(Path(sys.prefix).resolve()):
            continue
        names = {name.casefold() for name in _names_in_use(folder)}
        for path in folder.glob("*"):
            name = path.name.casefold()
            if name.endswith(_METADATA) or (
                name.partition(".")[0] in names
                and not _loses_to_python(path)
                and (name.endswith(_CODE) or any(_sources(folder, path.name)))
            ):
                places.append(path)
    return places


def _loses_to_python(folder: Path) -> bool:
    """A folder such as `code` or `html` shadows the standard module only as a regular package."""
    return (
        folder.name in sys.stdlib_module_names
        and not folder.is_symlink()
        and not any(folder.glob("__init__.*"))
    )


def _searched() -> set[Path]:
    return {Path(entry).resolve() for entry in sys.path}


def _names_in_use(folder: Path) -> set[str]:
    """Top-level modules that are loaded, or that code loaded from the folder may import later."""
    names = {name.partition(".")[0] for name in sys.modules.copy()} | sys.stdlib_module_names
    pending = _own_modules_in(folder)
    followed: set[str] = set()
    while pending:
        for name in _imports(pending.pop()) - followed:
            followed.add(name)
            pending += _sources(folder, name)
    return names | followed


def _own_modules() -> set[Path]:
    """The files of loaded modules, other than Python's and the installed libraries'."""
    global _last_look
    modules, found = _last_look
    if modules != sys.modules:  # Every write asks, and comparing is far quicker than looking.
        modules = sys.modules.copy()
        installed = (f"{sys.base_prefix}/lib", f"{sys.prefix}/lib")
        files = (getattr(each, "__dict__", {}).get("__file__") for each in modules.values())
        found = {_real(f) for f in files if isinstance(f, str) and not f.startswith(installed)}
        _last_look = modules, found
    return found


def _own_modules_in(folder: Path) -> list[Path]:
    return [file for file in _own_modules() if str(file).startswith(f"{folder}/")]


@cache
def _real(file: str) -> Path:
    return Path(file).resolve()


def _sources(folder: Path, name: str) -> Iterator[Path]:
    """The files that are imported by or under a top-level name."""
    for file in chain([folder / f"{name}.py"], (folder / name).rglob("*.py")):
        parts = file.relative_to(folder).with_suffix("").parts
        if all(map(str.isidentifier, parts)) and file.is_file():
            yield file


def _imports(file: Path) -> set[str]:
    with suppress(OSError, SyntaxError, ValueError):
        return _parsed(file, file.stat().st_ctime_ns)
    return set()


@lru_cache(4096)
def _parsed(file: Path, _version: int) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module.partition(".")[0])
    return names
