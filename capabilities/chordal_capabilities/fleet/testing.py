"""Running a repository's tests on a commit, in a copy that ends with the sandbox."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from shlex import quote

from chordal import CallError
from chordal_capabilities.fleet.fleet import Fleet

_COPIES = Path("/tmp/chordal-fleet")
# The commit may be on no branch, so the copy borrows all of the repository's objects.
_COPY = """set -e
copy() {
  git -c safe.directory='*' clone --quiet --shared --no-checkout -- "$1" "$2" 2>/dev/null ||
    { echo "Can't copy $1." >&2; exit 1; }
  echo "$1/objects" > "$2/.git/objects/info/alternates"
  git -C "$2" checkout --quiet --detach "$3"
}
"""
SHOWN_CHARS = 3000


class TestsFailed(CallError):
    pass


def run_tests(fleet: Fleet, name: str, commits: Mapping[str, str]) -> str:
    """Says that they passed or that there are none, or raises. What the repository depends on is
    copied beside it, at the commit given or else at its main branch."""
    states = fleet.states([name, *fleet.registry.upstream(name)])
    if not (command := states[name].test):
        return "it has no tests"
    paths = {each: fleet.registry.paths[each] for each in states}
    common = os.path.commonpath([path.parent for path in paths.values()])
    copies = {each: _COPIES / path.relative_to(common) for each, path in paths.items()}
    script, readable = [_COPY], []
    for each in sorted(states, key=paths.__getitem__):
        data, copy = fleet.git(each).data[0], quote(str(copies[each]))
        commit = commits.get(each) or states[each].tip(states[each].main)
        script.append(f"copy {quote(str(data))} {copy} {commit}")
        readable.append(data)
        if (modules := paths[each] / "node_modules").is_dir() and not modules.is_symlink():
            script.append(f"[ -e {copy}/node_modules ] || ln -s {quote(str(modules))} {copy}")
            readable.append(modules)
    script += [f"cd {quote(str(copies[name]))}", f"exec sh -c {quote(command)}"]
    environment = {_variable(each): str(copy) for each, copy in copies.items()}
    environment["PYTHONPATH"] = ":".join(f"{copy}:{copy}/src" for copy in copies.values())
    finished = fleet.sandbox.run(
        ["sh", "-c", "\n".join(script)],
        fleet.call,
        environment=environment,
        read=readable,
        workspace=False,
        survey=False,
        proxy=fleet.sandbox.proxy,
    )
    if fleet.call.stopped.is_set():
        raise CallError(f"The tests of {name} were cancelled.")
    if not finished.ok:
        output = finished.result().content.rstrip()
        # A failed plan quotes only the beginning of an error, and a test run ends with its verdict.
        verdict = "\n".join(output.splitlines()[-5:])[-350:]
        more = f"\n\nMore of the output:\n{output[-SHOWN_CHARS:]}" * (verdict != output)
        raise TestsFailed(f"The tests of {name} failed at {commits[name][:8]}:\n{verdict}{more}")
    return "its tests passed"


def _variable(name: str) -> str:
    return "FLEET_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
