"""The settings with which a Celery app uses Chordal's Redis."""

from functools import cache
from typing import Any

from chordal.config.settings import Settings
from chordal.core.errors import InvalidInput
from chordal.core.urls import RedisUrl, has_hash_tag

_FOLLOWER = "chordal_workers.celery.primary"
TIMEOUT_SECONDS = 5
followed: dict[int, tuple[str, str]] = {}
"""URLs and prefixes. An app's options name one by its number, since `celery inspect` shows them."""


def celery_settings(settings: Settings | None = None) -> dict[str, Any]:
    """Return the settings for `app.conf.update` with which a Celery app uses Chordal's Redis.

    The app then follows a failover of Sentinel or a cluster, and a moved slot.
    """
    settings = settings or Settings.load()
    if not settings.redis_url:
        raise InvalidInput("Set CHORDAL_REDIS_URL, or pass `Settings` that have a `redis_url`.")
    parsed, prefix = RedisUrl(settings.redis_url), settings.redis_prefix
    url = parsed.for_celery()
    # With the first alone, the user's CELERY_BROKER_URL would win.
    names = "broker_url", "broker_read_url", "broker_write_url", "result_backend"
    found: dict[str, Any] = dict.fromkeys(names, url)
    options: dict[str, Any] = {"global_keyprefix": prefix}
    if parsed.master or has_hash_tag(prefix):
        options["chordal_primary"] = _number(settings.redis_url, prefix)
        # Or a command that is on its way to a primary that hangs would wait for minutes.
        for timeout in ("socket_timeout", "socket_connect_timeout"):
            options[timeout] = found[f"redis_{timeout}"] = TIMEOUT_SECONDS
        found |= {"result_backend_always_retry": True, "result_backend_max_retries": 5}
        found["broker_transport"] = f"{_FOLLOWER}:Transport"
        found["result_backend"] = f"{_FOLLOWER}:Backend+{url}"
    return found | {
        "broker_transport_options": options,
        "result_backend_transport_options": {**options},
    }


@cache
def _number(url: str, prefix: str) -> int:
    entry = url, prefix
    followed[id(entry)] = entry
    return id(entry)
