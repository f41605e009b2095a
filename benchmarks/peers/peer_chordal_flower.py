"""Chordal with task events on, as they are while Flower watches. Flower itself is not counted."""

from collections.abc import Callable

from celery import Celery

import harness
import peer_chordal


def work(args: harness.Args, ready: Callable[[], None]) -> None:
    def watch() -> None:
        Celery(broker=args.server_url).control.enable_events(reply=True, limit=3, timeout=10)
        ready()

    peer_chordal.work(args, watch)


if __name__ == "__main__":
    harness.main(harness.Peer("chordal_flower", peer_chordal.connect, work))
