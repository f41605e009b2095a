"""What a repository's own files say: how it is tested, its package, and what that needs."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_BYTES = 1_000_000
PINNING = re.compile(r"pyproject\.toml|requirements[\w.-]*\.txt|package\.json")
"""The files, at the top of a repository, in which a release updates a dependent."""
_NUMBER = r"\d(?![\d.]*\.x)[\w.+-]*(?![\w.+*-])"
_MARKS = {"Cargo.toml": "cargo test", "go.mod": "go test ./..."}
_PYTEST = ("pytest.ini", "conftest.py", "test_*.py", "tests/**/test_*.py", "test/**/test_*.py")


def test_command(top: Path) -> str | None:
    if re.search(r"^test\s*:(?!=)", _text(top / "Makefile"), re.M):
        return "make test"
    script = _at(_data(top / "package.json"), "scripts", "test")
    if isinstance(script, str) and "no test specified" not in script:
        return "npm test"
    if any(any(top.glob(pattern)) for pattern in _PYTEST):
        return "pytest -q"
    return next((command for name, command in _MARKS.items() if (top / name).exists()), None)


def package(top: Path) -> str | None:
    python, node = _data(top / "pyproject.toml"), _data(top / "package.json")
    names = (_at(python, "project", "name"), _at(python, "tool", "poetry", "name"))
    return next((name for name in (*names, _at(node, "name")) if isinstance(name, str)), None)


def needs(top: Path) -> set[str]:
    """The packages that it depends on, as `normal` spells them."""
    python, node = _data(top / "pyproject.toml"), _data(top / "package.json")
    lists = [_at(python, "project", "dependencies"), _at(python, "tool", "poetry", "dependencies")]
    lists += [_at(node, "dependencies"), _at(node, "devDependencies")]
    lists += [_text(file).splitlines() for file in top.glob("requirements*.txt")]
    lines = [line for each in lists if isinstance(each, list | dict) for line in each]
    return {normal(m[0]) for line in lines if (m := re.match(r"(@[\w.-]+/)?[\w.-]+", str(line)))}


def normal(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def repinned(file: str, text: str, package: str, version: str) -> str:
    """With each plain pin of the package at the version. A range with two ends is left alone."""
    for pattern in _pins(file, package):
        text = re.sub(pattern, lambda match: match[1] + version, text, flags=re.I | re.M)
    return text


def _pins(file: str, package: str) -> Iterator[str]:
    if file == "package.json":
        yield rf'("{re.escape(package)}"\s*:\s*"(?:[~^]|>=|[^"\n]*#v)?){_NUMBER}(?=")'
        return
    name = "[-_.]+".join(map(re.escape, normal(package).split("-")))
    start = r"[\"']" if file == "pyproject.toml" else r"^\ufeff?[ \t]*"
    start += rf"{name}(?:\[[^\]\n]*\])?[ \t]*"
    yield rf"({start}(?:==|>=|~=)[ \t]*){_NUMBER}(?![ \t]*,)"
    yield rf"({start}@[ \t]*git\+[^\s\"']+@v){_NUMBER}"
    if file == "pyproject.toml":  # Poetry's.
        yield rf'(^{name}[ \t]*=[ \t]*"(?:[~^]|>=)?){_NUMBER}(?=")'


def _text(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and not file.is_symlink() and file.stat().st_size <= MAX_BYTES:
            return file.read_text("utf-8-sig", "replace")
    return ""


def _data(file: Path) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(_text(file)) if file.suffix == ".json" else tomllib.loads(_text(file))
    return None


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data
