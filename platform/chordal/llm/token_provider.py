"""Tokens that expire, from a function of the user's."""

import asyncio
from pathlib import Path
from time import monotonic

from chordal import wrapping
from chordal.concurrency import in_thread, settled
from chordal.core.errors import InvalidInput, Unavailable
from chordal.llm.failures import Failure
from chordal.user_modules import find_function

KEEP_SECONDS = 60
WAIT_SECONDS = 30


class TokenProvider:
    """Calls the function in a thread, so that one which blocks stalls nothing else.
    Requests that need a token at the same time share one call."""

    def __init__(self, reference: str, folder: Path, where: str) -> None:
        self._reference = reference
        self._folder = folder
        self._where = where
        self._call: asyncio.Future[str] | None = None
        self._token = ""
        self._expiry = 0.0

    async def token(self, refused: str | None = None) -> str:
        """Return the latest token, or a new one if it is old or the server has `refused` it."""
        if monotonic() < self._expiry and self._token != refused:
            return self._token
        if self._call is None or self._call.done():
            self._call = asyncio.ensure_future(in_thread(self._fetch))
        try:
            self._token = await asyncio.wait_for(asyncio.shield(self._call), WAIT_SECONDS)
        except TimeoutError:
            self._call.cancel()
            cause = f"{self._reference} gave no token in {WAIT_SECONDS} s"
            raise Failure(Unavailable, cause) from None
        self._expiry = monotonic() + KEEP_SECONDS
        return self._token

    def _fetch(self) -> str:
        function = find_function(self._folder, self._reference, self._where)
        wrapping.scope.set(None)  # The token serves every tenant.
        try:
            # Not limited, since the hooks that hold the connections may be waiting for it.
            with wrapping.wrapped(limited=False):
                token = settled(function())
        except (Exception, SystemExit) as error:  # Most likely the identity service is down.
            cause = f"{self._reference} gave no token: {type(error).__name__}: {error}"
            raise Failure(Unavailable, cause) from None
        token = token.strip() if isinstance(token, str) else ""
        if not (token and token.isascii() and token.isprintable()):
            path = self._reference.partition(":")[2]
            raise InvalidInput(f"{self._where}: {path} must return the token as a `str`.")
        return token
