"""An agent: a named definition of how tasks are done."""

from pydantic import Field

from chordal.core.limits import Limits
from chordal.core.record import Record

DEFAULT_AGENT = "default"
MAX_OFFERED = 128
"""OpenAI's limit on the tools of one request."""


class Agent(Record):
    name: str = Field(DEFAULT_AGENT, min_length=1)
    description: str = ""
    system: str | None = None
    model: str | None = None
    capabilities: tuple[str, ...] = ()
    search: int | None = Field(None, ge=0, le=MAX_OFFERED)
    limits: Limits = Limits()
