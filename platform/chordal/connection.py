"""What a client holds open: Redis, and on first use the archive and the index."""

import getpass
from contextlib import ExitStack
from functools import cached_property
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Self

from chordal.core.catalog import Catalog
from chordal.core.errors import Unavailable
from chordal.engine.stores import Stores
from chordal.ledger.link import Link
from chordal.ledger.transitions import Ledger
from chordal.settings import Settings

if TYPE_CHECKING:
    from chordal.archive.store import Archive
    from chordal.memory.service import Memory
    from chordal.project import Config

OUTAGE_SECONDS = 30
"""How long a client that has reached Redis once waits for it to come back."""


class Connection:
    catch_up_seconds: float = 10
    """How long a search waits for this process's index to catch up with the archive."""

    def __init__(
        self, settings: Settings | None = None, *, workers: bool = True, **overrides: Any
    ) -> None:
        self.settings = settings or Settings.load(**overrides)
        with ExitStack() as cleanup:
            url = self.settings.redis_url
            if not url:
                (stack,) = entry_points(group="chordal.stack")
                url = cleanup.enter_context(stack.load()(self.settings, workers))
            link = Link(url)
            cleanup.callback(link.close)
            link("PING")
            link.patience = OUTAGE_SECONDS
            self.stores = Stores(
                Ledger(link, keep_seconds=self.settings.result_seconds), lambda: self._archive
            )
            self._cleanup = cleanup.pop_all()

    @cached_property
    def _archive(self) -> "Archive":
        from chordal.archive.store import Archive  # SQLAlchemy is slow to import.

        archive = Archive(self.settings.archive_url)
        self._cleanup.callback(archive.close)
        archive.migrate()
        return archive

    @cached_property
    def memory(self) -> "Memory":
        """Notes and past tasks. A search loads the embedding model into this process."""
        from chordal.memory.service import Memory

        parts = self.stores.ledger.link, self.stores.catalog, self._archive
        memory = Memory(self.settings, self._config().retrieval, *parts, self.catch_up_seconds)
        self._cleanup.callback(memory.close)
        return memory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @cached_property
    def user(self) -> str:
        """Who decides, where a caller names nobody."""
        return getpass.getuser()

    def catalog(self) -> Catalog:
        return self.stores.catalog.current()

    def published_catalog(self) -> Catalog:
        if not (catalog := self.catalog()).published:
            raise Unavailable("There is no catalog yet. Start a capability worker, which makes it.")
        return catalog

    def _config(self) -> "Config":
        from chordal.project import Project

        return Project.load(self.settings).config
