"""Every Python example runs: a page's blocks in order, against the README's own project."""

import base64
import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from celery import Celery
from standardwebhooks import Webhook

from chordal_workers.testing.cluster import Cluster
from chordal_workers.testing.model import call
from support.manual import PAGES, blocks

README = PAGES[:1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    files = {
        block.text.split()[1]: block.text
        for block in blocks("python", "yaml", pages=README)
        if block.text.startswith("# ")
    }
    files["chordal.yaml"] += "models: {local: {model: scripted}}\n"
    with Cluster(tmp_path_factory.mktemp("manual"), files) as cluster:
        cluster.model.script("Refund order A1.", call("refund", order="A1", cents=8000))
        yield cluster.start_as_one()


def an_open_hold(cluster):
    cluster.holds(cluster.submit("Refund order A1.", capabilities=["refund"]))
    return {}


def a_signed_request(cluster):
    secret, now, body = base64.b64encode(b"secret").decode(), datetime.now(UTC), json.dumps({})
    headers = {
        "webhook-id": "1",
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign("1", now, body),
    }
    return {"secret": secret, "request": SimpleNamespace(body=body, headers=headers)}


# What a page takes for granted, besides `client` and the Redis URL.
GIVEN = {"holds.md": an_open_hold, "notifications.md": a_signed_request}
# What its examples then print.
PRINTED = {
    "README.md": "Refund $80 of order A-17.",
    "python.md": "Refunded 8000 cents of A1.",
    "holds.md": "refund {'order': 'A1', 'cents': 8000}",
}


@pytest.mark.parametrize(
    "page", dict.fromkeys(block.page for block in blocks("python")), ids=lambda page: page.name
)
def test_python_examples_run(page, cluster, monkeypatch, capsys):
    monkeypatch.chdir(cluster.project)
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    url = cluster.redis.url
    names = {"__name__": "example", "client": cluster.client, "URL": url, "REDIS_URL": url}
    names |= GIVEN.get(page.name, lambda _: {})(cluster)
    try:
        for block in blocks("python", pages=[page]):
            names["client"] = cluster.client  # An earlier block may have closed its own.
            exec(compile("\n" * (block.line - 1) + block.text, page, "exec"), names)
    finally:
        for app in [value for value in names.values() if isinstance(value, Celery)]:
            app.backend.result_consumer.stop()
            app.backend.result_consumer.subscribed_to.clear()
            app.close()
    assert PRINTED.get(page.name, "") in capsys.readouterr().out
