"""Redis URLs as hosting services and Celery's manual give them, against a real Redis with TLS."""

import traceback

import pytest
import redis

from chordal import Client, InvalidInput, Settings, connection_url
from chordal.core.errors import Unavailable
from chordal_capabilities import celery_tasks
from chordal_workers.redis_server import free_port
from chordal_workers.testing.cluster import LeashedRedis
from support.plugins import put
from support.programs import require
from support.redis_servers import certificate


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    require("redis-server")
    folder, port = tmp_path_factory.mktemp("tls"), free_port()
    cert, files = certificate(folder)
    server = LeashedRedis(folder / "redis").start(f"tls-port {port}", *files)
    server.tls_url, server.cert = f"rediss://:{server.password}@127.0.0.1:{port}/0", cert
    yield server
    server.stop()


@pytest.mark.parametrize("query", ["", "?ssl_cert_reqs=CERT_REQUIRED", "?ssl_cert_reqs=required"])
def test_the_ledger_and_a_celery_entry_connect_only_if_the_certificate_is_trusted(
    tls, load, monkeypatch, query, unique
):
    monkeypatch.setenv("CHORDAL_REDIS_URL", tls.tls_url + query)
    put("chordal.yaml", f"celery: {{ping: {{task: shop.ping, queue: {unique}}}}}")
    with pytest.raises(Unavailable, match="certificate"), Client() as client:
        client.holds()
    with pytest.raises(Exception, match=r"Nothing was sent.*certificate"):
        load(celery_tasks)("ping")

    monkeypatch.setenv("SSL_CERT_FILE", str(tls.cert))
    with Client() as client:
        assert client.holds() == []
    load(celery_tasks)("ping")
    with redis.Redis.from_url(tls.url) as plain:
        assert plain.llen(unique) == 1


def test_other_options_are_kept_and_verification_can_be_turned_off():
    url = "rediss://:p%23@host/1?ssl_ca_certs=/etc/my%20ca.pem&ssl_cert_reqs="
    assert connection_url(f"{url}CERT_NONE") == f"{url}none"


@pytest.mark.parametrize(
    "password", ["s3cret#tail", "1234#s3cret", "s3cret/x", "1?s3cret", "[s3cret"]
)
def test_a_password_that_breaks_the_url_is_never_shown(password, load):
    url = f"redis://:{password}@127.0.0.1:1/0"
    put("chordal.yaml", f"celery: {{ping: {{task: shop.ping, broker: '{url}'}}}}")
    for attempt in (lambda: Settings.load(redis_url=url), lambda: load(celery_tasks)):
        with pytest.raises(InvalidInput, match="write # as %23") as raised:
            attempt()
        assert "s3cret" not in "".join(traceback.format_exception(raised.value))
        assert "CHORDAL_HOME" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "login"),
    [
        ("redis://host/0", ":a%2F%23%40"),
        ("redis://me@host/0", "me:a%2F%23%40"),
        ("redis://:b@host/0", ":b"),
    ],
)
def test_a_password_that_is_given_apart_completes_the_url(url, login, load):
    settings = Settings.load(redis_url=url, redis_password="a/#@")
    assert settings.redis_url == f"redis://{login}@host/0"


def test_a_password_in_the_urls_query_is_not_replaced(load):
    url = "redis://host/0?password=b"
    assert Settings.load(redis_url=url, redis_password="a").redis_url == url
