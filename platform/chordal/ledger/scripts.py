"""Builds the scripts in lua/, and the commands that run them.

A script names its arguments in a comment. These become its Lua locals and its Python keywords:

    -- Arguments: id, delay:number, marks?, members[name, call, hold?]

`:number` converts an argument. One with `?` may be left out, and is false in Lua if it was empty,
None or False. The last may be a list: `ids[]` of texts, or `members[...]` of mappings, which
become tables. A long header goes on in the next comment line after a comma.

`keys.NAME` is replaced by that text from keys.py. Of prelude.lua, a script gets only the
definitions that it uses. Accepted work must be able to end, so scripts also run in a full Redis,
unless they begin with a `#!lua` line of their own.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from hashlib import sha1
from pathlib import Path
from typing import Any, NamedTuple

from chordal.ledger.keys import Keys

Part = str | bytes | int | float
Command = tuple[Part, ...]
ALLOW_OOM = "#!lua flags=allow-oom\n"
sources: dict[Part, str] = {}
"""By hash, for a Redis that doesn't know a script."""


def loaded(text: str) -> str:
    """Remember a script's text, and return its hash."""
    sha = sha1(text.encode(), usedforsecurity=False).hexdigest()
    sources[sha] = text
    return sha


class _Parameter(NamedTuple):
    name: str
    optional: bool
    number: bool

    def read(self, position: int | str) -> str:
        """The Lua expression for its value."""
        value = f"ARGV[{position}]"
        if self.number:
            return f"tonumber({value})"
        return f"{value} ~= '' and {value}" if self.optional else value


def _parameters(text: str) -> list[_Parameter]:
    found = re.findall(r"(\w+)(:number)?(\?)?", text)
    return [_Parameter(name, bool(optional), bool(number)) for name, number, optional in found]


class Script:
    def __init__(self, name: str, keys: Keys) -> None:
        body = _read(name)
        header = re.search(r"^-- Arguments: ((?:.*,\n--)*.*)", body, re.MULTILINE)
        declared = header[1] if header else ""
        listed = re.search(r"(\w+)\[(.*)\]", declared, re.DOTALL)
        self._name = name
        self._fixed = _parameters(declared[: listed.start()] if listed else declared)
        self._list = listed[1] if listed else ""
        self._columns = _parameters(listed[2]) if listed else []
        self._names = {self._list, *(each.name for each in self._fixed)}
        first_line = "#!lua\n" if body.startswith("#!lua\n") else ALLOW_OOM
        text = _prelude_for(body) + self._locals() + body.removeprefix(first_line)
        self.text = first_line + re.sub(
            r"\bkeys\.(\w+)", lambda use: json.dumps(getattr(keys, use[1])), text
        )
        self.sha = loaded(self.text)
        # A cluster routes a script by its declared key. All others share that key's hash tag.
        self._head = ("EVALSHA", self.sha, 1, keys.slot)

    def _locals(self) -> str:
        lines = [f"local {each.name} = {each.read(i)}" for i, each in enumerate(self._fixed, 1)]
        if name := self._list:
            fields = (f"{c.name} = {c.read(f'i + {i}')}" for i, c in enumerate(self._columns))
            item = f"{{{', '.join(fields)}}}" if self._columns else "ARGV[i]"
            loop = f"for i = {len(self._fixed) + 1}, #ARGV, {len(self._columns) or 1}"
            lines.append(f"local {name} = {{}} {loop} do {name}[#{name} + 1] = {item} end")
        return "\n".join([*lines, ""])

    def command(self, arguments: Mapping[str, Any]) -> Command:
        if not self._names.issuperset(arguments):
            raise TypeError(f"{self._name}.lua takes no {sorted(arguments.keys() - self._names)}")
        parts = _values(self._fixed, arguments)
        items = arguments.get(self._list, ())
        if self._columns:
            for item in items:
                parts += _values(self._columns, item)
        else:
            parts += items
        return (*self._head, *parts)


def _values(wanted: list[_Parameter], given: Mapping[str, Any]) -> list[Part]:
    values = [given.get(name) or "" if optional else given[name] for name, optional, _ in wanted]
    return [1 if value is True else value for value in values]


@cache
def script(name: str, prefix: str = "") -> Script:
    return Script(name, Keys(prefix))


def _read(name: str) -> str:
    return (Path(__file__).with_name("lua") / f"{name}.lua").read_text()


def _words(lua: str) -> set[str]:
    """The variables that Lua code may use: its words, less comments, strings and fields."""
    return set(re.findall(r"\w+", re.sub(r"'[^'\n]*'|--.*|(?<!\.)\.\w+", " ", lua)))


@cache
def _definitions() -> list[tuple[set[str], set[str], str]]:
    """What each top-level `local` of the prelude defines and uses, and its text."""
    found = []
    for text in re.split(r"\n(?=local )", re.sub(r"(?m)^--.*\n", "", _read("prelude"))):
        if names := re.match(r"local (?:function )?([\w, ]+)", text):
            found.append((_words(names[1]), _words(text), text.rstrip() + "\n"))
    return found


def _prelude_for(body: str) -> str:
    wanted, kept = _words(body), []
    for defines, uses, text in reversed(_definitions()):  # Each uses only what stands before it.
        if defines & wanted:
            wanted |= uses
            kept.append(text)
    return "".join(reversed(kept))
