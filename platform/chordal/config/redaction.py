"""Which values are this worker's secrets, and keeping them out of its log."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from chordal.config.project import Project
from chordal.config.settings import Settings, variables
from chordal.core.record import without_surrogates
from chordal.core.secrets import Secrets, of_running_tasks, without_scheme

MIN_LENGTH = 8
_OURS = re.compile(r"(CHORDAL|OPENAI|ANTHROPIC|SLACK|NOTION|CELERY)_.*")
_SECRET_NAME = re.compile(r".*(KEY|TOKENS?|SECRET|PASSWORD|WEBHOOK(_URL)?)")
_GENERATED = re.compile(r"(?=.*\d).{12}")
_LOGIN = re.compile(r"://([^/@:\s]*:([^/\s]+)@)|[?&](?:sentinel_)?password=([^&\s]+)")
_PLAIN_URL = re.compile(r"[\w+]+://[^/?]*(/[\w/.-]{0,16})?(\?(ssl|password)\w*=.*)?")
_PLACEHOLDER = re.compile(
    r"[A-Za-z][a-z]{,11}|[A-Z]{,12}|(.)\1*|<.*>|(?i:(sk-)?(x+|lm-studio|placeholder|change.?me"
    r"|(not?|dummy|fake|test|your|my)[-_ ](?:(api|key|token|needed|required|used|here)[-_ ]?)+))"
)
logger = logging.getLogger(__name__)


def find_secrets(settings: Settings, project: Project) -> Secrets:
    own = {name: value for name, value in settings.as_variables().items() if isinstance(value, str)}
    values = variables() | own
    declared, used = project.config.secrets, project.variables()
    found: dict[str, str] = {}
    known = {name for name in values if name in declared or name in used or _OURS.fullmatch(name)}
    # Where two variables hold one secret, the later names its mark.
    for name in (*sorted(values.keys() - known), *sorted(known)):
        value = without_surrogates(values[name].strip())
        parts = [*_logins(value)]
        if name in declared and len(value) < MIN_LENGTH:
            logger.warning("%s has under %d characters, too few to redact.", name, MIN_LENGTH)
        elif name in declared:
            parts.append(value)
        elif _is_secret(name, value, name in known, name in used):
            parts += filter(_distinctive, _tokens(value))
        found |= dict.fromkeys(parts, name)
    return Secrets(found)


def _is_secret(name: str, value: str, known: bool, used: bool) -> bool:
    if not _SECRET_NAME.fullmatch(name):
        return used and not _is_address(value)
    if known:
        return True
    # Another program's may be no secret, as in SORT_KEY=created_at or SSH_KEY=/etc/key1.
    return bool(_GENERATED.match(value)) and not _is_address(value)


def _logins(url: str) -> Iterator[str]:
    for login, password, in_query in _LOGIN.findall(url):
        password = password or in_query
        if _distinctive(password):
            yield from (password, unquote(password))
        else:  # A password such as `postgres` is a secret only where it stands as one.
            yield login or f"password={password}"


def _tokens(value: str) -> list[str]:
    with suppress(ValueError):
        if isinstance(holders := json.loads(value), dict):  # As CHORDAL_API_TOKENS is.
            entries = holders.values()
            return [str(e.get("token") if isinstance(e, dict) else e) for e in entries]
    return [without_scheme(value)]


def _distinctive(value: str) -> bool:
    """Whether finding it in a text means that the secret is there, and not some word."""
    return len(value) >= MIN_LENGTH and not _PLACEHOLDER.fullmatch(value)


def _is_address(value: str) -> bool:
    """A folder or a server, which results must be able to name. A long URL may hold a key."""
    return bool(_PLAIN_URL.fullmatch(value)) or os.path.exists(value)  # noqa: PTH110 (never raises)


def screen_logs(secrets: Secrets) -> None:
    """Redact secrets from every log record.

    This replaces the record factory, so that it also holds for loggers and handlers that come
    later.
    """
    make = logging.getLogRecordFactory()

    def redact(text: str) -> str:
        for each in (secrets, *of_running_tasks()):
            text = each.redact(text)
        return text

    def screened(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        with suppress(TypeError, ValueError, KeyError):  # The handler reports a bad format.
            if (clean := redact(message := record.getMessage())) != message:
                record.msg, record.args = clean, None
        if isinstance(record.exc_info, tuple):
            trace = logging.Formatter().formatException(record.exc_info)
            if (clean := redact(trace)) != trace:
                record.exc_info, record.exc_text = None, clean
        return record

    logging.setLogRecordFactory(screened)
