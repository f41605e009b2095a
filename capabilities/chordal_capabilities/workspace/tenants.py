"""Where each tenant's files are kept, and how `forget` erases them.

TENANTS/ID/workspace   what its tasks' file, code, Git and sandbox capabilities see
TENANTS/ID/skills      the skills that its tasks saved
TENANTS/ID/stash       its guarded paths, while a command runs under Landlock
TENANTS/stash/DIGEST   the same, of the project's workspace
TENANTS/erased/ID      when it was last forgotten, as far as this disk knows
"""

import os
import subprocess
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from chordal import Call, Erasure, Settings, Setup, tenant_id
from chordal_capabilities.workspace.versions import replace_file

MAX_CACHED = 32
"""A sandbox takes an inotify instance, of which a user has 128 by default."""
T = TypeVar("T")


def owner(setup: Setup, call: Call) -> str | None:
    """The tenant whose own files a call works on. None stands for the project's."""
    return None if setup.project.config.policy.tenants_share_files else call.tenant or None


def tenants_folder(settings: Settings) -> Path:
    return settings.tenant_workspaces or settings.home / "tenants"


def folder_of(settings: Settings, tenant: str) -> Path:
    return tenants_folder(settings) / tenant_id(tenant)


def make_folder(settings: Settings, folder: Path) -> None:
    """Make a folder in the tenants' folder, if it is missing."""
    if not folder.is_dir():
        if not settings.tenant_workspaces:
            settings.private_home()
        folder.mkdir(parents=True, exist_ok=True)


def remove_tree(path: Path) -> None:
    """Delete a folder without following links.

    It runs `rm`, since a command may have nested folders too deeply for Python, or closed them to
    their owner.
    """
    if path.is_symlink():
        path.unlink()
    elif path.exists() and subprocess.run(["rm", "-rf", path], capture_output=True).returncode:
        subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", path], check=True)


def erase(settings: Settings, erasure: Erasure) -> None:
    """Delete a tenant's folder, once for each `forget` on each disk. The mark spares what a later
    tenant of the same name has made."""
    top = tenants_folder(settings)
    mark, folder = top / "erased" / erasure.tenant_id, top / erasure.tenant_id
    with suppress(FileNotFoundError):
        if float(mark.read_text()) >= erasure.at:
            return
    remove_tree(folder)
    if top.exists() and not os.access(top, os.W_OK):  # This worker keeps no tenant's files.
        return
    make_folder(settings, mark.parent)
    replace_file(mark, repr(erasure.at).encode())


class TenantCache(Generic[T]):
    """One object for each of the tenants that were served last. An older one lives only while a
    call uses it, and `forget` drops a tenant's."""

    def __init__(self, setup: Setup) -> None:
        self._recent: OrderedDict[str, T] = OrderedDict()
        self._alive: WeakValueDictionary[str, T] = WeakValueDictionary()
        self._lock = Lock()
        setup.erasers.append(self._drop)
        setup.cleanup.callback(self._recent.clear)

    def get(self, tenant: str, make: Callable[[], T]) -> T:
        key = tenant_id(tenant)
        with self._lock:
            value = self._recent[key] = self._alive[key] = self._alive.get(key) or make()
            self._recent.move_to_end(key)
            if len(self._recent) > MAX_CACHED:
                self._recent.popitem(last=False)
            return value

    def _drop(self, erasure: Erasure) -> None:
        with self._lock:
            self._recent.pop(erasure.tenant_id, None)
            self._alive.pop(erasure.tenant_id, None)
