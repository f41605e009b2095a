"""What a request used and what that cost, and keeping it within a cost limit."""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from chordal.core.errors import ContextOverflow, TaskFailed
from chordal.core.limits import Allowance, Usage
from chordal.core.messages import ModelRequest
from chordal.core.model import Price
from chordal.llm.failures import Failure
from chordal.llm.protocols import Tokens, count

BYTES_PER_TOKEN = 4


class Tariff(Protocol):
    def __call__(
        self, prompt: int, cached: int, completion: int, written: int = 0, for_hour: int = 0, /
    ) -> float:
        """The cost in US dollars. `cached` and `written` are the prompt tokens that were read
        from the cache and written to it. `for_hour` are the written ones that stay an hour."""


@dataclass(frozen=True)
class Listing:
    """What is publicly known of a model."""

    context: int | None = None
    tariff: Tariff | None = None


def flat(price: Price) -> Tariff:
    read_price = price.input if price.cached_input is None else price.cached_input
    write_price = price.input if price.cache_write is None else price.cache_write

    def tariff(prompt: int, cached: int, completion: int, written: int = 0, _: int = 0) -> float:
        for_prompt = (prompt - cached - written) * price.input
        for_cache = cached * read_price + written * write_price
        return (for_prompt + for_cache + completion * price.output) / 1e6

    return tariff


def look_up(model: str, url: str) -> Listing:
    """Find a model's listing at the provider behind this URL, or else at the model's maker."""
    import genai_prices

    snapshot = genai_prices.data_snapshot.get_snapshot()
    for provider_url in (url, None):
        with suppress(LookupError):
            provider, info = snapshot.find_provider_model(model, None, None, provider_url)
            break
    else:
        return Listing()

    def tariff(
        prompt: int, cached: int, completion: int, written: int = 0, for_hour: int = 0
    ) -> float:
        used = genai_prices.Usage(
            input_tokens=prompt,
            cache_read_tokens=cached,
            cache_write_tokens=written or None,
            cache_write_1h_tokens=for_hour or None,
            output_tokens=completion,
        )
        return float(info.calc_price(used, provider).total_price)

    return Listing(info.context_window, tariff)


def tokens(reported: Any) -> Tokens:
    """Read the `usage` object of a reply in any protocol. Proxies mix the protocols' names."""
    if not isinstance(reported, dict):
        return Tokens()
    cached = count(reported, "cache_read_input_tokens")
    written = count(reported, "cache_creation_input_tokens")
    # Anthropic's `input_tokens` leaves out these two counts. Every other prompt count has them.
    prompt = count(reported, "prompt_tokens") or count(reported, "input_tokens") + cached + written
    details = reported.get("prompt_tokens_details") or reported.get("input_tokens_details")
    cached = (
        cached
        or count(details, "cached_tokens")
        or count(reported, "prompt_cache_hit_tokens")
        or count(reported, "num_cached_tokens")
    )
    written = written or count(details, "cache_write_tokens")
    for_hour = count(reported, "cache_creation", "ephemeral_1h_input_tokens")

    completion = count(reported, "completion_tokens") or count(reported, "output_tokens")
    details = reported.get("completion_tokens_details") or reported.get("output_tokens_details")
    reasoning = count(details, "reasoning_tokens") or count(details, "thinking_tokens")
    # Some providers count reasoning only in the total, and charge for it as output.
    if (unlisted := count(reported, "total_tokens") - prompt - completion) > 0:
        if not prompt:
            prompt = unlisted
        else:
            reasoning = reasoning or (unlisted if completion else 0)
            completion += unlisted
    return Tokens(prompt, completion, cached, written, reasoning, for_hour)


def usage(counted: Tokens, tariff: Tariff | None, sent: int, received: Callable[[], int]) -> Usage:
    """Price a reply. What the server didn't count is estimated from the sizes in bytes of what
    was sent and received, so that limits bind."""
    prompt = counted.prompt or sent // BYTES_PER_TOKEN
    completion = counted.completion or received() // BYTES_PER_TOKEN
    cached = min(counted.cached, prompt)
    written = min(counted.written, prompt - cached)
    for_hour = min(counted.written_for_hour, written)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        cost=tariff(prompt, cached, completion, written, for_hour) if tariff else None,
        cached_tokens=cached,
        cache_write_tokens=written,
        reasoning_tokens=min(counted.reasoning, completion),
    )


LONG_REPLY = 16_000
"""Tokens. Few replies are longer, so a request waits for no larger reservation."""
LONGEST_REPLY = 128_000
"""Tokens. The most that a model is taken to write, until its server names a lower maximum."""
SHORT_REPLY = 4096
"""Tokens. Every model can write this many, so a server that refuses such a cap takes none."""
_NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
_ASCII = bytes(range(128))
_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Prompt(NamedTuple):
    """A request as it is counted."""

    body: bytes
    """Without its files' data."""
    file_tokens: int = 0

    @property
    def size(self) -> int:
        """The bytes of text that would take as many tokens."""
        return len(self.body) + self.file_tokens * BYTES_PER_TOKEN

    @property
    def tokens(self) -> int:
        return prompt_tokens(self.body) + self.file_tokens


def prompt_tokens(body: bytes) -> int:
    """Estimate a prompt's tokens, on the high side.

    Some models take a token for each digit, and most need more for other scripts than for English.
    """
    digits, foreign = len(body.translate(None, _NOT_DIGITS)), len(body.translate(None, _ASCII))
    return digits + foreign // 2 + (len(body) - digits - foreign) // BYTES_PER_TOKEN


def uncached(prompt: int, completion: int, tariff: Tariff | None) -> Usage:
    """Price a request as if its whole prompt were written to the cache, which costs most."""
    cost = tariff(prompt, 0, completion, prompt) if tariff else None
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        cost=cost,
    )


def longest_reply(request: ModelRequest, options: Mapping[str, Any], usual: int) -> int:
    return request.max_tokens or cap_in(options) or usual


def maximum_in(refusal: Failure, cap: int) -> int:
    """The model's longest reply, from its server's refusal of a higher cap."""
    named = (int(number) for number in re.findall(r"\b\d{4,7}\b", str(refusal)))
    return max(LONG_REPLY, max((number for number in named if number < cap), default=cap // 2))


def cap(
    allowances: Sequence[Allowance], tariff: Tariff | None, sent: Prompt, longest: int
) -> int | None:
    """The most tokens that the reply may have, or None if it needs no cap below `longest`.
    Raises `TaskFailed` if the prompt leaves nothing for a reply."""
    if all(each.unit == "tokens" and each.left > sent.size + longest for each in allowances):
        return None  # The usual case, which needs no count.
    prompt = sent.tokens
    tokens = min(_affordable(each, prompt, longest, tariff) for each in allowances)
    return tokens if tokens < longest else None


def _affordable(allowance: Allowance, prompt: int, longest: int, tariff: Tariff | None) -> int:
    def amount(completion: int) -> float:
        return uncached(prompt, completion, tariff).amount(allowance.unit)

    if amount(longest) <= allowance.left:
        return longest
    if not (tokens := bisect_right(range(1, longest), allowance.left, key=amount)):
        is_cost = allowance.unit == "cost"
        need = f"cost about ${amount(1):.2g}" if is_cost else f"take about {prompt} tokens"
        raise allowance.reached(f"the next request would {need}")
    return tokens


def cap_in(options: Mapping[str, Any]) -> int | None:
    """The cap that an entry's options set, under any protocol's name for it."""
    return next((options[name] for name in _NAMES if isinstance(options.get(name), int)), None)


def is_refusal_of_cap(failure: Failure) -> bool:
    """Say whether the server takes no cap, has a lower maximum, or adds the cap to the prompt."""
    named = any(name in str(failure) for name in _NAMES)
    return failure.kind is ContextOverflow or (failure.kind is TaskFailed and named)


def refuse_uncapped(cap: int, failure: Failure) -> None:
    """Fail, unless a lower maximum or a full context bounds the reply as well as the cap would."""
    if failure.kind is not ContextOverflow and cap <= SHORT_REPLY:
        raise Failure(
            TaskFailed,
            "it takes no cap on its reply, which could then pass the task's limit. To accept "
            "that, give it `options: {max_tokens: null, max_completion_tokens: null}`. "
            f"It said: {failure}",
        )
