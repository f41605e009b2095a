"""The embedded stack: a Redis and the three pools, shared by the commands of one project.

Each of the two has a keeper, a background process that lives as long as some command is a member.
They are apart because looking at tasks needs no pools, and so that the pools get the environment
of the first command that needs them without it ever being written down.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from chordal.core.errors import ChordalError
from chordal_workers.embedded.membership import Membership

if TYPE_CHECKING:
    from chordal.config.settings import Settings

_early: dict[Path, Membership] = {}


@contextmanager
def join(settings: Settings, workers: bool, given: Sequence[object] = ()) -> Iterator[str]:
    """Yields the URL of the project's Redis. With `workers`, the pools consume by then, with the
    project's files as they are now, and their catalog is published. With capabilities and agents
    `given`, this process is the only worker."""
    if given:
        from chordal_workers.embedded import script

        with connected(settings) as own, script.serve(own, given):
            yield str(own.redis_url)
        return
    redis = Membership(settings.private_home(), "redis")
    with ExitStack() as leave:
        leave.push(redis)
        if workers:  # First, since their imports take longest.
            pools = _early.pop(settings.home, None) or _enter_pools(settings)
            leave.push(pools)
        redis.enter()
        url = redis.wait()["url"]
        if workers:
            from chordal_workers.embedded import pools as embedded_pools

            embedded_pools.settle(settings, pools)
            pools.guard()
        redis.guard()
        yield url


@contextmanager
def connected(settings: Settings, workers: bool = False) -> Iterator[Settings]:
    """The settings with a `redis_url`: the user's own, or else that of the stack, once joined."""
    if settings.redis_url:
        yield settings
        return
    with join(settings, workers) as url:
        yield settings.model_copy(update={"redis_url": url})


@contextmanager
def head_start() -> Iterator[None]:
    """Start the pools early, so that they load while the command is still importing."""
    from chordal.config.settings import Settings

    with suppress(ChordalError, OSError):  # The command will meet it too, and report it.
        if not (settings := Settings.load()).redis_url:
            _early[settings.home] = _enter_pools(settings)
    try:
        yield
    finally:
        while _early:
            _early.popitem()[1].leave()


def _enter_pools(settings: Settings) -> Membership:
    from chordal_workers.embedded import pools as embedded_pools

    pools = Membership(settings.private_home(), "pools")
    pools.enter(embedded_pools.orders(settings))
    return pools
