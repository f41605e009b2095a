"""The `chordal` command."""

import sys


def main() -> None:
    from chordal.settings import Settings
    from chordal_workers.celery_app import serve

    sys.exit(serve(Settings.load(), sys.argv[2]))
