"""Flower's defaults for Chordal, however it is started. Its own options still override them."""

import os
from ipaddress import ip_address
from typing import Any

from flower.api.control import TaskRevoke
from flower.api.workers import ListWorkers
from flower.views import BaseHandler

from chordal import wire

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_stock_api = BaseHandler.unauthenticated_api.fget
_stock_queues = BaseHandler.get_active_queue_names


def apply() -> None:
    os.environ.setdefault("FLOWER_ADDRESS", "127.0.0.1")  # It has no login by default.
    # With no login, Flower's Terminate and Refresh buttons need its whole API opened, to every web
    # page too. That API can send chordal.approve, so only these two are opened, to its own pages.
    for handler in (TaskRevoke, ListWorkers):
        handler.unauthenticated_api = property(
            lambda self: _stock_api(self) or _is_own(self.request)
        )
    BaseHandler.get_active_queue_names = _queues


def _is_own(request: Any) -> bool:
    return (
        request.headers.get("Sec-Fetch-Site") == "same-origin"
        and request.host_name in _LOOPBACK
        and ip_address(request.remote_ip).is_loopback
    )


def _queues(handler: Any) -> list[str]:
    """Flower lists the queues that have a worker, but the one that has none is the one to see."""
    return sorted({*_stock_queues(handler), wire.TASKS, wire.CAPABILITIES, wire.APPROVALS})
