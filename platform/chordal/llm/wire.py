"""JSON on the wire. Providers send half surrogate pairs and broken UTF-8, which nothing stores."""

import json
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json


def loads(data: bytes | str) -> Any:
    """Parse JSON or raise `ValueError`. Strings may hold surrogates until `dumps` or `mended`."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        try:
            return json.loads(data if isinstance(data, str) else data.decode(errors="replace"))
        except RecursionError:
            raise ValueError("nested too deeply") from None


def dumps(value: Any) -> bytes:
    """Valid JSON in valid UTF-8, whatever the value's strings and floats hold."""
    try:
        return to_json(value, inf_nan_mode="null")
    except (PydanticSerializationError, UnicodeError):
        text = mended(json.dumps(value, ensure_ascii=False))
        return to_json(from_json(text), inf_nan_mode="null")


def mended(text: str) -> str:
    """Join the halves of surrogate pairs, and replace those that have no partner."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
