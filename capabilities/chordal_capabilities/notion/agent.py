"""The project file's `notion` section, the agent that it defines, and its reference of the API."""

from collections.abc import Container, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from chordal import Agent, Capability, Definition, InvalidInput, Project, Record, Setup, unknown
from chordal_capabilities.notion import scripts


@cache
def summary() -> str:
    return Path(__file__).with_name("reference.md").read_text(encoding="utf-8")


def basics() -> str:
    return summary().partition("\n## ")[0]


@cache
def _topics() -> dict[str, str]:
    sections = summary().split("\n## ")[1:]
    return {f"notion_help_{text.split()[0].lower()}": f"## {text}" for text in sections}


def capabilities() -> list[Capability]:
    """Make a capability of each topic, so that it is indexed by its first paragraph."""
    return [
        Capability(
            Definition(
                name=name,
                description=f"Notion API reference: {text.splitlines()[2]}",
                effect="read",
                idempotent=True,
            ),
            run=partial(lambda text, *_: text, text),
        )
        for name, text in _topics().items()
    ]


def retrieved(offered: Container[str]) -> str | None:
    """Return the text of the retrieved topics. Showing it saves the model a turn."""
    return "\n".join(text for name, text in _topics().items() if name in offered) or None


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


SUMMARY, RETRIEVAL = "summary", "retrieval"
MAX_FILE_CHARS = 500_000


class NotionSettings(Record):
    model: str | None = None
    scope: str = Field(SCOPE, min_length=1)
    scope_model: str | None = None
    safety_model: str | None = None
    tries: int = Field(3, ge=1, le=10)
    """How many turns may have a script that fails, or an answer that the judge sends back."""
    judge: bool = False
    judge_model: str | None = None
    """Naming one turns the judge on."""
    context: str = SUMMARY
    """`summary`, `retrieval`, or one of `contexts`."""
    contexts: dict[str, tuple[str, ...]] = {}
    """Named sets of context. Each item is a topic of the reference, or a file."""

    @model_validator(mode="after")
    def _names_a_context(self) -> Self:
        if taken := self.contexts.keys() & {SUMMARY, RETRIEVAL}:
            raise ValueError(f"{min(taken)!r} is built in, so give your set another name")
        if self.context not in (known := (SUMMARY, RETRIEVAL, *self.contexts)):
            raise ValueError(unknown("context", self.context, known))
        return self

    @classmethod
    def of(cls, project: Project) -> Self:
        return project.section("notion", cls) or cls()


def context_set(project: Project, name: str) -> str:
    """Return the text that a named set adds to the basics."""
    contexts = NotionSettings.of(project).contexts
    if name == SUMMARY:
        return "\n".join(_topics().values())
    if name not in contexts:
        raise InvalidInput(unknown("set of context", name, (SUMMARY, *contexts)))
    where = project.where("notion", "contexts", name)
    return "\n\n".join(_topic(item) or _file(project, item, where) for item in contexts[name])


def _topic(name: str) -> str | None:
    return _topics().get(f"notion_help_{name}")


def _file(project: Project, path: str, where: str) -> str:
    try:
        with (project.folder / path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARS + 1)
    except (OSError, UnicodeDecodeError):
        topics = ", ".join(name.removeprefix("notion_help_") for name in _topics())
        raise InvalidInput(
            f"{where}: {path!r} is neither a UTF-8 file nor one of the topics {topics}."
        ) from None
    if len(text) > MAX_FILE_CHARS:
        raise InvalidInput(f"{where}: {path} has more than {MAX_FILE_CHARS:,} characters.")
    return f"## {path}\n\n{text}"


def _checked_files(project: Project, settings: NotionSettings) -> Iterator[Path]:
    for name, items in settings.contexts.items():
        context_set(project, name)
        yield from (project.folder / item for item in items if not _topic(item))


def install(setup: Setup) -> None:
    settings = NotionSettings.of(setup.project)
    retrieves = settings.context == RETRIEVAL
    setup.protected += _checked_files(setup.project, settings)
    account: dict[str, object] = {"tries": settings.tries}
    if settings.judge or settings.judge_model:
        account |= {"judge": True, "judge_model": settings.judge_model}
    topics = capabilities() if retrieves else []
    setup.provide("Notion", [*scripts.capabilities(setup), *topics])
    scope = {"scope": settings.scope, "model": settings.scope_model, "extract": EXTRACTED}
    agent = Agent(
        name="notion",
        description=SCOPE,
        system=basics(),
        model=settings.model,
        capabilities=(scripts.READ, scripts.WRITE),
        search=3 if retrieves else 0,
        # Pages are text from anyone, so the agent that reads them gets nothing else to act with.
        only=("notion_*", "read_result"),
        hooks=(
            {"scope_guard": scope},
            {"safety_guard": {"model": settings.safety_model}},
            "secret_scan",
            "chordal_capabilities.notion.hooks:Reference",
            "chordal_capabilities.notion.hooks:Pages",
            {"chordal_capabilities.notion.hooks:Account": account},
        ),
    )
    setup.agents.append(agent)
