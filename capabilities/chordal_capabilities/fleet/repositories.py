"""A fleet's repositories: the project file's list, their manifests and their state."""

import json
import re
import sys
import time
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from chordal import Call, CallError, InvalidInput, Project, Record, Setup, unknown
from chordal_capabilities.git import Repository
from chordal_capabilities.sandbox import Sandbox

MAX_MANIFEST_BYTES = 1_000_000
PINNING = re.compile(r"pyproject\.toml|requirements[\w.-]*\.txt|package\.json")
"""The files, at the top of a repository, in which a release updates a dependent."""
_NUMBER = r"\d(?![\d.]*\.x)[\w.+-]*(?![\w.+*-])"
_MARKS = {"Cargo.toml": "cargo test", "go.mod": "go test ./..."}
_PYTEST = ("pytest.ini", "conftest.py", "test_*.py", "tests/**/test_*.py", "test/**/test_*.py")


def test_command(top: Path) -> str | None:
    if re.search(r"^test\s*:(?!=)", _text(top / "Makefile"), re.M):
        return "make test"
    script = _at(_data(top / "package.json"), "scripts", "test")
    if isinstance(script, str) and "no test specified" not in script:
        return "npm test"
    if any(any(top.glob(pattern)) for pattern in _PYTEST):
        return "pytest -q"
    return next((command for name, command in _MARKS.items() if (top / name).exists()), None)


def package(top: Path) -> str | None:
    python, node = _data(top / "pyproject.toml"), _data(top / "package.json")
    names = (_at(python, "project", "name"), _at(python, "tool", "poetry", "name"))
    return next((name for name in (*names, _at(node, "name")) if isinstance(name, str)), None)


def needs(top: Path) -> set[str]:
    """The packages that it depends on, as `normal` spells them."""
    python, node = _data(top / "pyproject.toml"), _data(top / "package.json")
    lists = [_at(python, "project", "dependencies"), _at(python, "tool", "poetry", "dependencies")]
    lists += [_at(node, "dependencies"), _at(node, "devDependencies")]
    lists += [_text(file).splitlines() for file in top.glob("requirements*.txt")]
    lines = [line for each in lists if isinstance(each, list | dict) for line in each]
    return {normal(m[0]) for line in lines if (m := re.match(r"(@[\w.-]+/)?[\w.-]+", str(line)))}


def normal(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def repinned(file: str, text: str, package: str, version: str) -> str:
    """With each plain pin of the package at the version. A range with two ends is left alone."""
    for pattern in _pins(file, package):
        text = re.sub(pattern, lambda match: match[1] + version, text, flags=re.I | re.M)
    return text


def _pins(file: str, package: str) -> Iterator[str]:
    if file == "package.json":
        yield rf'("{re.escape(package)}"\s*:\s*"(?:[~^]|>=|[^"\n]*#v)?){_NUMBER}(?=")'
        return
    name = "[-_.]+".join(map(re.escape, normal(package).split("-")))
    start = r"[\"']" if file == "pyproject.toml" else r"^\ufeff?[ \t]*"
    start += rf"{name}(?:\[[^\]\n]*\])?[ \t]*"
    yield rf"({start}(?:==|>=|~=)[ \t]*){_NUMBER}(?![ \t]*,)"
    yield rf"({start}@[ \t]*git\+[^\s\"']+@v){_NUMBER}"
    if file == "pyproject.toml":  # Poetry's.
        yield rf'(^{name}[ \t]*=[ \t]*"(?:[~^]|>=)?){_NUMBER}(?=")'


def _text(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and not file.is_symlink() and file.stat().st_size <= MAX_MANIFEST_BYTES:
            return file.read_text("utf-8-sig", "replace")
    return ""


def _data(file: Path) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(_text(file)) if file.suffix == ".json" else tomllib.loads(_text(file))
    return None


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)]
Branch = Annotated[str, Field(pattern=r"^[^\s\x00-\x1f~^:?*\[\\-][^\s\x00-\x1f~^:?*\[\\]*$")]


class Entry(Record):
    path: str = Field(pattern=r"^[^\x00]+$")
    test: str | None = Field(None, pattern=r"\S")
    branch_model: Literal["trunk", "develop-main", "gitflow"] = "trunk"
    depends_on: tuple[Name, ...] = ()
    autonomy: Literal["cautious", "proactive"] | None = None
    main: Branch | None = None
    develop: Branch = "develop"
    remote: Name = "origin"
    package: str | None = Field(None, min_length=1)
    """What its dependents' manifests call it, if not by its name."""


class FleetError(InvalidInput, CallError):
    """A wrong request. A command exits as for bad input, and a call fails with the message."""


class Registry:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.entries = project.section("fleet", dict[Name, Entry]) or {}
        self.dependents: dict[str, list[str]] = {name: [] for name in self.entries}
        self.paths: dict[str, Path] = {}
        owners: dict[Path, str] = {}
        for name, entry in self.entries.items():
            path = Path(entry.path).expanduser() if entry.path[:2] == "~/" else Path(entry.path)
            self.paths[name] = path = (project.folder / path).resolve()
            if (owner := owners.setdefault(path, name)) != name:
                where = project.where("fleet", name, "path")
                raise InvalidInput(f"{where}: {name} and {owner} have the same path.")
            for needed in dict.fromkeys(entry.depends_on):
                if needed not in self.entries:
                    where = project.where("fleet", name, "depends_on")
                    raise InvalidInput(f"{where}: {unknown('repository', needed, self.entries)}")
                self.dependents[needed].append(name)

    def __getitem__(self, name: str) -> Entry:
        if name not in self.entries:
            raise FleetError(unknown("repository", name, self.entries))
        return self.entries[name]

    def chosen(self, names: Iterable[str] | None) -> list[str]:
        """Return the names, or all if none is given. Raises for an unknown name."""
        return [name for name in dict.fromkeys(names or self.entries) if self[name]]

    def upstream(self, name: str) -> list[str]:
        """All that it depends on, directly or not."""
        return _reached(name, lambda each: self[each].depends_on)

    def affected(self, name: str) -> list[str]:
        """All that depends on it, directly or not, in release order."""
        return self.order(_reached(self.chosen([name])[0], self.dependents.__getitem__))

    def order(self, names: Iterable[str] | None = None) -> list[str]:
        """Each after those that it depends on. Raises `FleetError` for a cycle among them."""
        among = dict.fromkeys(self.entries if names is None else names)
        needs = {name: [n for n in self[name].depends_on if n in among] for name in among}
        try:
            return [*TopologicalSorter(needs).static_order()]
        except CycleError as error:
            cycle = error.args[1][::-1]
            where = self.project.where("fleet", cycle[0], "depends_on")
            raise FleetError(f"{where}: a cycle: {' -> '.join(cycle)}.") from None

    def graph(self, name: str | None = None) -> dict[str, Any]:
        order = self.order([name, *self.affected(name)] if name else None)
        repositories = {
            each: {
                "depends_on": self[each].depends_on,
                "dependents": self.dependents[each],
                "upstream": self.upstream(each),
                "affects": self.affected(each),
            }
            for each in ([name] if name else order)
        }
        return {"release_order": order, "repositories": repositories}

    def drawn(self, roots: Iterable[str]) -> Iterator[str]:
        """A tree of dependents under each root. One that is met again is not unfolded again."""
        seen, stack = set(), [(name, "", "") for name in reversed([*roots])]
        while stack:
            name, lead, indent = stack.pop()
            below = self.dependents[name]
            yield lead + name + (" (see above)" if name in seen and below else "")
            if name not in seen:
                seen.add(name)
                for position, each in enumerate(reversed(below)):
                    fork, rail = ("├── ", "│   ") if position else ("└── ", "    ")
                    stack.append((each, indent + fork, indent + rail))


def _reached(start: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    """List all that can be reached from the start. That includes it only on a cycle."""
    found: dict[str, None] = {}
    queue = [start]
    for name in queue:
        new = [each for each in neighbours(name) if each not in found]
        found |= dict.fromkeys(new)
        queue += new
    return [*found]


IDLE_DAYS = 30
MAX_OUTPUT_BYTES = 50_000_000
BATCH = 200
"""Each repository is a mount or two, and bubblewrap slows with the square of their number."""
_PROBE = Path(__file__).with_name("probe.py")


class Tip(Record):
    commit: str
    time: int
    upstream: str | None
    ahead: int
    behind: int
    unpushed: int
    checkout: str | None
    """The folder in which the branch is checked out."""


class Status(Record):
    name: str
    path: str
    error: str | None = None
    branch: str | None = None
    dirty: bool = False
    changed: int = 0
    ahead: int = 0
    behind: int = 0
    last_commit: dict[str, str] | None = None
    tags: tuple[str, ...] = ()
    """Newest first."""
    branches: dict[str, Tip] = {}
    idle: tuple[str, ...] = ()
    test: str | None = None
    main: str = "main"
    work: str = "main"
    """The branch that changes go to between releases."""
    url: str | None = Field(None, exclude=True, repr=False)
    """Of its remote. It may hold a password."""

    def tip(self, branch: str) -> str:
        if branch not in self.branches:
            known = ", ".join([*self.branches][:20]) or "none"
            raise CallError(f"{self.name} has no branch {branch!r}. It has: {known}.")
        return self.branches[branch].commit

    def remote(self) -> str:
        """Return the remote's address without its login."""
        if not self.url:
            raise CallError(f"{self.name} has no remote to push to. Add one, or set its `remote`.")
        return re.sub(r"(?<=://)[^/]*@", "", self.url)

    def summary(self) -> dict[str, Any]:
        """Return the status with its lists cut, so that a model can be shown a whole fleet."""
        facts = self.model_dump(mode="json", exclude_none=True)
        return facts | {"branches": [*self.branches][:50], "tags": self.tags[:5]}


def survey(sandbox: Sandbox, repos: Mapping[str, tuple[Path, Entry]], call: Call) -> list[Status]:
    """A repository that can't be read has an `error`, and doesn't stop the others."""
    found: dict[str, dict[str, Any]] = {}
    folders = {}
    for name, (path, _) in repos.items():
        try:
            if not (path / ".git").exists():
                problem = "is not a Git repository's top folder" if path.exists() else "is missing"
                raise CallError(f"{path} {problem}.")
            data = Repository(sandbox, path, call).data
            folders[name] = [path, *(each for each in data if path not in each.parents)]
        except (CallError, OSError) as error:
            found[name] = {"error": str(error)}
    names = [*folders]
    for batch in (names[at : at + BATCH] for at in range(0, len(names), BATCH)):
        finished = sandbox.run(
            [sys.executable, "-I", "-S", "-c", _PROBE.read_text()],
            call,
            input=json.dumps([[str(repos[n][0]), repos[n][1].remote] for n in batch]).encode(),
            environment={"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none"},
            read=sorted({folder for name in batch for folder in folders[name]}),
            workspace=False,
            survey=False,  # Git would take a hidden file, such as .env.example, for a changed one.
            errors_apart=True,
            output_bytes=MAX_OUTPUT_BYTES,
        )
        if not finished.ok or finished.cut:
            reason = finished.stopped or finished.errors[-500:] or "they have too many refs"
            raise CallError(f"The repositories can't be read: {reason}")
        found.update(zip(batch, json.loads(finished.output), strict=True))
    return [_status(name, *repos[name], found[name]) for name in repos]


def _status(name: str, path: Path, entry: Entry, facts: dict[str, Any]) -> Status:
    status = Status(name=name, path=str(path), **facts)
    if status.error:
        return status
    tips = status.branches
    main = entry.main or next((b for b in ("main", "master", "trunk") if b in tips), "main")
    since = time.time() - IDLE_DAYS * 86400
    here = tips.get(status.branch or "")
    return status.replace(
        dirty=bool(status.changed),
        ahead=here.ahead if here else 0,
        behind=here.behind if here else 0,
        idle=tuple(b for b in tips if tips[b].time < since and b not in (main, entry.develop)),
        test=entry.test or test_command(path),
        main=main,
        work=main if entry.branch_model == "trunk" else entry.develop,
    )


class Fleet:
    def __init__(self, setup: Setup, registry: Registry, call: Call) -> None:
        self.setup, self.registry, self.call = setup, registry, call
        self.sandbox = Sandbox.of(setup)
        self._opened: dict[str, Repository] = {}

    def survey(self, names: Iterable[str] | None = None) -> list[Status]:
        registry = self.registry
        repos = {name: (registry.paths[name], registry[name]) for name in registry.chosen(names)}
        return survey(self.sandbox, repos, self.call)

    def states(self, names: Iterable[str] | None) -> dict[str, Status]:
        """Raises `CallError` unless all can be read."""
        statuses = self.survey(names)
        if broken := next((each for each in statuses if each.error), None):
            raise CallError(f"{broken.name}: {broken.error}")
        return {each.name: each for each in statuses}

    def state(self, name: str) -> Status:
        return self.states([name])[name]

    def git(self, name: str) -> Repository:
        if name not in self._opened:
            self._opened[name] = Repository(self.sandbox, self.registry.paths[name], self.call)
        return self._opened[name]

    def record(self, name: str, *parts: str) -> Path:
        """A file kept in the repository's Git data, where every worker and command finds it."""
        return self.git(name).data[0].joinpath("chordal", *parts)
