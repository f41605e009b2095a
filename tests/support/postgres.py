"""A real PostgreSQL for tests."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from secrets import token_hex

import psycopg
import pytest

from chordal_workers.redis_server import free_port
from support.programs import missing


def find_programs():
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    candidates = on_path + sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    if not candidates:
        missing("PostgreSQL")
    return candidates[0].parent


class Postgres:
    def __init__(self, programs=None):
        self.programs = programs or find_programs()
        self.port = free_port()
        self.password = token_hex(12)
        # Not under pytest's folder, which `nobody` can't enter. PostgreSQL refuses to be root.
        self.folder = Path(tempfile.mkdtemp(prefix="chordal-postgres-"))
        self._as = {"cwd": self.folder}
        if os.getuid() == 0:
            shutil.chown(self.folder, "nobody")
            self._as["user"] = "nobody"
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        options = "-D data -U chordal -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        command = [self.programs / "initdb", *options.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as)

    def url(self, database="postgres"):
        return f"postgresql://chordal:{self.password}@127.0.0.1:{self.port}/{database}"

    def start(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with (self.folder / "log").open("a") as log:
            command = [self.programs / "postgres", *options]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        deadline = time.monotonic() + 60
        while True:
            try:
                psycopg.connect(self.url()).close()
                return self
            except psycopg.OperationalError:
                running = self.process.poll() is None and time.monotonic() < deadline
                assert running, (self.folder / "log").read_text()
                time.sleep(0.02)

    def stop(self):
        self.process.send_signal(signal.SIGINT)  # Doesn't wait for clients to leave.
        self.process.wait()

    def new_database(self, options=""):
        name = f"test_{token_hex(4)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    return postgres.new_database()
