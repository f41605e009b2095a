"""How far a policy rule such as `run_command(git status)` covers a shell command."""

import re
import shlex

from chordal import Coverage

_PIECE = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*+"|\\.|[^'"\\]""", re.DOTALL)
_ASSIGNMENT = re.compile(r"\w+\+?=.*", re.DOTALL)
_SEPARATORS = frozenset(";&|()\n")
# These run text that may have been put together elsewhere.
_INTERPRETERS = {"sh", "bash", "dash", "zsh", "eval", "source", "alias", "trap"}


def coverage(rule: str, command: str) -> Coverage:
    """True only for one plain command that begins with the rule's words."""
    pieces = _PIECE.findall(command.strip(" \t\n"))
    if "".join(pieces) != command.strip(" \t\n"):
        return "perhaps"  # A quote is left open.
    pieces = [piece for piece in pieces if piece != "\\\n"]
    try:
        wanted = shlex.split(rule)
        parts = "".join("\0" if piece in _SEPARATORS else piece for piece in pieces).split("\0")
        commands = [shlex.split(part) for part in parts]
    except ValueError:
        return "perhaps"
    bare = {piece for piece in pieces if len(piece) == 1}
    expands = any(re.search(r"[$`]", piece) for piece in pieces if piece[0] not in "'\\")
    # Quotes mean nothing in a comment, and the shell doesn't split words at a carriage return.
    plain = not expands and bare.isdisjoint("<>#\r") and len(commands) == 1
    if not wanted or (plain and commands[0][: len(wanted)] == wanted):
        return bool(wanted)
    wanted[0] = _program(wanted[0])
    for words in commands:
        while words and _ASSIGNMENT.fullmatch(words[0]):
            del words[0]
        if words and [_program(words[0]), *words[1 : len(wanted)]] == wanted:
            return "partly"
    # As in `xargs rm`, `git -C . push` or `r{m,} x`.
    loose = re.split(r"[\s;&|()<>=]+", re.sub(r"""\\\n|['"\\]""", "", command))
    names = {*loose, *map(_program, loose)}
    patterned = not bare.isdisjoint("*?[{") and (
        wanted[0] in names or any(re.search(r"[*?[{]", words[0]) for words in commands if words)
    )
    if expands or patterned or names.issuperset(wanted) or names & _INTERPRETERS:
        return "perhaps"
    return False


def _program(word: str) -> str:
    return word.rpartition("/")[2]
