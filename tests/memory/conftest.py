import subprocess
import sys

import pytest

from chordal_workers.testing.cluster import WAIT_SECONDS, Cluster
from support.stores import embedded, model_loaded_once, qdrant, store  # noqa: F401

PROJECT = """
capabilities: [shop]
policy: {allow: [remember], deny: [drop_database]}
agents:
  clerk: {description: Refunds and invoices of the shop's orders, memory: true, search: 2}
  poet: {description: Writes poems and songs, search: 0}
  hasty: {input: "a: str, b: str, c: str", search: 0, limits: {seconds: 1}}
  narrow: {only: ["flight_*"], search: 1, input: "origin: str, destination: str"}
  front: {input: "verb: str, what: str", search: 0, next: {auto: [clerk, poet]}}
"""
TOOLS = """
from chordal import CallError, capability

def tool(name, description):
    def run(text: str = "") -> str:
        if text == "wrong":
            raise CallError("no such order")
        return "x" * 40_000 if text == "long" else "done"
    run.__name__, run.__doc__ = name, description
    globals()[name] = capability(effect="read")(run)

tool("refund", "Give money back for an order.")
tool("zq7", "Internal.")
tool("drop_database", "Delete all tables of the database.")
tool("flight_booking", "Reserve a seat on a plane.")
tool("flight_status", "Whether a plane is delayed.")
tool("get_weather", "The weather forecast for a city.")
tool("get_weather2", "The weather forecast for a city.")
for number in range(130):
    tool(f"sensor{number}", f"Gauge {number}.")
"""


@pytest.fixture(scope="package")
def shop(tmp_path_factory):
    files = {"chordal.yaml": PROJECT, "shop.py": TOOLS}
    with Cluster(tmp_path_factory.mktemp("shop"), files) as cluster:
        yield cluster.start_as_one()


@pytest.fixture
def chordal(shop):
    def run(*arguments, code=0):
        done = subprocess.run(
            [sys.executable, "-P", "-m", "chordal_workers", *map(str, arguments)],
            cwd=shop.project,
            env=shop.environment,
            capture_output=True,
            text=True,
            timeout=WAIT_SECONDS,
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done.stderr if code else done.stdout

    return run
