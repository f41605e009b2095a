import os

import pytest
from hypothesis import settings

from chordal_workers.redis_server import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("CHORDAL_", "OPENAI_", "OTEL_"))]:
    del os.environ[name]


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path / "redis").start()
    yield server
    server.stop()
