"""The limit on open files, which is usually 1,024."""

import resource
from contextlib import suppress

MAX_FILES = 65_536


def allow_many_files() -> None:
    """A running turn takes up to two descriptors, and so does an event stream."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
