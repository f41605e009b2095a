"""How a command gets its client."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chordal.client import Client


def connect(workers: bool = False) -> Client:
    """Use it in a `with`. `workers` says whether an embedded stack must run its pools."""
    from chordal.client import Client

    return Client(workers=workers)
