from pathlib import Path

import pytest

from chordal_workers.testing.cluster import Cluster

PROJECT = Path(__file__).parent / "project"


@pytest.fixture(scope="package")
def office_files():
    return {path.name: path.read_text() for path in PROJECT.iterdir() if path.is_file()}


@pytest.fixture(scope="package")
def office(tmp_path_factory, office_files):
    with Cluster(tmp_path_factory.mktemp("agents"), office_files) as cluster:
        yield cluster.start()
