"""`chordal slack`."""

import logging
from collections.abc import Callable
from importlib.util import find_spec

from chordal.core.errors import InvalidInput
from chordal.interfaces.cli.output import Json, emit, write
from chordal.settings import Settings, variable

TOKENS = ("SLACK_BOT_TOKEN", "SLACK_APP_TOKEN")
_READY = "Slack is ready. Ctrl-C stops it."


def slack(json: Json = False) -> None:
    """Take tasks and decisions from Slack, and post to it, until stopped."""
    serve(Settings.load(), lambda: emit({"state": "ready"}) if json else write(_READY))


def configured() -> bool:
    return all(map(variable, TOKENS))


def serve(settings: Settings, ready: Callable[[], object]) -> None:
    bot_token, app_token = ((variable(name) or "").strip() for name in TOKENS)
    if not (bot_token and app_token):
        raise InvalidInput("Set SLACK_BOT_TOKEN (xoxb-...) and SLACK_APP_TOKEN (xapp-...).")
    if not find_spec("slack_bolt"):
        raise InvalidInput("Slack needs an extra: install Chordal as `chordal[slack]`.")
    from chordal.interfaces.slack import serving

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    serving.serve(settings, bot_token, app_token, ready)
