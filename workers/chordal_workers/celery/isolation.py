"""Keeping Chordal's Celery app apart from the user's, which may live in the same process."""

from celery import Celery, current_app
from celery.app.utils import Settings


class _OwnSettings(Settings):
    """Ignores the `CELERY_*` variables, which are meant for the user's app."""

    @property
    def broker_url(self) -> str | None:
        url: str | None = self.get("broker_url")
        return url

    broker_read_url = broker_write_url = broker_url

    @property
    def result_backend(self) -> str | None:
        url: str | None = self.get("result_backend")
        return url


class IsolatedApp(Celery):
    """Takes no URL from the environment, and never becomes the app that `shared_task` uses."""

    def on_init(self) -> None:
        object.__setattr__(self.conf, "__class__", _OwnSettings)

    def set_current(self) -> None:
        """Does nothing, though a starting worker calls it."""

    def set_default(self) -> None:
        """Does nothing, though a starting worker calls it."""


def lend_to_flower(app: Celery) -> None:
    """Flower reads results through the default app."""
    Celery.set_default(app)


def follow_users_app() -> None:
    """Have every thread see the user's app. Celery makes a new app current only in the thread
    that imports it, and capabilities run in others."""
    set_current = Celery.set_current

    def set_everywhere(app: Celery) -> None:
        set_current(app)
        app.set_default()

    if isinstance(current_app, IsolatedApp):
        Celery("default", set_as_current=False, fixups=[]).set_default()
    current_app.set_default()
    Celery.set_current = set_everywhere
