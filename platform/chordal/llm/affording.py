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
SHORT_REPLY = 4096
"""Tokens. Every model can write this many, so a server that refuses such a cap takes none."""
_NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
_ASCII = bytes(range(128))
_NAMES = ("max_tokens", "max_completion_tokens")
_NEWER_NAME = re.compile(r"\.(openai|azure)\.com\b")


def prompt_tokens(body: bytes) -> int:
    """On the high side. Some models take a token for each digit, and most need more for other
    scripts than for English."""
    digits, foreign = len(body.translate(None, _NOT_DIGITS)), len(body.translate(None, _ASCII))
    return digits + foreign // 2 + (len(body) - digits - foreign) // BYTES_PER_TOKEN


def caps(
    allowance: Allowance, tariff: Tariff, body: bytes, options: Mapping[str, Any], url: str
) -> list[dict[str, int]]:
    """Ways to cap the reply, likeliest first; none if it needs no cap. Raises `TaskFailed` if
    the prompt leaves nothing for a reply."""
    prompt = prompt_tokens(body)

    def cost(completion: int) -> float:
        return tariff(prompt, 0, completion)  # No provider promises a hit in its cache.

    own = next((name for name in _NAMES if isinstance(options.get(name), int)), None)
    longest = options[own] if own else LONG_REPLY
    if cost(longest) <= allowance.left:
        return []
    if not (tokens := bisect_right(range(1, longest), allowance.left, key=cost)):
        raise allowance.reached(f"the next request would cost about ${cost(1):.2g}")
    names = (own,) if own else _NAMES[::-1] if _NEWER_NAME.search(url) else _NAMES
    return [{name: tokens} for name in names if own or options.get(name, True) is not None]


def is_refusal_of_cap(failure: Failure) -> bool:
    """The server knows another name for it, has a lower maximum, or adds it to the prompt."""
    named = any(name in str(failure) for name in _NAMES)
    return failure.kind is ContextOverflow or (failure.kind is TaskFailed and named)


def refuse_uncapped(cap: Mapping[str, int], failure: Failure) -> None:
    """For the last refusal. A lower maximum, or a full context, bounds the reply as well."""
    if failure.kind is not ContextOverflow and max(cap.values()) <= SHORT_REPLY:
        raise Failure(
            TaskFailed,
            "it takes no cap on its reply, which could then pass the task's cost limit. To accept "
            "that, give it `options: {max_tokens: null, max_completion_tokens: null}`. "
            f"It said: {failure}",
        )
