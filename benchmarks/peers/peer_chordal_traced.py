"""Chordal exporting every trace and its metrics over OTLP, to the mock, which discards them."""

import os
from collections.abc import Callable

import harness
import peer_chordal


def work(args: harness.Args, ready: Callable[[], None]) -> None:
    del os.environ["OTEL_SDK_DISABLED"]
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = args.base_url.removesuffix("/v1")
    peer_chordal.work(args, ready)


if __name__ == "__main__":
    harness.main(harness.Peer("chordal_traced", peer_chordal.connect, work))
