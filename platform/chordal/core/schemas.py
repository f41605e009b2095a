"""The type of an agent's input or output: a signature, a JSON Schema or a Pydantic model.

The text is parsed and never evaluated.
"""

import ast
import json
import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, get_args
from uuid import UUID

import jsonschema_rs
from pydantic import (
    AfterValidator,
    AnyUrl,
    BaseModel,
    BeforeValidator,
    PlainValidator,
    WrapValidator,
)
from pydantic_core import from_json

from chordal.core.arguments import refuse_to_fetch
from chordal.core.capability import Definition
from chordal.core.errors import unknown
from chordal.core.record import JSON_WORDS, adapter_for

Schema = dict[str, Any]
MAX_CHARS = 20_000

_TYPES: dict[str, Schema] = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "list": {"type": "array", "items": {}},
    "dict": {"type": "object"},
    "None": {"type": "null"},
    "Any": {},
}
_NAMES = (*_TYPES, "Literal", "Optional")
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
_FIELD = re.compile(r"(\w+)\s*(?::([^=].*?))?\s*", re.DOTALL)
# A bar goes on with the type if another type follows it. Otherwise a description starts there.
_ANOTHER_TYPE = re.compile(rf" *(?:{'|'.join(_NAMES)}) *(?:[|,=\[\n]|$)")
_NEXT_FIELD = re.compile(r",? *\n *(?=\w+ *:)|, *(?=\w+ *:)|\Z")


def schema_of(signature: str) -> Schema:
    """Turn a signature such as `order: str, cents: int` into a JSON Schema.

    Raises `ValueError`, so that a record's validator can call it and name the place.
    """
    if len(signature) > MAX_CHARS:
        raise ValueError(f"a signature may have at most {MAX_CHARS:,} characters")
    properties: dict[str, Schema] = {}
    for head, default, description in _fields(signature):
        field = _FIELD.fullmatch(head)
        if not field or not field[1].isidentifier():
            raise ValueError(f"expected a field such as `name: str`, not {head[:80]!r}")
        name = field[1]
        if name in properties:
            raise ValueError(f"the field {name!r} appears twice")
        try:
            properties[name] = _property(field[2] or "str", default, description)
        except ValueError as error:
            raise ValueError(f"field {name!r}: {error}") from None
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name, schema in properties.items() if "default" not in schema],
        "additionalProperties": False,
    }


def _fields(text: str) -> Iterator[tuple[str, str | None, str]]:
    """Each field's name with its type, its default and its description."""
    at = 0
    while at < len(text):
        end = _boundary(text, at)
        head, default, description = text[at:end].strip(), None, ""
        if text.startswith("=", end):
            at, end = end + 1, _boundary(text, end + 1)
            default = text[at:end]
        at = end + 1
        if text.startswith("|", end) and (following := _NEXT_FIELD.search(text, at)):
            description = " ".join(text[at : following.start()].split()).rstrip(",")
            at = following.end()
        if head or default or description:
            yield head, default, description


def _boundary(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        mark = token[0]
        depth += (mark in "([{") - (mark in ")]}")
        describes = mark == "|" and not _ANOTHER_TYPE.match(text, token.end())
        if depth <= 0 and (mark in ",=\n" or describes):
            return token.start()
    return len(text)


def _property(type: str, default: str | None, description: str) -> Schema:
    schema = _schema(_syntax(type))
    if default is not None:
        value = _value(_syntax(default))
        if not jsonschema_rs.is_valid(schema, value):
            raise ValueError(f"the default {value!r} doesn't fit the type {type.strip()}")
        schema = schema | {"default": value}
    return schema | {"description": description} if description else schema


def _syntax(text: str) -> ast.expr:
    try:
        if text.count("|") > 100:
            raise SyntaxError
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"can't read {text.strip()[:80]!r}") from None


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in JSON_WORDS:
        return JSON_WORDS[node.id]
    try:
        return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))
    except (ValueError, TypeError):
        raise ValueError(f"{ast.unparse(node)} is not a plain value. Put text in quotes") from None


def _schema(node: ast.expr) -> Schema:
    match node:
        case ast.Name(name) if name in _TYPES:
            return dict(_TYPES[name])
        case ast.Constant(None):
            return {"type": "null"}
        case ast.BinOp(left, ast.BitOr(), right):
            return _union(_schema(left), _schema(right))
        case ast.Subscript(ast.Name("Optional"), inner):
            return _union(_schema(inner), {"type": "null"})
        case ast.Subscript(ast.Name("list"), item):
            return {"type": "array", "items": _schema(item)}
        case ast.Subscript(ast.Name("dict"), ast.Tuple([ast.Name("str"), value])):
            return {"type": "object", "additionalProperties": _schema(value)}
        case ast.Subscript(ast.Name("Literal"), inner):
            values = [*map(_value, inner.elts if isinstance(inner, ast.Tuple) else [inner])]
            kinds = {type(value).__name__ for value in values}
            return (_TYPES.get(kinds.pop(), {}) if len(kinds) == 1 else {}) | {"enum": values}
        case ast.Name(name) | ast.Subscript(ast.Name(name)) if name not in _NAMES:
            raise ValueError(unknown("type", name, _NAMES))
    raise ValueError(
        f"{ast.unparse(node)[:80]} is not a type such as str, list[int], dict[str, float], "
        f"Literal['a', 'b'] or int | None"
    )


def _union(*schemas: Schema) -> Schema:
    return {"anyOf": [option for schema in schemas for option in schema.get("anyOf", [schema])]}


_FORMATS = {
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
    "uri": AnyUrl,
}
"""Read as Pydantic reads them. JSON Schema is stricter, and would refuse a time with no zone."""
_END_OF_THINKING = re.compile(r"</(\w+:)?(think|thinking|thought|reasoning)>|\[/THINK\]")


def as_data(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        if name := next(_validators(value, set()), None):
            raise ValueError(
                f"a model is kept as its JSON Schema, so {name} would never run. Say it with "
                "`Field` constraints, or check the output with the `check` hook"
            )
        value = value.model_json_schema()
    if not isinstance(value, str | dict):
        raise ValueError('expected a signature such as "name: str", or a JSON Schema')
    try:
        schema = schema_for(value)
    except TypeError as error:
        raise ValueError(f"a JSON Schema holds only JSON ({error})") from None
    if schema.get("type") != "object" and "$ref" not in schema:
        raise ValueError(
            'a JSON Schema here needs `type: object`. A signature goes in quotes: "name: str"'
        )
    return value


def _validators(hint: Any, seen: set[type]) -> Iterator[str]:
    if isinstance(hint, AfterValidator | BeforeValidator | PlainValidator | WrapValidator):
        yield getattr(hint.func, "__name__", "its validator")
    parts = [*get_args(hint)]
    if isinstance(hint, type) and issubclass(hint, BaseModel) and hint not in seen:
        seen.add(hint)
        found = hint.__pydantic_decorators__
        for name in (*found.field_validators, *found.model_validators):
            yield f"{hint.__name__}.{name}"
        for field in hint.model_fields.values():
            parts += [field.annotation, *field.metadata]
    for part in parts:
        yield from _validators(part, seen)


Shape = Annotated[str | dict[str, Any], BeforeValidator(as_data)]


def _parses(kind: type, text: str) -> bool:
    try:
        adapter_for(kind).validate_strings(text)
    except ValueError:
        return False
    return True


class _Checker(Definition):
    """Checks `format` too. A capability leaves that to its code, and a shape has no code."""

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return jsonschema_rs.validator_for(
            self.parameters,
            formats={name: partial(_parses, kind) for name, kind in _FORMATS.items()},
            validate_formats=True,
            retriever=refuse_to_fetch,
        )


def _checker(shape: Shape) -> Definition:
    return _compiled(json.dumps(shape))


@lru_cache(maxsize=1024)
def _compiled(text: str) -> Definition:
    shape = json.loads(text)
    checker = _Checker(
        name="shape", parameters=schema_of(shape) if isinstance(shape, str) else shape
    )
    try:
        checker.problem_with({})
    except ValueError as error:
        raise ValueError(f"not a JSON Schema: {str(error).splitlines()[0]}") from None
    return checker


def schema_for(shape: Shape) -> Schema:
    return _checker(shape).parameters


def fields_of(shape: Shape) -> list[str]:
    return [*schema_for(shape).get("properties", ())]


def conform(shape: Shape, value: Any) -> dict[str, Any]:
    """Check a value, and add the default of each top-level field that it leaves out.

    Raises `ValueError` if the value doesn't fit.
    """
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    if problem := _checker(shape).problem_with(value):
        raise ValueError(problem)
    fields = schema_for(shape).get("properties", {}).items()
    return {k: v["default"] for k, v in fields if isinstance(v, dict) and "default" in v} | value


def read(shape: Shape, text: str) -> dict[str, Any]:
    """`conform` for a model's reply, which may follow its thinking, and be in a code fence."""
    try:
        value = _parsed(text)
    except ValueError:
        # Some templates open the thinking in the prompt, so the reply has only the closing tag.
        if not (end := _END_OF_THINKING.search(text)):
            raise
        value = _parsed(text[end.end() :])
    return conform(shape, value)


def _parsed(text: str) -> Any:
    text = text.strip()
    if text.startswith("```"):
        text = text.removeprefix("```").removeprefix("json").removesuffix("```")
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None


def instruction(shape: Shape) -> str:
    schema = json.dumps(schema_for(shape))
    return f"one JSON object, and nothing else, that fits this schema:\n{schema}"
