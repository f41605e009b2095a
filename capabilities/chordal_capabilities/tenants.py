"""Tenants have one workspace, so what one of them leaves there needs keeping from the others."""

from collections.abc import Iterable
from typing import Any

from chordal import Setup
from chordal_capabilities.checkpoints import Checkpoints


def provide_apart(setup: Setup, source: str, functions: Iterable[Any]) -> None:
    """`Setup.provide` for capabilities that see the workspace."""
    functions, objection = [*functions], Checkpoints(setup).foreign
    setup.objections |= {function.__name__: objection for function in functions}
    setup.provide(source, functions)
