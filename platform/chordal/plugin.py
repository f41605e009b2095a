"""What a capability worker runs: the user's modules and every installed plug-in."""

import logging
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from importlib.metadata import entry_points
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import TYPE_CHECKING, Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from chordal import wrapping
from chordal.concurrency import settled
from chordal.config.project import PLUGINS, Project
from chordal.config.settings import Settings
from chordal.core.agent import DEFAULT_AGENT, Agent
from chordal.core.capability import DEFAULT_POOL, Capability
from chordal.core.code_agent import CODE
from chordal.core.decorator import as_capability, capabilities_in, capability_of
from chordal.core.errors import InvalidInput
from chordal.core.hook import Hook
from chordal.core.policy import Policy, slip_for
from chordal.core.schedule import Schedule
from chordal.core.tenants import Erasure
from chordal.ledger.ledger import Ledger
from chordal.ledger.plugin_state import State
from chordal.process import exit_if_forked
from chordal.revisions import Revisions
from chordal.user_modules import import_user_module

if TYPE_CHECKING:
    from chordal.search.memory import Memory

logger = logging.getLogger(__name__)


def check(project: Project, names: Collection[str]) -> None:
    """Refuse a policy rule or a limit that is misspelt, and warn of one that matches no name."""
    policies: dict[tuple[str, ...], Policy] = {("policy",): project.config.policy}
    policies |= {
        ("agents", agent.name, "policy"): agent.policy.alone
        for agent in project.agents
        if agent.policy
    }
    for keys, policy in policies.items():
        for section, key, glob, meant in policy.unmatched(names):
            problem = f"{project.where(*keys, section, key)}: {glob!r} matches no capability"
            if meant:
                raise InvalidInput(
                    f"{problem}. Did you mean {meant!r}? If it is yet to come, write '{glob}*'."
                )
            logger.warning("%s, so this `%s` entry has no effect yet.", problem, section)
    for glob in project.config.limits:
        if not any(fnmatchcase(name, glob) for name in names):
            problem = f"{project.where('limits', glob)}: {glob!r} matches no capability"
            if meant := slip_for(glob, set(names) - project.config.limits.keys()):
                raise InvalidInput(f"{problem}. Did you mean {meant!r}?")
            logger.warning("%s, so its limits have no effect yet.", problem)


class Setup:
    """What a plug-in's `load` function gets, and adds its capabilities to."""

    memory: "Memory"
    """The index and memory, set by the worker. Nothing is loaded before the first search."""

    def __init__(self, settings: Settings, project: Project) -> None:
        self.settings = settings
        self.project = project
        self.pools: Sequence[str] = (DEFAULT_POOL,)
        """The pools whose calls this worker runs."""
        self.capabilities: dict[str, Capability] = {}
        self.agents: list[Agent] = []
        self.schedules: list[Schedule] = []
        self.hooks: list[Hook] = []
        """Hooks that see every call."""
        self.protected: list[Path] = [project.file, *filter(None, [settings.inbox])]
        """Files and folders that change the rules or run outside the sandbox."""
        self.erasers: list[Callable[[Erasure], object]] = []
        """Each worker calls these when a tenant is forgotten, and again whenever it starts."""
        self.state_names: list[str] = []
        self.cleanup = ExitStack()
        """Closed when the worker stops."""
        self.on_change: Callable[[], None] = lambda: None
        self._sources: dict[str, list[Capability]] = {}
        self._users: dict[int, Capability] = {}
        """By the id of each of the user's capabilities, its copy that is served."""
        self._users_names: set[str] = set()
        self._portal: BlockingPortal | None = None
        self._lock = Lock()

    def provide(self, source: str, values: Iterable[object]) -> None:
        """Add the capabilities of one source. A later call with that source replaces them."""
        found = [found for value in values if (found := capability_of(value))]
        with self._lock:
            sources = self._sources | {source: found}
            named = _by_name(sources).items()
            self.capabilities = {name: self._users.get(id(each), each) for name, each in named}
            self._sources = sources
            self.on_change()

    def _provide_users(self, source: str, values: Sequence[object]) -> None:
        for found in filter(None, map(capability_of, values)):
            self._users[id(found)] = _with_wrapped_reviews(found)
            self._users_names.add(found.definition.name)
        self.provide(source, values)

    def is_users(self, capability: Capability) -> bool:
        """Whether it is the user's code, and not a plug-in's."""
        return capability.definition.name in self._users_names

    def state(self, name: str) -> State:
        """Return a plug-in's own keys in Redis. Call it in `load`, so that `forget` knows them."""
        if name not in self.state_names:
            self.state_names.append(name)
        return self._ledger.plugins.state(name)

    @cached_property
    def _ledger(self) -> Ledger:
        # It connects on first use, so a plug-in also loads where there is no Redis.
        ledger = Ledger.connect(self.settings, patience=60)
        self.cleanup.callback(ledger.close)
        return ledger

    @property
    def portal(self) -> BlockingPortal:
        """An event loop for plug-ins' own connections, for use from any thread."""
        with self._lock:
            self._portal = self._portal or self.cleanup.enter_context(start_blocking_portal())
            return self._portal

    @property
    def names(self) -> set[str]:
        """The names of the capabilities, and of the tools that wrapped agents are known to have."""
        return {*self.capabilities, *(name for code in CODE.values() for name in code.tools)}

    def load(self, given: Sequence[object] = ()) -> None:
        """Import the user's modules, load the plug-ins, and check the project against them.

        `given` has the capabilities and agents of a script that this worker runs in.
        """
        self.project.export_secrets()
        revisions = Revisions(self.project.folder, self.project.config.capabilities)
        for position, name in enumerate(self.project.config.capabilities):
            module = self._import(name, "capabilities", position)
            found = capabilities_in(module)
            revised = [revisions.revised(each, (name, key)) for key, each in found]
            self._provide_users(f"module {name}", revised)
            self.agents += [value for value in vars(module).values() if isinstance(value, Agent)]
            self.schedules += [v for v in vars(module).values() if isinstance(v, Schedule)]
        if wrapper := self.project.config.wrapper:
            self._import(wrapper.partition(":")[0], "wrapper")
        for reference in Agent(hooks=self.project.config.hooks).references:
            self._import(reference.partition(":")[0], "hooks")
        for agent in (*self.project.agents, *self.agents):
            for reference in agent.references:
                self._import(reference.partition(":")[0], "agents", agent.name)
            self.protected += [
                self.project.folder / path for path in (agent.context or {}).values()
            ]
        self._provide_users("the script", given)
        self.agents += [value for value in given if isinstance(value, Agent)]
        for plugin in sorted(entry_points(group=PLUGINS), key=lambda plugin: plugin.name):
            plugin.load()(self)
        self.project.refuse_unread()
        agents = {agent.name: agent for agent in (*self.project.agents, *self.agents)}
        self._refuse_ambiguity(agents)
        callable_agents = agents.keys() - self.capabilities.keys() - {DEFAULT_AGENT}
        self.provide(
            "the agents", (as_capability(agents[name]) for name in sorted(callable_agents))
        )
        for keys in self.project.config.policy.idle_rules(self.capabilities.values()):
            raise InvalidInput(
                f"{self.project.where('policy', *keys)}: this rule would never apply, because the "
                f"capability has no `covers` for the text in brackets. Give its name alone."
            )

    def _refuse_ambiguity(self, agents: dict[str, Agent]) -> None:
        """Refuse an agent that lists a name which is both a capability's and another agent's."""
        shared = agents.keys() & self.capabilities.keys()
        for agent in agents.values():
            for name in sorted(shared & {*agent.capabilities} - {agent.name}):
                raise InvalidInput(
                    f"{self.project.where('agents', agent.name, 'capabilities')}: {agent.name} "
                    f"names {name!r}, which is both an agent and a capability. Rename one."
                )

    def _import(self, name: str, *keys: str | int) -> ModuleType:
        module = import_user_module(self.project.folder, name, self.project.where(*keys))
        # A module can import its neighbours, so its whole package is as good as code.
        top = sys.modules[name.partition(".")[0]]
        self.protected += map(Path, getattr(top, "__path__", None) or [str(top.__file__)])
        return module


def _with_wrapped_reviews(capability: Capability) -> Capability:
    """The functions that run before a call each get the project's wrapper, and may be async."""

    def call(function: Callable[..., Any], *args: Any) -> Any:
        with wrapping.wrapped(), exit_if_forked():
            return settled(function(*args))

    names = ("check", "ask", "preview", "covers", "touches", "computed_defaults")
    found: dict[str, Any] = {name: getattr(capability, name) for name in names}
    changes: dict[str, Any] = {name: partial(call, each) for name, each in found.items() if each}
    return replace(capability, **changes) if changes else capability


def _by_name(sources: dict[str, list[Capability]]) -> dict[str, Capability]:
    capabilities: dict[str, Capability] = {}
    origins: dict[str, str] = {}
    for source, found in sources.items():
        for capability in found:
            name = capability.definition.name
            if capabilities.setdefault(name, capability) is not capability:
                raise InvalidInput(
                    f"Two capabilities are named {name!r}: one from {origins[name]} and one "
                    f"from {source}. Rename one."
                )
            origins.setdefault(name, source)
    return capabilities
