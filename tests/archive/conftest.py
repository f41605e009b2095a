from contextlib import closing

import pytest

from chordal.archive.store import Archive


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/what? 100%25.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def archive(url):
    with closing(Archive(url)) as archive:
        archive.migrate()
        yield archive
