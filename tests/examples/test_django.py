import os
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg

EXAMPLE = Path(__file__).parents[2] / "examples" / "django"


def test_the_examples_own_tests_pass_on_postgresql(postgres, tmp_path):
    with psycopg.connect(postgres.url(), autocommit=True) as connection:
        connection.execute("CREATE ROLE example LOGIN CREATEDB PASSWORD 'example'")
    server = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGUSER": "example"}
    environment = os.environ | server | {"PGPASSWORD": "example", "DJANGO_SECRET_KEY": "test"}
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    command = [sys.executable, "-m", "pytest", "-p", "no:schemathesis", "--tb=short"]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "4 passed" in run.stdout
