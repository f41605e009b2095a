"""The `chordal` fixture under the real pytest-django."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest

MODELS = """
from django.db import models

class Refund(models.Model):
    cents = models.IntegerField(primary_key=True)
"""
CAPABILITIES = """
import os
from django.conf import settings
from chordal import capability
from shop.models import Refund

def provider():
    return "real"

@capability(ask=lambda call, **_: False)
def refund(cents: int, alias: str = "default") -> str:
    "Refund."
    Refund.objects.using(alias).create(cents=cents)
    return f"{provider()} {Refund.objects.count()} {settings.EMAIL_BACKEND}"
"""
TESTS = """
from unittest import mock
import pytest
from chordal import Client
from chordal_workers.testing.model import call
from shop.models import Refund

def refund(chordal, **arguments):
    return chordal.run("Refund.", call("refund", **arguments), capabilities=["refund"])["output"]

@pytest.mark.django_db
def test_a_worker_process_shares_the_test_database(chordal):
    Refund.objects.create(cents=1)
    assert refund(chordal, cents=2) == "real 2 django.core.mail.backends.locmem.EmailBackend"
    assert Refund.objects.count() == 2
    assert "no copy of the database 'other'" in refund(chordal, cents=3, alias="other")
    with Client() as own:
        assert own.tasks()

@pytest.mark.chordal(in_process=MODE)
def test_a_mock_reaches_a_capability(chordal):
    with mock.patch("shop.tools.provider", return_value="mocked"):
        assert refund(chordal, cents=2).startswith("mocked 1")
        if MODE is True:
            chordal.model.script("Again.", call("refund", cents=5))
            sent = chordal.celery.send_task(
                "chordal.run", ["Again."], {"capabilities": ["refund"]}, queue="chordal.tasks"
            )
            assert sent.get(60)["output"].startswith("mocked 2")
"""
NO_TEST_DATABASE = """
import pytest

@pytest.fixture(scope="session")
def django_db_setup():
    pass
"""
SLOW_PLUGINS = ("schemathesis", "langsmith_plugin", "hypothesispytest", "anyio", "valkey")
TABLE = "CREATE TABLE shop_refund (cents integer); INSERT INTO shop_refund VALUES (7)"


def run_pytest(folder, database, *arguments, mode=True, **more):
    databases = {"default": database, "other": database | {"NAME": database["NAME"] + "2"}}
    files = {
        "pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = settings\npythonpath = .\n",
        "settings.py": f"INSTALLED_APPS = ['shop']\nDATABASES = {databases!r}\n",
        "chordal.yaml": "capabilities: [shop.tools]\n",
        ".env": "CHORDAL_REDIS_PREFIX=development:\n",
        "shop/__init__.py": "",
        "shop/models.py": MODELS,
        "shop/tools.py": CAPABILITIES,
        "test_refunds.py": TESTS.replace("MODE", repr(mode)),
    } | {f"{name}.py": text for name, text in more.items()}
    (folder / "shop").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    unused = [f"-pno:{plugin}" for plugin in SLOW_PLUGINS]
    command = [sys.executable, "-m", "pytest", *unused, "--tb=short", *arguments]
    environment = {name: v for name, v in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def sqlite(tmp_path):
    """The development database, which must end as it began."""
    with closing(sqlite3.connect(file := tmp_path / "development.sqlite3")) as connection:
        connection.executescript(TABLE)
        yield {"ENGINE": "django.db.backends.sqlite3", "NAME": str(file)}
        assert connection.execute("SELECT * FROM shop_refund").fetchall() == [(7,)]


def test_on_sqlite(tmp_path, sqlite):
    output = run_pytest(tmp_path, sqlite, mode="all").stdout
    assert "2 passed" in output, output


def test_on_postgresql_under_xdist(tmp_path, postgres):
    with psycopg.connect(postgres.new_database(), autocommit=True) as connection:
        connection.execute(TABLE)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": connection.info.dbname}
        database |= {"HOST": "127.0.0.1", "PORT": postgres.port}
        database |= {"USER": "chordal", "PASSWORD": postgres.password}
        output = run_pytest(tmp_path, database, "-n2").stdout
        assert "2 passed" in output, output
        assert connection.execute("SELECT * FROM shop_refund").fetchall() == [(7,)]


def test_a_set_up_that_makes_no_test_database_is_refused(tmp_path, sqlite):
    output = run_pytest(tmp_path, sqlite, conftest=NO_TEST_DATABASE).stdout
    assert "has made no test database" in output
    assert "2 errors" in output
