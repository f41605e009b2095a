"""The built-ins that run commands and Python in the sandbox."""

import json
import os
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from chordal import Call, CallError, Project, Result, Settings, Setup, capability
from chordal_capabilities.sandbox.bubblewrap import Bubblewrap
from chordal_capabilities.sandbox.process import Finished as Finished
from chordal_capabilities.sandbox.rules import coverage
from chordal_capabilities.sandbox.sandbox import Sandbox as Sandbox
from chordal_capabilities.sandbox.sandbox import backend, hints
from chordal_capabilities.sandbox.settings import MAX_SECONDS, SandboxSettings
from chordal_capabilities.sandbox.settings import Host as Host
from chordal_capabilities.sandbox.stash import Busy
from chordal_capabilities.workspace.tenants import tenants_folder

if TYPE_CHECKING:
    from chordal_capabilities.sandbox.proxy import Proxy

Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]


def load(setup: Setup) -> None:
    sandbox = Sandbox.of(setup)
    # The worker starts bwrap and git by name, outside the sandbox.
    searched = [Path(folder).resolve() for folder in os.get_exec_path()]
    setup.protected += [folder for folder in searched if sandbox.root in folder.parents]
    limit = sandbox.settings.seconds
    sandbox.proxy = _proxy(setup.project, sandbox.settings)

    def ready(call: Call, **_: object) -> None:
        """Raise if no command can run, so that nobody is asked to approve one."""
        if backend(sandbox.settings.backend) is not Bubblewrap:
            own = sandbox.for_call(call)
            survey = partial(own.guard.fence, (), [own.root], [own.root])
            with suppress(Busy), own.stash.lock(call, survey, seconds=0):
                pass

    def objection(call: Call, command: str, **_: object) -> str | None:
        ready(call)
        if _shows_git(command, "init", "clone"):
            return "it makes a `.git`, which can make Git run commands"
        return None

    def run(
        words: list[str], call: Call, seconds: float | None, input: str = "", git: bool = False
    ) -> Result:
        seconds = min(seconds or limit, limit)
        return sandbox.run(
            words, call, input=input.encode(), git=git, proxy=sandbox.proxy, seconds=seconds
        ).result(hints(sandbox.for_call(call).root))

    @capability(
        timeout=sandbox.timeout,
        ask=objection,
        covers=lambda rule, command, **_: coverage(rule, command),
    )
    def run_command(command: str, call: Call, seconds: Seconds | None = None) -> Result:
        """Run a shell command in a sandbox, in the workspace, and return its output. Use it to
        execute programs and scripts, build code and run tests. Nothing keeps running afterwards.

        Args:
            command: A command line for bash.
            seconds: Stop it after this long, if that is sooner than the sandbox's limit.
        """
        shell = shutil.which("bash", path="/usr/bin:/bin") or "/bin/sh"
        words = [shell, "-c", "--", command]
        # Whoever approves a line that shows Git at work has approved its writes to `.git`.
        git = bool(call.approved_by) and _shows_git(command)
        return run(_with_author(words) if git else words, call, seconds, git=git)

    @capability(timeout=sandbox.timeout, ask=ready)
    def run_python(code: str, call: Call, seconds: Seconds | None = None) -> Result:
        """Run Python code in a sandbox, in the workspace, and return what it prints. Use it to
        calculate, and to analyse or convert data.

        Args:
            code: A whole script. No variables are kept between calls.
            seconds: Stop it after this long, if that is sooner than the sandbox's limit.
        """
        return run([sys.executable, "-"], call, seconds, code)

    setup.provide("the built-in sandbox", [run_command, run_python])


def _shows_git(command: str, *verbs: str) -> bool:
    return any(coverage(f"git {verb}", command) in (True, "partly") for verb in verbs or [""])


def _with_author(words: list[str]) -> list[str]:
    """Give a command a global Git author, which commits need. A repository's own still wins."""
    from chordal_capabilities.git.repository import author, global_config

    user = author(global_config())
    name, email = (json.dumps(value, ensure_ascii=False) for value in user.values())
    config = f"[user]\nname = {name}\nemail = {email}\n"
    return ["/bin/sh", "-c", 'printf %s "$0" >~/.gitconfig; exec "$@"', config, *words]


def _proxy(project: Project, settings: SandboxSettings) -> "Proxy | None":
    if not settings.hosts:
        return None
    from chordal_capabilities.sandbox.proxy import Proxy

    def filled(name: str, host: Host) -> Host:
        keys = ("sandbox", "hosts", name)
        headers = {key: project.expand(text, *keys).strip() for key, text in host.headers.items()}
        return host.replace(headers=headers)

    return Proxy({name: filled(name, host) for name, host in settings.hosts.items()})


def check(settings: Settings, project: Project) -> str:
    """For `chordal doctor`: runs a command as an agent would."""
    setup = Setup(settings, project)
    with setup.cleanup:
        sandbox = Sandbox.of(setup)
        if not (finished := sandbox.run(["true"])).ok:
            raise CallError(f"The sandbox can't run a command: {finished.result().content}")
        if backend(sandbox.settings.backend) is Bubblewrap:
            return "Commands run under bubblewrap."
        return (
            "Commands run under landlock. Where a workspace has a `.git` or hidden files, they run "
            f"one at a time, and those paths wait in {tenants_folder(settings)}. Every capability "
            "worker needs that folder, on a disk that lasts."
        )
