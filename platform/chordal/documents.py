"""YAML and JSON files that people write, with errors that name the file and the line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from chordal.core.errors import InvalidInput
from chordal.core.record import Location, explain

T = TypeVar("T")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key: a second `deny:` would silently replace the first."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError as error:  # Such as a date that doesn't exist.
            problem = f"{error}. If this is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


@dataclass(frozen=True)
class Document:
    source: str
    data: Any = None
    _node: yaml.Node | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise InvalidInput(f"{path}: {error.strerror}") from None

    @classmethod
    def parse(cls, content: bytes | str, source: str) -> Self:
        try:
            loader = _Loader(content)
            node = loader.get_single_node()
            return cls(source, node and loader.construct_document(node), node)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InvalidInput(f"{source}, line {line}: {error.problem}") from None
        except yaml.reader.ReaderError as error:
            raise InvalidInput(f"{source}: not UTF-8 text ({error.reason})") from None

    def validate(self, type: type[T], data: Any, under: Location = ()) -> T:
        """Check the part of the document that stands under the given keys."""
        try:
            return TypeAdapter(type).validate_python(data)
        except ValidationError as error:
            raise InvalidInput(explain(error, lambda at: self.where((*under, *at)))) from None

    def where(self, location: Location) -> str:
        node, line = self._node, 0
        for part in location:
            if isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == part:
                        node, line = value, key.start_mark.line
                        break
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                node = node.value[part]
                line = node.start_mark.line
        return f"{self.source}, line {line + 1}"
