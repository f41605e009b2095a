"""The project file's `notion` section, and the agent that it defines."""

from typing import Literal

from pydantic import Field

from chordal import Agent, Record, Setup
from chordal_capabilities.notion import reference, scripts

SCOPE = "Reading, searching, summarising, creating and changing pages and databases in Notion."
EXTRACTED = {
    "type": "object",
    "properties": {
        "titles": {
            "type": "array",
            "items": {"type": "string"},
            "description": "The title or link of each existing page or database that the request "
            "names, as written. Leave out new titles, and rows or text to look for.",
        },
        "changes": {"type": "boolean", "description": "Whether it asks to change anything."},
    },
    "required": ["titles", "changes"],
}


class NotionSettings(Record):
    model: str | None = None
    scope: str = Field(SCOPE, min_length=1)
    scope_model: str | None = None
    safety_model: str | None = None
    tries: int = Field(3, ge=1, le=10)
    """How many turns may have a script that fails."""
    context: Literal["summary", "retrieval"] = "summary"


def install(setup: Setup) -> None:
    settings = setup.project.section("notion", NotionSettings) or NotionSettings()
    retrieves = settings.context == "retrieval"
    setup.provide("Notion", [*scripts.capabilities(setup), *reference.capabilities() * retrieves])
    scope = {"scope": settings.scope, "model": settings.scope_model, "extract": EXTRACTED}
    agent = Agent(
        name="notion",
        description=SCOPE,
        system=reference.basics() if retrieves else reference.summary(),
        model=settings.model,
        capabilities=(scripts.READ, scripts.WRITE),
        search=3 if retrieves else 0,
        # Pages are text from anyone, so the agent that reads them gets nothing else to act with.
        only=("notion_*", "read_result"),
        hooks=(
            {"scope_guard": scope},
            {"safety_guard": {"model": settings.safety_model}},
            "chordal_capabilities.notion.hooks:Pages",
            {"chordal_capabilities.notion.hooks:Account": {"tries": settings.tries}},
        ),
    )
    setup.agents.append(agent)
