"""How a file that no agent may see is known: by its name, its place or its content."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a FIFO would wait for a writer.
HIDDEN_NAME = re.compile(
    r"\.env.*|\.ssh|\.gnupg|\.aws|\.netrc|\.pgpass|\.pypirc|\.git-credentials"
    r"|\.azure|\.kube|\.vault-token|.*\.(env|tfstate|tfstate\.backup)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|.*\.(pem|key|p8|p12|pfx|ppk|jks|keystore)",
    re.IGNORECASE | re.DOTALL,
)
# Under the user's home, for when Chordal is run there. A project's file of such a name is ordinary.
LOGINS = (
    ".cache/huggingface/token",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh",
    ".docker/config.json",
    ".npmrc",
)
# With what follows the header, so that code which merely mentions one stays readable.
PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])*"
    rb"([A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)"
)
INBOX_MARK = ".taken"
"""An inbox is known by this folder, since only its watcher need have been told where it is."""
INBOX_FOLDERS = frozenset({INBOX_MARK, "done", "failed", "originals"})


def is_inbox(folder: Path) -> bool:
    return os.path.lexists(folder / INBOX_MARK)


def is_kept_by_inbox(path: Path) -> bool:
    return not INBOX_FOLDERS.isdisjoint(path.parts) and any(
        each.name in INBOX_FOLDERS and is_inbox(each.parent) for each in (path, *path.parents)
    )


def holds_private_key(path: Path | str) -> bool:
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with os.fdopen(os.open(path, READ), "rb", 0) as file:
                return bool(PRIVATE_KEY.search(file.read(8192) or b""))
    return False
