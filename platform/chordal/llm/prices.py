"""What a request used, and what that cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chordal.core.limits import Usage
from chordal.core.model import Price

BYTES_PER_TOKEN = 4

Tariff = Callable[[int, int, int], float]
"""US dollars for so many prompt tokens, cached ones among them, and completion tokens."""


@dataclass(frozen=True)
class Listing:
    """What is publicly known of a model."""

    context: int | None = None
    tariff: Tariff | None = None


def flat(price: Price) -> Tariff:
    cached_price = price.input if price.cached_input is None else price.cached_input
    return lambda prompt, cached, completion: (
        ((prompt - cached) * price.input + cached * cached_price + completion * price.output) / 1e6
    )


def look_up(model: str, url: str) -> Listing:
    """At the provider behind this URL, or else at the model's maker."""
    import genai_prices

    snapshot = genai_prices.data_snapshot.get_snapshot()
    for provider_url in (url, None):
        with suppress(LookupError):
            provider, info = snapshot.find_provider_model(model, None, None, provider_url)
            break
    else:
        return Listing()

    def tariff(prompt: int, cached: int, completion: int) -> float:
        used = genai_prices.Usage(
            input_tokens=prompt, cache_read_tokens=cached, output_tokens=completion
        )
        return float(info.calc_price(used, provider).total_price)

    return Listing(info.context_window, tariff)


def usage(reported: Any, tariff: Tariff | None, sent: int, received: Callable[[], int]) -> Usage:
    """What the server doesn't report is estimated from sizes in bytes, so that limits bind."""
    prompt = _count(reported, "prompt_tokens", "input_tokens") or sent // BYTES_PER_TOKEN
    completion = _count(reported, "completion_tokens", "output_tokens")
    total = _count(reported, "total_tokens")
    if not completion and not total:
        completion = received() // BYTES_PER_TOKEN
    # Some providers count reasoning only in the total, and charge for it as output.
    completion = max(completion, total - prompt)
    cost = None
    if tariff:
        details = reported.get("prompt_tokens_details") if isinstance(reported, dict) else None
        cached = _count(details, "cached_tokens") or _count(reported, "prompt_cache_hit_tokens")
        cost = tariff(prompt, min(cached, prompt), completion)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        cost=cost,
    )


def _count(reported: Any, *names: str) -> int:
    for name in names if isinstance(reported, dict) else ():
        if isinstance(count := reported.get(name), int | float) and 0 < count < 1e10:
            return int(count)
    return 0
