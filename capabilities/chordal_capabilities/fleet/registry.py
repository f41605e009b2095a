"""The project file's `fleet` section, and the graph of its dependencies."""

from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from chordal import InvalidInput, Project, Record, unknown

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
            raise InvalidInput(unknown("repository", name, self.entries))
        return self.entries[name]

    def chosen(self, names: Iterable[str] | None) -> list[str]:
        """These, checked, or else all."""
        return [name for name in dict.fromkeys(names or self.entries) if self[name]]

    def upstream(self, name: str) -> list[str]:
        """All that it depends on, directly or not."""
        return _reached(name, lambda each: self[each].depends_on)

    def affected(self, name: str) -> list[str]:
        """All that depends on it, directly or not, in release order."""
        return self.order(_reached(self.chosen([name])[0], self.dependents.__getitem__))

    def order(self, names: Iterable[str] | None = None) -> list[str]:
        """Each after those that it depends on. Raises `InvalidInput` for a cycle among them."""
        among = dict.fromkeys(self.entries if names is None else names)
        needs = {name: [n for n in self[name].depends_on if n in among] for name in among}
        try:
            return [*TopologicalSorter(needs).static_order()]
        except CycleError as error:
            cycle = error.args[1][::-1]
            where = self.project.where("fleet", cycle[0], "depends_on")
            raise InvalidInput(f"{where}: a cycle: {' -> '.join(cycle)}.") from None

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
            yield lead + name + " (see above)" * bool(name in seen and below)
            if name not in seen:
                seen.add(name)
                for position, each in enumerate(reversed(below)):
                    fork, rail = ("├── ", "│   ") if position else ("└── ", "    ")
                    stack.append((each, indent + fork, indent + rail))


def _reached(start: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    """It includes the start only if that is on a cycle."""
    found: dict[str, None] = {}
    queue = [start]
    for name in queue:
        new = [each for each in neighbours(name) if each not in found]
        found |= dict.fromkeys(new)
        queue += new
    return [*found]
