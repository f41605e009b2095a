"""Pushing from an empty repository that borrows the real one's objects.

So the real one's hooks and config have no say, beyond giving the remote's address.
"""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

from chordal import CallError, Interrupted
from chordal_capabilities.fleet.fleet import Fleet
from chordal_capabilities.fleet.status import Status

_NETWORK = re.compile(r"(https?|ssh)://\w|\w[\w.@-]*:(?!:|//)")


def push(fleet: Fleet, state: Status, refs: Mapping[str, str]) -> str:
    """`refs` gives the object for each full name. All go or none does, and never by force."""
    shown, url, git = state.remote(), state.url or "", fleet.git(state.name)
    with TemporaryDirectory(prefix="chordal-push-") as folder:
        empty = Path(folder)
        _lay_out(empty, git.data[0], sha256=64 in map(len, refs.values()))
        command = ["git", "-c", "core.hooksPath=/dev/null", f"--git-dir={empty}", "push"]
        command += ["--atomic", "--quiet", "--no-follow-tags", "--"]
        specs = [f"{id}:{ref}" for ref, id in refs.items()]
        if _NETWORK.match(url):
            problem = _over_network([*command, url, *specs], fleet.sandbox.settings.seconds)
        else:
            bare = _bare(state)
            # Pushing there runs that repository's hooks, so it happens in the sandbox.
            finished = fleet.sandbox.run(
                [*command, str(bare), *specs],
                fleet.call,
                read=[empty, git.data[0]],
                write=[bare],
                unlocked=[bare],
                workspace=False,
            )
            problem = None if finished.ok else finished.result().content
    if problem:
        raise CallError(f"The push of {state.name} failed: {problem.replace(url, shown)}")
    tracking = f"refs/remotes/{fleet.registry[state.name].remote}/"
    heads = {ref: id for ref, id in refs.items() if ref.startswith("refs/heads/")}
    lines = [f"update {ref.replace('refs/heads/', tracking, 1)} {heads[ref]}\n" for ref in heads]
    git.change(*git.identity(), "update-ref", "--stdin", input="".join(lines))
    return f"{state.name}: pushed {', '.join(ref.split('/', 2)[2] for ref in refs)} to {shown}"


def _lay_out(empty: Path, data: Path, sha256: bool) -> None:
    (empty / "refs").mkdir()
    (empty / "objects" / "info").mkdir(parents=True)
    (empty / "objects" / "info" / "alternates").write_text(f"{data / 'objects'}\n")
    (empty / "HEAD").write_text("ref: refs/heads/main\n")
    config = "[core]\nbare = true\nrepositoryFormatVersion = 1\n"
    (empty / "config").write_text(config + "[extensions]\nobjectFormat = sha256\n" * sha256)
    if (data / "shallow").is_file():
        (empty / "shallow").write_bytes((data / "shallow").read_bytes())


def _bare(state: Status) -> Path:
    url = state.url or ""
    path = (Path(state.path) / (unquote(url[7:]) if url[:7] == "file://" else url)).resolve()
    if path.name == ".git" or not ((path / "HEAD").is_file() and (path / "objects").is_dir()):
        raise CallError(
            f"{state.name} can't be pushed to {state.remote()}. A remote must be a bare "
            f"repository on this machine, or an HTTP, HTTPS or SSH address."
        )
    return path


def _over_network(command: list[str], seconds: float) -> str | None:
    """Outside the sandbox, with the user's own Git config, credentials and SSH keys."""
    environment = os.environ | {"GIT_ALLOW_PROTOCOL": "http:https:ssh", "GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(
            command,
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            start_new_session=True,  # With no terminal, SSH fails where it would ask.
        )
    except subprocess.TimeoutExpired:
        raise Interrupted(f"The remote gave no answer in {seconds:g} s.") from None
    return (
        (done.stderr.decode(errors="replace").strip() or "Git failed.") if done.returncode else None
    )
