"""What a client holds open: Redis, and on first use the archive and the index."""

import getpass
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, cast

from chordal.config.settings import Settings
from chordal.core.files import Files
from chordal.core.reports import History
from chordal.engine.stores import Stores
from chordal.ledger.ledger import Ledger

if TYPE_CHECKING:
    from chordal.archive.store import Archive
    from chordal.config.project import Config
    from chordal.search.memory import Memory

OUTAGE_SECONDS = 30
"""How long a client that has reached Redis once waits for it to come back."""


class Connection:
    """Each part opens on first use, and opening one may block."""

    catch_up_seconds: float = 10
    """How long a search waits for this process's index to catch up with the archive."""

    def __init__(self, settings: Settings, workers: bool, given: Sequence[object] = ()) -> None:
        """`given` has the capabilities and agents that this process is to run itself."""
        self.settings = _for_script(settings) if given else settings
        self._given = given
        self.redis_url = ""
        """Once the stores are open, the URL of their Redis, which may be the embedded one."""
        self._workers = workers
        self._cleanup = ExitStack()
        self._lock = RLock()
        self._opened: dict[str, Any] = {}

    @cached_property
    def stores(self) -> Stores:
        return cast(Stores, self._once("stores", self._open_stores))

    @property
    def memory(self) -> "Memory":
        return cast("Memory", self._once("memory", self._open_memory))

    @property
    def archive(self) -> "Archive":
        return cast("Archive", self._once("archive", self._open_archive))

    @cached_property
    def user(self) -> str:
        """The login name, which is recorded when a caller gives no `by`."""
        return getpass.getuser()

    def config(self) -> "Config":
        from chordal.config.project import Project

        return Project.load(self.settings).config

    def close(self) -> None:
        self._cleanup.close()

    def _once(self, name: str, make: Callable[[], object]) -> object:
        with self._lock:
            if name not in self._opened:
                self._opened[name] = make()
            return self._opened[name]

    def _open_stores(self) -> Stores:
        if not (url := self.settings.redis_url) or self._given:
            (stack,) = entry_points(group="chordal.stack")
            joined = stack.load()(self.settings, self._workers, self._given)
            url = self._cleanup.enter_context(joined)
        self.redis_url = url
        ledger = Ledger.connect(self.settings.model_copy(update={"redis_url": url}), OUTAGE_SECONDS)
        self._cleanup.callback(ledger.close)
        archive = _Lazy(lambda: self.archive)
        files = _Lazy(lambda: self._once("files", self._open_files))
        return Stores(ledger, cast(History, archive), cast(Files, files))

    def _open_files(self) -> Files:
        from chordal.archive.files import FileStore

        return FileStore(self.archive.database, self.settings.files_url)

    def _open_archive(self) -> "Archive":
        from chordal.archive.store import Archive  # SQLAlchemy is slow to import.

        archive = Archive(self.settings.archive_url)
        self._cleanup.callback(archive.close)
        archive.migrate()
        return archive

    def _open_memory(self) -> "Memory":
        from chordal.search.memory import Memory

        parts = self.stores.ledger, self.archive
        memory = Memory(self.settings, self.config().retrieval, *parts, self.catch_up_seconds)
        self._cleanup.callback(memory.close)
        return memory


class _Lazy:
    """Opens a store in the thread that first calls it, and so never on an event loop."""

    def __init__(self, store: Callable[[], object]) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(self._store(), name)(*args, **kwargs)


def _for_script(settings: Settings) -> Settings:
    """A script has a stack of its own, since the project's workers lack its code."""
    if settings.redis_url or "home" in settings.model_fields_set:
        return settings
    file = getattr(sys.modules["__main__"], "__file__", None) or os.getenv("JPY_SESSION_NAME")
    home = settings.home.with_name(f"{settings.home.name}-{Path(file or 'notebook').stem}")
    return settings.model_copy(update={"home": home})
