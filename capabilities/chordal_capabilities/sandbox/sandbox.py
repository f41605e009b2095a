"""Running a program that nobody has vouched for."""

import copy
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

from chordal import Call, CallError, InvalidInput, Setup
from chordal_capabilities.sandbox.bubblewrap import Bubblewrap
from chordal_capabilities.sandbox.guard import Guard
from chordal_capabilities.sandbox.launcher import MFD_CLOEXEC, libc
from chordal_capabilities.sandbox.process import Finished, Output, watch
from chordal_capabilities.sandbox.settings import Confinement, SandboxSettings
from chordal_capabilities.sandbox.stash import Stash
from chordal_capabilities.workspace import Workspace, real, tenants

if TYPE_CHECKING:
    from chordal_capabilities.sandbox.proxy import Proxy

_MANAGED = ("~/.local/share/uv/python", "~/.pyenv/versions")
_SOURCES = ("platform/chordal", "workers/chordal_workers", "capabilities/chordal_capabilities")


def activated() -> Path | None:
    """Return the virtual environment that was active when the worker started.

    Its programs are on the worker's `PATH`, so they are protected. An inactive environment in the
    workspace is not protected, and a `git` written there would pass for the real one.
    """
    if name := os.environ.get("VIRTUAL_ENV"):
        folder = Path(name).resolve()
        if folder / "bin" in (Path(each).resolve() for each in os.get_exec_path()):
            return folder
    return None


def programs() -> list[str]:
    """The start of a command's `PATH`."""
    active = activated()
    return [*([str(active / "bin")] if active else []), str(Path(sys.executable).parent)]


def readable(workspace: Path) -> list[Path]:
    folders = [Path(sys.base_prefix), Path(sys.prefix)]
    # A clone's environment only points to Chordal's code, and pytest fails without its plug-in.
    clone = Path(__file__).parents[3]
    folders += [(clone / source).parent for source in _SOURCES if (clone / source).is_dir()]
    if (link := Path(sys.executable)).is_symlink():  # It may lead there by another name.
        folders.append((link.parent / link.readlink()).parent.parent)
    active = activated()
    if active and not (active.is_relative_to(workspace) or workspace.is_relative_to(active)):
        folders.append(active)
    # A command can point an environment anywhere, so only folders of interpreters are opened.
    python = Path(os.path.realpath((active or workspace / ".venv") / "bin/python"))
    managed = (Path(folder).expanduser() for folder in _MANAGED)
    return folders + [folder for folder in managed if python.is_relative_to(folder.resolve())]


def hints(workspace: Path) -> dict[str, str]:
    """Return advice to use the workspace's `.venv`, by what a command prints without it."""
    own = workspace / ".venv"
    if not (own / "pyvenv.cfg").exists() or own in (activated(), Path(sys.prefix).resolve()):
        return {}
    hint = "The workspace's `.venv` is not active. Name its programs, as in `.venv/bin/python`."
    return {"No module named": hint, "command not found": hint}


MAX_ARGUMENT_BYTES = 100_000
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_ETC = "alternatives fonts group hosts ld.so.cache localtime mime.types nsswitch.conf os-release"
_ETC += " passwd ssl/certs ssl/openssl.cnf pki/ca-trust pki/tls/certs ca-certificates"
_PATH = "/usr/local/bin:/usr/bin:/bin"
_shared: "WeakKeyDictionary[Setup, Any]" = WeakKeyDictionary()
_lock = Lock()


@cache
def backend(wanted: str) -> Any:
    """The class that confines commands here. Raises `CallError` if none can."""
    problems = []
    if sys.platform != "linux":
        problems.append("Both kinds need Linux.")
    elif wanted != "landlock":
        if not (problem := Bubblewrap.problem()):
            return Bubblewrap
        problems.append(f"Bubblewrap: {problem.rstrip('.')}.")
    if sys.platform == "linux" and wanted != "bubblewrap":
        from chordal_capabilities.sandbox.landlock import Landlock

        if not (problem := Landlock.problem()):
            return Landlock
        problems.append(f"Landlock: {problem}.")
    raise CallError(
        f"There is no sandbox here, so no command can run. {' '.join(problems)} Install bubblewrap "
        f"0.8 or later (`apt install bubblewrap`) and allow user namespaces, or run the capability "
        f"worker on Linux 5.14 or later with Landlock turned on."
    )


class Sandbox:
    """Get it with `Sandbox.of(setup)`. Any thread may use it."""

    def __init__(self, setup: Setup) -> None:
        self.settings = setup.project.section("sandbox", SandboxSettings) or SandboxSettings()
        self._setup = setup
        self._of_tenants = tenants.TenantCache[Sandbox](setup)
        self.timeout = self.settings.seconds + 120
        """For a capability that runs one command: time to survey a large workspace too."""
        self.around: list[Callable[[Sandbox, Call, bool], AbstractContextManager[object]]] = []
        """Entered for each command that can change the workspace, with whether it is Git."""
        self.proxy: Proxy | None = None
        """For the hosts that the project file names. Pass it to `run` to open them."""
        extra = [(setup.project.folder / Path(name).expanduser()) for name in self.settings.read]
        for position, path in enumerate(extra):
            if not path.exists():
                where = setup.project.where("sandbox", "read", position)
                raise InvalidInput(f"{where}: {path} does not exist.")
        self._extra = extra
        self._open(Workspace(setup))
        setup.cleanup.callback(self.guard.close)

    def _open(self, workspace: Workspace) -> None:
        """Set all that depends on the workspace."""
        setup = self._setup
        self.workspace, self.root = workspace, workspace.root
        self.guard = Guard(setup, workspace)
        self.stash = Stash(setup.settings, workspace)
        system = map(Path, (*_SYSTEM, *(f"/etc/{name}" for name in _ETC.split())))
        wanted = [*system, *readable(self.root)]
        if workspace.tenant:  # A project often lies in a readable folder, as in /usr/src/app.
            settings = setup.settings
            private = (setup.project.folder, Path.cwd(), settings.workspace, settings.home)
            wanted = [*_without(wanted, {*map(real, private), tenants.tenants_folder(settings)})]
        paths = {Path(os.path.normpath(path)) for path in (*wanted, *self._extra)}
        paths = {path for path in paths - {Path("/")} if path.exists()}
        self._readable = sorted(path for path in paths if paths.isdisjoint(path.parents))
        inherited = [
            folder
            for folder in os.environ.get("PATH", "").split(":")
            if any(Path(folder).is_relative_to(path) for path in self._readable)
        ]
        self._environment = {
            "PATH": ":".join([*programs(), *inherited, _PATH]),
            "LANG": "C.UTF-8",
            "TERM": "dumb",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "GIT_CONFIG_NOSYSTEM": "1",  # Git fails on a file that exists and can't be read.
            # Root owns the top of a Kubernetes volume, which Git would take for someone else's.
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": "safe.directory",
            "GIT_CONFIG_VALUE_0": "*",
        } | self.settings.environment

    @classmethod
    def of(cls, setup: Setup) -> Self:
        """The worker's one sandbox, so that the workspace is surveyed once."""
        with _lock:
            if setup not in _shared:
                _shared[setup] = cls(setup)
                setup.cleanup.callback(_shared.pop, setup)
            sandbox: Self = _shared[setup]
            return sandbox

    def for_call(self, call: Call) -> "Sandbox":
        """The sandbox around the workspace that this call works in."""
        workspace = self.workspace.of(call)
        if workspace is self.workspace:
            return self
        if not workspace.tenant:
            return self.of(self._setup)

        def make() -> Sandbox:
            sandbox = copy.copy(self)
            sandbox._open(workspace)
            return sandbox

        return self._of_tenants.get(workspace.tenant, make)

    def settled(self, call: Call) -> AbstractContextManager[object]:
        """Within this, every path of the workspace is in its place, and none is in the stash."""
        with suppress(CallError):
            if self.stash.in_use or backend(self.settings.backend) is not Bubblewrap:
                return self.stash.lock(call)
        return nullcontext()

    def run(
        self,
        command: Sequence[str],
        call: Call | None = None,
        *,
        folder: Path | None = None,
        input: bytes = b"",
        environment: Mapping[str, str] = {},
        read: Collection[Path] = (),
        write: Collection[Path] | None = None,
        unlocked: Collection[Path] = (),
        git: bool = False,
        workspace: bool = True,
        survey: bool = True,
        proxy: "Proxy | None" = None,
        errors_apart: bool = False,
        **limits: float,
    ) -> Finished:
        """Run a program to its end. Raises `CallError` if it can't be run safely.

        Args:
            call: Stops the program when it is stopped. If it is a tenant's, the workspace is the
                tenant's own. With `folder` or `write`, or with `read` and no workspace, it is this
                sandbox's, so get the sandbox from `for_call`.
            folder: Where it starts: by default in the workspace, or without one in `/usr`.
            read: Further folders that it may read.
            write: The folders that it may change, in place of the workspace.
            unlocked: Protected paths that it may change. A `.git` keeps its config and hooks.
            git: Whether every `.git` is unlocked, and new ones may stay.
            workspace: Whether it sees the workspace at all.
            survey: Whether to look for hidden files in what it sees. Without, only the project's
                own secrets are hidden, which suits a program of ours that can write nothing.
            proxy: Its only way to the network.
            limits: Any of `seconds`, `memory_mb`, `processes` and `output_bytes`.
        """
        if any("\0" in word or len(os.fsencode(word)) > MAX_ARGUMENT_BYTES for word in command):
            raise CallError(f"A command has at most {MAX_ARGUMENT_BYTES:,} bytes, and no NUL.")
        confine, call = backend(self.settings.backend), call or Call()
        box = self if folder or write or (read and not workspace) else self.for_call(call)
        settings = self.settings.replace(**limits)
        writable = ([box.root] if workspace else []) if write is None else sorted(write)
        readable = [
            *box._readable,
            *read,
            *([box.root] if workspace and box.root not in writable else []),
        ]
        seen = [*readable, *writable]
        memory = settings.memory_mb << 20
        # The shell is there for its limits, and for its plain word on a missing program.
        limited = f'ulimit -c 0; ulimit -d {memory >> 10}; exec "$@"'
        fenced = partial(box.guard.fence, unlocked, seen, writable, survey, git)
        with ExitStack() as stack:
            alone = False
            if any(box.root.is_relative_to(p) or p.is_relative_to(box.root) for p in seen):
                if confine is not Bubblewrap:
                    alone = stack.enter_context(box.stash.lock(call, fenced))
                elif box.stash.in_use:  # Left by a worker that had no bubblewrap.
                    stack.enter_context(box.stash.lock(call))
            if any(path.is_relative_to(box.root) for path in writable):
                for watcher in self.around:
                    stack.enter_context(watcher(box, call, bool(unlocked)))
            fence = stack.enter_context(fenced())
            if confine is not Bubblewrap:
                readable += stack.enter_context(box.stash.holding(fence, alone))
            in_memory = libc("memfd_create", b"input", MFD_CLOEXEC)
            source = stack.enter_context(os.fdopen(in_memory, "wb+", 0))
            os.pwrite(source.fileno(), input, 0)
            outputs = [
                stack.enter_context(closing(Output(settings.output_bytes)))
                for _ in range(1 + errors_apart)
            ]
            channel = None
            if proxy:
                from chordal_capabilities.sandbox.proxy_server import serving

                channel = stack.enter_context(serving(proxy, call))
            confinement = Confinement(
                ["/bin/sh", "-c", limited, "sandbox", *command],
                folder or (box.root if workspace else Path("/usr")),
                box._environment | dict(environment),
                readable,
                writable,
                fence.hidden,
                fence.protected,
                fence.links,
                memory,
                (source.fileno(), outputs[0].writer, outputs[-1].writer),
                channel,
            )
            confined = confine(confinement)
            stopped = watch(confined, outputs, settings, call.stopped)
        if fence.refused:
            call.note("set_aside", {"paths": fence.refused})
        texts = [output.kept().decode(errors="replace") for output in outputs]
        errors = texts[1] if errors_apart else ""
        code = confined.process.returncode
        return Finished(
            code,
            texts[0],
            errors,
            outputs[0].cut,
            stopped,
            fence.refused,
            fence.dropped,
            online=proxy is not None,
        )


def _without(paths: Iterable[Path], private: Collection[Path]) -> Iterator[Path]:
    """The same places, less the private folders. What was named inside one of those stays."""
    for path in paths:
        target = real(path)
        if any(target in folder.parents for folder in private):
            entries = [entry for entry in path.glob("*") if not entry.is_symlink()]
            yield from _without(entries, private)
        elif target not in private:
            yield path
