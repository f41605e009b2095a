"""The engine's coroutines, for tests that have no event loop."""

import inspect
from functools import cache

from chordal import concurrency

_SERVICES = ("chordal.ledger.", "chordal.engine.", "chordal.llm.gateway")


class Blocking:
    """Stands for an object, a class or a module, and waits for whatever its functions return."""

    def __init__(self, target):
        vars(self)["target"] = target

    def __getattr__(self, name):
        value = getattr(self.target, name)
        return Blocking(value) if inspect.isroutine(value) else _wrapped(value)

    @property
    def link(self):
        """A ledger's connection. Only tests look at Redis directly."""
        return Blocking(self.target._link)

    def __setattr__(self, name, value):
        setattr(self.target, name, value)

    def __call__(self, *args, **kwargs):
        value = self.target(
            *(each.target if type(each) is Blocking else each for each in args), **kwargs
        )
        if inspect.isasyncgen(value):
            return concurrency.iterate(value)
        return concurrency.run(value) if inspect.iscoroutine(value) else _wrapped(value)


def _wrapped(value):
    return Blocking(value) if _is_service(type(value)) else value


@cache
def _is_service(cls):
    kinds = cls.__mro__
    return any(kind.__module__.startswith(_SERVICES) for kind in kinds) and any(
        inspect.iscoroutinefunction(member) for kind in kinds for member in vars(kind).values()
    )


def stores_of(client):
    return Blocking(client.aio.stores)
