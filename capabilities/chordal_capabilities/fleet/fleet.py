"""The registry's repositories, as one call sees them."""

from collections.abc import Iterable
from pathlib import Path

from chordal import Call, CallError, Setup
from chordal_capabilities.fleet.registry import Registry
from chordal_capabilities.fleet.status import Status, survey
from chordal_capabilities.git import Repository
from chordal_capabilities.sandbox import Sandbox


class Fleet:
    def __init__(self, setup: Setup, registry: Registry, call: Call) -> None:
        self.setup, self.registry, self.call = setup, registry, call
        self.sandbox = Sandbox.of(setup)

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
        return Repository(self.sandbox, self.registry.paths[name], self.call)

    def record(self, name: str, *parts: str) -> Path:
        """A file kept in the repository's Git data, where every worker and command finds it."""
        return self.git(name).data[0].joinpath("chordal", *parts)
