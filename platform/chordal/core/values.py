"""Reaching into JSON values, as references, conditions and mappings do."""

from typing import Any

from pydantic_core import from_json


def pick(value: Any, path: str) -> Any:
    """The part at a path such as `items.0.name`, or `LookupError`. Text is read as JSON."""
    for part in filter(None, path.split(".")):
        try:
            value = from_json(value) if isinstance(value, str) else value
            value = value[int(part) if isinstance(value, list) else part]
        except (TypeError, ValueError):
            raise LookupError(path) from None
    return value
