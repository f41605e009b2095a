"""Keeping a request within what is left of its task's cost limit."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from chordal.core.errors import ContextOverflow, TaskFailed
from chordal.core.limits import Allowance
from chordal.llm.failures import Failure
from chordal.llm.prices import BYTES_PER_TOKEN, Tariff

LONG_REPLY = 16_000
"""Tokens. A higher cap would seldom bind, and would be past the maximum of many models."""
_NAMES = ("max_tokens", "max_completion_tokens")
_NEWER_NAME = re.compile(r"\.(openai|azure)\.com\b")


def caps(
    allowance: Allowance, tariff: Tariff, sent: int, options: Mapping[str, Any], url: str
) -> list[dict[str, int]]:
    """Ways to cap the reply, likeliest first; none if it needs no cap. Raises `TaskFailed` if
    the prompt, of `sent` bytes, leaves nothing for a reply."""
    prompt = sent // BYTES_PER_TOKEN

    def cost(completion: int) -> float:
        return tariff(prompt, 0, completion)  # No provider promises a hit in its cache.

    own = next((name for name in _NAMES if isinstance(options.get(name), int)), None)
    longest = options[own] if own else LONG_REPLY
    if cost(longest) <= allowance.left:
        return []
    if not (tokens := bisect_right(range(1, longest), allowance.left, key=cost)):
        raise allowance.reached(f"the next request would cost about ${cost(1):.2g}")
    names = (own,) if own else _NAMES[::-1] if _NEWER_NAME.search(url) else _NAMES
    return [{name: tokens} for name in names]


def is_refusal_of_cap(failure: Failure) -> bool:
    """The server knows another name for it, has a lower maximum, or adds it to the prompt."""
    named = any(name in str(failure) for name in _NAMES)
    return failure.kind is ContextOverflow or (failure.kind is TaskFailed and named)
