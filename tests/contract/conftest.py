from pathlib import Path

import pytest

from chordal_workers.testing.cluster import Cluster
from support import samples


@pytest.fixture(scope="package")
def their_worker(cluster):
    worker = cluster.spawn(
        "celery",
        *("-A", "their_app", "worker", "--pool=solo", "--loglevel=info"),
        *("--without-mingle", "--without-gossip", "--without-heartbeat"),
        PYTHONPATH=str(Path(__file__).parent),
    )
    yield worker.ready()
    worker.stop()


@pytest.fixture(scope="module", params=["events off", "events on"])
def app(request, cluster, their_worker):
    """A stock client. With task events on, as under Flower, messages take Celery's own path."""

    def switch(command):
        assert len(command(reply=True, limit=3, timeout=60)) == 3

    control = cluster.celery.control
    switch(control.enable_events if request.param == "events on" else control.disable_events)
    yield cluster.celery
    switch(control.disable_events)


@pytest.fixture
def idle_cluster(tmp_path):
    """One whose workers have not started."""
    with Cluster(tmp_path, samples.FILES) as cluster:
        yield cluster
