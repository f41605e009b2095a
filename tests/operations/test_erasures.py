from contextlib import closing
from pathlib import Path

import pytest

from chordal.archive.memories import Memories
from chordal.archive.store import Archive
from support.journals import NOW, decided, finished


@pytest.fixture(params=["sqlite", "postgresql"])
def archive(request, tmp_path):
    sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/archive.db" if sqlite else request.getfixturevalue("postgres_url")
    with closing(Archive(url)) as archive:
        archive.migrate()
        yield archive


def test_followers_hear_of_an_erasure_and_a_late_store_does_not_undo_it(archive):
    held = decided("h", "a", {"card": "marked"})
    a, b = finished("a", *held, tenant="acme", prompt="marked"), finished("b", created=NOW + 9)
    archive.store([a, b])
    memories = Memories(archive.database)
    cursor = memories.head()[1]
    assert archive.owned_by("acme", 9) == archive.finished_before(NOW + 5, 9) == ["a"]
    assert archive.hold_ids("acme") == {"h"}

    archive.erase(["a", "unknown"])
    archive.store([a])
    archive.scrub()
    assert archive.task("a") is archive.hold("h") is None
    if archive.database.is_sqlite:
        files = Path(str(archive.database)).parent.iterdir()
        assert not [file for file in files if b"marked" in file.read_bytes()]

    namesake = finished("a", created=NOW + 99)
    archive.store([namesake])
    assert archive.task("a") == namesake

    def kept(after, limit):
        changes = memories.task_changes(after, memories.head()[1], limit)
        return [(change.id, bool(change.text)) for change in changes]

    assert kept(cursor, 9) == [("a", False), ("a", True)]
    assert kept(0, 2) == [("b", True), ("a", False)]
