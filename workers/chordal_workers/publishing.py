"""What a worker puts in the catalog, and puts back if Redis comes back empty."""

from collections.abc import Callable, Sequence

from chordal.core.capability import DEFAULT_POOL
from chordal.core.errors import InvalidInput
from chordal.engine import schedules
from chordal.engine.stores import Stores
from chordal.ledger import fitness
from chordal.ledger.catalog import PROJECT
from chordal.plugins import Setup
from chordal.project import Project


class Publisher:
    def __init__(self, stores: Stores, archive_identity: str) -> None:
        self._stores = stores
        self._archive_identity = archive_identity
        self._publications: dict[str, Callable[[], None]] = {}

    def project(self, project: Project) -> None:
        """The project file's agents and schedules."""

        def publish() -> None:
            self._stores.catalog.publish(PROJECT, (), project.agents, project.schedules)
            schedules.announce(self._stores, project.schedules)

        self._keep(PROJECT, publish)

    def capabilities(self, setup: Setup, pools: Sequence[str]) -> None:
        """What the plug-ins and capability modules define, now and whenever that changes."""

        def publish() -> None:
            definitions = [each.definition for each in setup.capabilities.values()]
            for pool in pools:
                # The default pool lists them all, so that a call can wait for its pool's worker.
                listed = [each for each in definitions if pool in (DEFAULT_POOL, each.pool)]
                self._stores.catalog.publish(pool, listed, setup.agents, setup.schedules)
            schedules.announce(self._stores, setup.schedules)

        known = {DEFAULT_POOL, *(each.definition.pool for each in setup.capabilities.values())}
        if empty := set(pools) - known:
            raise InvalidInput(f"No capability has pool={min(empty)!r}, so its worker has no work.")
        setup.on_change = publish
        self._keep(pools[0], publish)

    def restore(self) -> None:
        for source, publish in self._publications.items():
            if not self._stores.catalog.has(source):
                fitness.check_archive(self._stores.ledger.link, self._archive_identity)
                publish()

    def _keep(self, source: str, publish: Callable[[], None]) -> None:
        publish()
        self._publications[source] = publish
