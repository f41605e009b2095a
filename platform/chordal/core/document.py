"""YAML and JSON files that people write, with errors that name the file and the line."""

import re
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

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
_MAX_CORRECTIONS = 1000
_PROSE_KEYS = {"prompt", "task", "system", "instructions", "description", "title", "text", "note"}
_NEXT_LINE_COMMENT = re.compile(r" *\r?\n( +)#\w")
_COMMENT = re.compile(r"([ \t]+)#([^\r\n\0]*)")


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

    def parse_flow_mapping_empty_value(self) -> Any:
        """Refuse a key with no colon: it is the rest of a text that a comma has cut."""
        problem = "between { and }, a comma ends a value. Put text that has commas in quotes"
        token: Any = self.peek_token()
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuse a comment that is likely the rest of the value, as in `Close ticket #42`."""
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.ScalarNode) and not node.style and _is_cut_short(node, index):
            problem = (
                "the # starts a comment, which would cut the text short. Put the text in quotes, "
                'or start a real comment with two spaces and "# "'
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.end_mark)
        return node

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


def _is_cut_short(node: yaml.ScalarNode, key: Any) -> bool:
    text, end = node.end_mark.buffer or "", node.end_mark.pointer or 0
    is_prose = isinstance(key, yaml.ScalarNode) and key.value in _PROSE_KEYS
    if is_prose and node.value and (wrapped := _NEXT_LINE_COMMENT.match(text, end)):
        return bool(len(wrapped[1]) > key.start_mark.column)  # Indented as the text's next line.
    if not (found := _COMMENT.match(text, end)):
        return False
    gap, comment = found.groups()
    if not re.match(r"[^\s#]", comment):  # A usual comment, but for "the # of" and "ticket # 42".
        return is_prose and gap == " " and bool(re.match(r" (of|\d+)\b", comment))
    if is_prose or not node.value:
        return True
    is_one_word = re.fullmatch(r"[^A-Z\s]+", node.value)  # Such as a name, or a choice.
    return node.tag.endswith(":str") and (comment[0].isdigit() or not is_one_word)


@dataclass(frozen=True)
class Document:
    """A parsed YAML or JSON file, whose errors name the file and the line."""

    source: str
    """The file's name in errors."""
    data: Any = None
    """The parsed content."""
    _node: yaml.Node | None = None

    @classmethod
    def parse(cls, content: bytes | str, source: str) -> Self:
        """Parse the content, or raise `InvalidInput`. `source` is its name in errors."""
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
        """Validate data against a type. `under` gives the keys where it stands in the file."""
        adapter = TypeAdapter(type)
        try:
            return adapter.validate_python(data)
        except ValidationError as error:
            for problem in error.errors()[:_MAX_CORRECTIONS]:
                if (meant := self._meant(problem, under)) is not None:
                    data = _replaced(data, problem["loc"], problem["input"], meant)
        try:
            return adapter.validate_python(data)
        except ValidationError as error:
            raise InvalidInput(explain(error, lambda at: self.where((*under, *at)))) from None

    def _meant(self, problem: ErrorDetails, under: Location) -> str | None:
        """The text for a number where text is expected, or for a choice in another letter case."""
        value = problem["input"]
        if problem["type"] == "string_type" and type(value) in (int, float):
            node, _ = self._find((*under, *problem["loc"]))
            if isinstance(node, yaml.ScalarNode) and "[key]" not in problem["loc"]:
                return str(node.value)  # As typed: 1.10 is not 1.1.
            return str(value) if isinstance(value, int) else None
        if problem["type"] in ("literal_error", "enum") and isinstance(value, str):
            return value.lower() if repr(value.lower()) in problem["ctx"]["expected"] else None
        return None

    def where(self, location: Location) -> str:
        return f"{self.source}, line {self._find(location)[1] + 1}"

    def _find(self, location: Location) -> tuple[yaml.Node | None, int]:
        node, line = self._node, 0
        for part in location:
            if isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == str(part):
                        node, line = value, key.start_mark.line
                        break
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                node = node.value[part]
                line = node.start_mark.line
        return node, line


def _replaced(data: Any, location: Location, old: Any, new: str) -> Any:
    """A copy with another value there. A location may also name a branch of a union."""
    if not location:
        return new if data == old else data
    part, rest = location[0], location[1:]
    if isinstance(data, dict) and rest[:1] == ("[key]",):
        return {new if key == old and new not in data else key: data[key] for key in data}
    if isinstance(data, dict) and (keys := [key for key in (part, str(part)) if key in data]):
        return data | {keys[0]: _replaced(data[keys[0]], rest, old, new)}
    if isinstance(data, list) and isinstance(part, int) and part < len(data):
        return [*data[:part], _replaced(data[part], rest, old, new), *data[part + 1 :]]
    return _replaced(data, rest, old, new)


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
