"""The base of every record, the wording of what is wrong with one, and paths into JSON values."""

import re
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import Annotated, Any, Self

from msgspec import Struct, convert, structs, to_builtins
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from chordal.core.errors import InvalidInput


def pick(value: Any, path: str) -> Any:
    """The part at a path such as `items.0.name`, or `LookupError`. Text is read as JSON."""
    for part in filter(None, path.split(".")):
        try:
            value = from_json(value) if isinstance(value, str) else value
            value = value[int(part) if isinstance(value, list) else part]
        except (TypeError, ValueError):
            raise LookupError(path) from None
    return value


STORED = "stored"
"""The context of a validation by `Record.load`."""
JSON_WORDS = {"true": True, "false": False, "null": None}
"""JSON's constants, which Python's parser reads as names."""
adapter_for: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter[Any])
"""Return a type's adapter. Building one is slow, so each is kept."""
Location = tuple[int | str, ...]
_PLAINER = {
    "tuple_type": "Input should be a list, such as [a, b]",
    "model_type": "Input should be a mapping of fields",
}


class Record(BaseModel):
    """The base class of frozen, validated data. It is a Pydantic model.

    Input from people is parsed strictly. Stored data is loaded leniently, so that a worker can read
    the records of a newer worker.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, data: Any, source: str) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidInput(explain(error, lambda _: source)) from None

    @classmethod
    def load(cls, stored: bytes | str | dict[str, Any]) -> Self:
        if isinstance(stored, dict):
            return cls.model_validate(stored, extra="ignore", context=STORED)
        return cls.model_validate_json(stored, extra="ignore", context=STORED)

    def dump(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)

    def check_size(self, limit: int) -> None:
        """Raise `ValueError` unless the record is JSON of at most this many bytes."""
        if (size := len(storable(self.dump))) > limit:
            raise ValueError(f"it has {size:,} bytes and the limit is {limit:,}")

    def plain(self) -> dict[str, Any]:
        """Return every field, as JSON types."""
        return self.model_dump(mode="json")

    def sparse(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as JSON types."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)

    def digest(self) -> str:
        return sha256(self.dump()).hexdigest()[:16]


class StepRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Frozen data that only Chordal writes, and that each step loads and stores. It checks nothing
    as it is made, and so costs a fraction of a `Record`."""

    @classmethod
    def load(cls, stored: bytes | dict[str, Any]) -> Self:
        fields = stored if isinstance(stored, dict) else from_json(stored)
        return convert(fields, cls, dec_hook=load_record)

    def dump(self) -> bytes:
        return to_json(to_builtins(self, builtin_types=(bytes,), enc_hook=to_jsonable_python))

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)


def load_record(cls: type[Record], stored: Any) -> Record:
    """The `dec_hook` for a struct that has records among its fields."""
    return stored if isinstance(stored, cls) else cls.load(stored)


def as_text(value: object) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def without_surrogates(text: str) -> str:
    """Replace each lone surrogate with `?`, since UTF-8 and JSON can't carry one."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def storable(dump: Callable[[], bytes]) -> bytes:
    """The JSON that `dump` gives. Raises `ValueError` if a journal with it couldn't be read."""
    try:
        stored = dump()
    except PydanticSerializationError as error:
        raise ValueError(f"it can't be stored as JSON ({error})") from None
    try:  # The parser stops at 200 levels, and the journal and the archive add their own.
        from_json(b"[" * 100 + stored + b"]" * 100)
    except ValueError:
        raise ValueError("it is nested more than 100 levels deep") from None
    return stored


def explain(error: ValidationError, where: Callable[[Location], str]) -> str:
    """One line for each problem. Values are left out, since they may be secrets."""
    lines = []
    for problem in error.errors()[:10]:
        if problem["type"] == "default_factory_not_called":  # It only follows from another.
            continue
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            text = f"unknown field {field!r}"
        else:
            message = _PLAINER.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
            text = (f"{field}: " if field else "") + message
        lines.append(f"{where(problem['loc'])}: {text}")
    return "\n".join(lines)


_FORM = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def name_of(value: Any) -> Any:
    """A function or class as its name. Anything else is left for the field to judge."""
    if not (callable(value) and hasattr(value, "__qualname__")):
        return value
    if "<" in value.__qualname__:
        raise ValueError(
            f"workers can't import {value.__qualname__}. Define it at the top level of a module"
        )
    return f"{value.__module__}:{value.__qualname__}"


def is_reference(text: str) -> bool:
    return bool(_FORM.fullmatch(text))


def _well_formed(text: str) -> str:
    if not is_reference(text):
        raise ValueError(f"expected module:attribute, such as my_checks:is_polite, not {text!r}")
    return text


Reference = Annotated[str, BeforeValidator(name_of), AfterValidator(_well_formed)]
