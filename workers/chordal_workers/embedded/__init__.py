"""The embedded stack: a Redis and the three pools, shared by the commands of one project.

Each of the two has a keeper, a background process that lives as long as some command is a member.
They are apart because looking at tasks needs no pools, and so that the pools get the environment
of the first command that needs them without it ever being written down.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from chordal_workers.embedded.membership import Membership

if TYPE_CHECKING:
    from chordal.settings import Settings


@contextmanager
def join(settings: Settings, workers: bool) -> Iterator[str]:
    """Yields the URL of the project's Redis. With `workers`, the pools consume by then, with the
    project's files as they are now, and their catalog is published."""
    home = settings.private_home()
    redis, pools = Membership(home, "redis"), Membership(home, "pools")
    with ExitStack() as leave:
        leave.callback(redis.leave)
        leave.callback(pools.leave)
        if workers:
            from chordal_workers.embedded import agreement

            pools.enter(agreement.orders(settings))  # First, since their imports take longest.
        redis.enter()
        url = redis.wait()["url"]
        if workers:
            agreement.settle(settings, pools)
        yield url
