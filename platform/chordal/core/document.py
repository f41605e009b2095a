"""YAML and JSON files that people write, with errors that name the file and the line."""

import re
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from chordal.core.errors import InvalidInput
from chordal.core.record import Location, explain

T = TypeVar("T")
# All else is text, as typed. PyYAML's own rules would make 668 of the postcode 01234, 750 of 12:30
# and false of the country NO, and would leave JSON's 1e-05 as text.
_PLAIN = {
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
    "bool": r"[tT]rue|TRUE|[fF]alse|FALSE|[yY]es|[nN]o|[oO]n|[oO]ff",
    "int": r"-?(0|[1-9][0-9]{0,2}(_[0-9]{3})+|[1-9][0-9]*)",
    "float": r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|-?\.inf|\.nan",
}
_RESOLVERS = [
    (f"tag:yaml.org,2002:{kind}", re.compile(rf"({pattern})\Z")) for kind, pattern in _PLAIN.items()
]
# What is hard to see, or to tell from the parser's words.
_STRAY = {
    "\xa0": "Replace the no-break space with a plain one",
    "\t": "Replace the tab with spaces",
    "```": "Remove the code fence",
}


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either set of rules would not read back as text."""

    yaml_implicit_resolvers = {**yaml.SafeDumper.yaml_implicit_resolvers, None: _RESOLVERS}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {None: _RESOLVERS}

    def scan_to_next_token(self) -> None:
        """Between brackets a tab is just a space, as in JSON that is indented with tabs."""
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def construct_scalar(self, node: Any) -> Any:
        """JSON writes an emoji as two escapes, which are one character."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")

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
        except ValueError as error:  # Such as a number of 5,000 digits.
            problem = f"{error}. If this is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


@dataclass(frozen=True)
class Document:
    source: str
    data: Any = None
    _node: yaml.Node | None = None

    @classmethod
    def parse(cls, content: bytes | str, source: str) -> Self:
        try:
            loader = _Loader(content)
            node = loader.get_single_node()
            return cls(source, node and loader.construct_document(node), node)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InvalidInput(f"{source}, line {line}: {error.problem}{_hint(error)}") from None
        except yaml.reader.ReaderError as error:
            if error.encoding == "unicode":
                odd = chr(error.character)
                raise InvalidInput(f"{source}: remove the control character {odd!r}") from None
            raise InvalidInput(f"{source}: not UTF-8 text ({error.reason})") from None
        except RecursionError:
            raise InvalidInput(f"{source}: it is nested too deeply") from None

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


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _hint(error: yaml.MarkedYAMLError) -> str:
    if not (mark := error.problem_mark) or not mark.buffer:
        return ""
    lines = list(enumerate(mark.buffer.splitlines(), 1))
    # The parser often stumbles only on the line after the cause.
    for number, line in reversed(lines[max(mark.line - 1, 0) : mark.line + 1]):
        for stray, advice in _STRAY.items():
            if stray in line:
                return f". {advice} in line {number}."
    return ""
