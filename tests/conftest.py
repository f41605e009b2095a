import os
import uuid

import pytest
from hypothesis import settings

from chordal_workers.testing.cluster import Cluster, LeashedRedis
from support import samples

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("CHORDAL_", "OPENAI_", "OTEL_"))]:
    del os.environ[name]


@pytest.fixture
def redis_server(tmp_path):
    server = LeashedRedis(tmp_path / "redis").start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The three pools on the sample project. Every test shares it, so none may kill or stop it."""
    with Cluster(tmp_path_factory.mktemp("cluster"), samples.FILES) as cluster:
        yield cluster.start()


@pytest.fixture
def unique():
    """Text that no other test uses, for a prompt, a tenant or a key in the shared cluster."""
    return f"t{uuid.uuid4().hex[:12]}"
