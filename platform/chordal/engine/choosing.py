"""Which model gets a request: by tier, and by which endpoints are up."""

import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TypeVar

from chordal.core import journal, tiers
from chordal.core.errors import InvalidInput, Unavailable
from chordal.core.hook import Turn
from chordal.core.model import Models, ModelSettings

T = TypeVar("T")
SHUN_SECONDS = 30
"""How long a model that was down comes last, so that not every turn waits for it to time out."""


class Choosing:
    def __init__(self, models: Models, entries: Mapping[str, ModelSettings], default: str | None):
        self._models = models
        self._entries = entries
        self._default = default
        self._down_until: dict[str, float] = {}

    def attempt(self, turn: Turn, name: str | None, ask: Callable[[str], T]) -> T:
        """Call `ask` with the model, and with its fallbacks for as long as it is `Unavailable`."""
        name = name or self._default or self._models.resolve(None)
        order = tiers.candidates(name, self._entries, turn.progress)
        wanted = order[0]
        order.sort(key=lambda model: self._down_until.get(model, 0) > time.monotonic())
        if order[0] != wanted:
            reason = f"Model {wanted!r} was down a moment ago. Trying {order[0]!r}."
            turn.record(journal.RETRIED, {"cause": "fallback", "reason": reason})
        for model, following in pairwise(order):
            try:
                return ask(self._usable(turn, model))
            except Unavailable as error:
                self._down_until[model] = time.monotonic() + SHUN_SECONDS
                reason = f"{error} Trying {following!r}."
                turn.record(journal.RETRIED, {"cause": "fallback", "reason": reason})
        return ask(self._usable(turn, order[-1]))

    def _usable(self, turn: Turn, name: str) -> str:
        model = self._models.resolve(name)
        if turn.progress.allowance and not self._models.has_price(model):
            raise InvalidInput(
                f"The task has a cost limit, but {model!r} has no known price. "
                f"Give it a `price` under `models:` in the project file."
            )
        return model
