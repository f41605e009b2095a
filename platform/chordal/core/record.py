"""The base of every record, and the wording of what is wrong with one."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from chordal.core.errors import InvalidInput

Location = tuple[int | str, ...]


class Record(BaseModel):
    """Frozen data. What people write is parsed strictly; what Chordal stored is loaded
    leniently, so that a worker can read the records of a newer one beside it."""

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
            return cls.model_validate(stored, extra="ignore")
        return cls.model_validate_json(stored, extra="ignore")

    def dump(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)

    def plain(self) -> dict[str, Any]:
        """Every field, as JSON's types."""
        return self.model_dump(mode="json")

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def digest(self) -> str:
        return sha256(self.dump()).hexdigest()[:16]


def explain(error: ValidationError, where: Callable[[Location], str]) -> str:
    """One line for each problem. Values are left out, since they may be secrets."""
    lines = []
    for problem in error.errors()[:10]:
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            text = f"unknown field {field!r}"
        else:
            text = f"{field}: " * bool(field) + problem["msg"].removeprefix("Value error, ")
        lines.append(f"{where(problem['loc'])}: {text}")
    return "\n".join(lines)
