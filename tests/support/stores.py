"""The index's stores for tests. Each fixture gives the settings that choose its store.

All are the real engines, but for the Qdrant server, which has qdrant-client's local mode in its
place. Tests share the engines, so each needs a `collection_prefix` of its own.
"""

import subprocess
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from chordal.config.settings import Settings
from chordal.core.memory import EmbeddingSettings
from chordal.search.embeddings.local import LocalModel
from chordal.search.stores import connect
from support.postgres import Postgres, find_programs
from support.programs import missing

STORES = ["embedded", "qdrant", "pgvector", "oceanbase"]


def pgvector_programs():
    """Return the programs of a PostgreSQL that has pgvector: `.ci/run`'s, or the usual one."""
    installed = Path("/opt/chordal-ci/pgvector/bin")
    folder = installed if installed.exists() else find_programs()
    shared = subprocess.check_output([folder / "pg_config", "--sharedir"], text=True).strip()
    if not Path(shared, "extension/vector.control").exists():
        missing("pgvector")
    return folder


@pytest.fixture(scope="session")
def pgvector_server():
    with Postgres(pgvector_programs()) as server:
        yield server


@pytest.fixture(scope="session")
def pgvector(pgvector_server):
    return {"index": "pgvector", "database_url": pgvector_server.new_database()}


@pytest.fixture(scope="session")
def oceanbase(tmp_path_factory):
    chosen = {"index": "oceanbase", "home": tmp_path_factory.mktemp("seekdb")}
    with closing(connect(Settings(**chosen), "held")):  # It keeps seekdb running between tests.
        yield chosen


@pytest.fixture
def qdrant(monkeypatch):
    from chordal.search.stores import qdrant_server

    client = qdrant_server.QdrantClient(":memory:")
    monkeypatch.setattr(client, "create_payload_index", lambda *_: None)  # Local mode has none.
    monkeypatch.setattr(client, "close", lambda: None)
    monkeypatch.setattr(qdrant_server, "connect", lambda *_: client)
    return {"qdrant_url": "http://qdrant.invalid"}


@cache
def _default_model():
    return LocalModel(EmbeddingSettings(), Path())


@pytest.fixture(autouse=True)
def model_loaded_once(monkeypatch):
    """The default embedding model has no state, so one copy serves this process's tests."""

    def load(settings, project):
        return (
            _default_model() if settings == EmbeddingSettings() else LocalModel(settings, project)
        )

    monkeypatch.setattr("chordal.search.embeddings.local.LocalModel", load)


@pytest.fixture
def embedded():
    return {}


@pytest.fixture(params=STORES)
def store(request):
    return request.getfixturevalue(request.param)
