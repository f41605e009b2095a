import socket
import sys
import traceback
from contextlib import closing

import pytest

from chordal.archive.store import Archive
from chordal.core.errors import InvalidInput, Unavailable
from support.journals import finished

SECRET = "hunter2"


def failure(kind, url):
    """All that a log would show."""
    with pytest.raises(kind) as caught, closing(Archive(url)) as archive:
        archive.migrate()
    return "".join(traceback.format_exception(caught.value))


def test_sqlite_is_opened_on_use_and_commits_to_disk(tmp_path):
    with closing(Archive(f"sqlite:///{tmp_path}/a.db")) as archive:
        assert list(tmp_path.iterdir()) == []
        archive.migrate()
        with archive.database.transaction() as connection:
            assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
            assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2


def test_an_unusable_sqlite_file_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)
    for name, cause in [("notes.txt", "file is not a database"), ("no/a.db", "unable to open")]:
        url = f"sqlite:///{tmp_path / name}"
        assert f"{tmp_path / name}: {cause}" in failure(Unavailable, url)


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://",
        "sqlite:///:memory:",
        SECRET,
        f"mysql://u:{SECRET}@127.0.0.1/db",
        f"postgresql://u:{SECRET}/db",
        f"postgresql://u:a@{SECRET}@127.0.0.1/db",
        f"postgresql://u:a@{SECRET}?b@127.0.0.1/db",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InvalidInput, match="CHORDAL_DATABASE_URL: expected") as caught:
        Archive(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InvalidInput, match=r"chordal\[postgres\]"):
        Archive("postgresql://127.0.0.1/db")


def test_a_wrong_password_is_reported_and_not_shown(postgres):
    message = failure(Unavailable, postgres.url().replace(postgres.password, SECRET))
    assert f"postgresql://127.0.0.1:{postgres.port}/postgres" in message
    assert "password authentication failed" in message
    assert SECRET not in message


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://u@127.0.0.1:{silent.getsockname()[1]}/db"
        assert Archive(url).database.url.query["connect_timeout"] == "5"
        assert "timeout" in failure(Unavailable, f"{url}?connect_timeout=2")


def test_the_archive_outlives_a_server_restart(postgres, postgres_url):
    with closing(Archive(postgres_url.replace("postgresql:", "postgres:"))) as archive:
        archive.migrate()
        postgres.stop()
        postgres.start()
        archive.store([finished("before")])
        postgres.stop()
        try:
            with pytest.raises(Unavailable):
                archive.store([finished("during")])
        finally:
            postgres.start()
        archive.store([finished("during")])
        assert archive.task("before") and archive.task("during")
