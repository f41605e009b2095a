"""From a row's values to those of a schema. CSV cells are text, and nothing is guessed."""

import math
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from chordal.batch.rows import Row
from chordal.core.signature import Schema

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, \xa0\u202f']\d{3})+(\.\d+)?", re.ASCII),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}([. \xa0\u202f']\d{3})+|\d+)(,\d+)?", re.ASCII),
}


def fields(row: Row, schema: Schema) -> dict[str, Any]:
    """The row's values for the schema's fields. Raises `ValueError`."""
    found = {}
    for name, field in schema.get("properties", {}).items():
        if name not in row.values:
            continue
        cell = row.values[name]
        if row.delimiter is None or cell.strip():
            found[name] = value(row, name, field, schema)
        elif name in schema.get("required", ()):
            if not any(option.get("type") == "null" for option in _options(field, schema)):
                raise ValueError(f"{name}: the cell is empty")
            found[name] = None
    return found


def value(row: Row, column: str, field: Any, root: Schema) -> Any:
    if row.delimiter is None:
        return row.values[column]
    try:
        return _convert(row.values[column], [*_options(field, root)], row.delimiter)
    except ValueError as error:
        raise ValueError(f"{column}: {row.values[column][:60]!r} {error}") from None


def _options(field: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """The simple schemas that a value may fit."""
    if not isinstance(field, dict) or depth > 10:
        yield {}
    elif (reference := field.get("$ref", "")).startswith("#/"):
        group, _, name = reference[2:].partition("/")
        yield from _options(root.get(group, {}).get(name), root, depth + 1)
    elif union := field.get("anyOf") or field.get("oneOf"):
        for option in union:
            yield from _options(option, root, depth + 1)
    elif isinstance(field.get("type"), list):
        yield from (field | {"type": type} for type in field["type"])
    else:
        yield field


def _convert(cell: str, options: list[Schema], delimiter: str) -> Any:
    text = cell.strip()
    choices = [choice for option in options for choice in option.get("enum", ())]
    if text in choices:
        return text
    if len(alike := [each for each in choices if str(each).casefold() == text.casefold()]) == 1:
        return alike[0]
    types = {option.get("type", "string") for option in options}
    if "string" in types:
        return cell
    if types & {"integer", "number"} and (number := _number(text, delimiter, types)) is not None:
        return number
    if "boolean" in types and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if types & {"array", "object"}:
        try:
            return from_json(text, allow_inf_nan=False)
        except ValueError:
            raise ValueError('is not JSON, such as ["a", "b"] or {"a": 1}') from None
    raise ValueError("is not true or false" if "boolean" in types else "is not a number")


def _number(text: str, delimiter: str, types: set[str]) -> int | float | None:
    text = text.replace("\u2212", "-")
    # Commas between cells go with a decimal point, yet nobody writes a whole number as 1.000.
    if (either := _EITHER.fullmatch(text)) and not (
        either[1] == "." and delimiter == "," and "number" in types
    ):
        whole, decimal = text.replace(either[1], ""), text.replace(",", ".")
        raise ValueError(f"may mean {whole} or {decimal}. Write {whole} or {decimal}0")
    if not _PLAIN.fullmatch(text):
        if not (point := next((p for p, form in _GROUPED.items() if form.fullmatch(text)), None)):
            return None
        text = re.sub(rf"[^\d+\-{point}]", "", text).replace(",", ".")
    if whole_number := re.fullmatch(r"([+-]?\d{1,100})(\.0*)?", text):
        return int(whole_number[1])
    if "number" not in types:  # Also 1.2E+15, where a spreadsheet has dropped digits.
        raise ValueError("is not a whole number written in full")
    return number if math.isfinite(number := float(text)) else None
