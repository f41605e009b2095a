"""What the model is told of Notion's API: all of reference.md, or the topics that are retrieved."""

from collections.abc import Container
from functools import cache, partial
from pathlib import Path

from chordal import Capability, Definition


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
    """One for each topic, which puts it in the index. A topic's first paragraph describes it."""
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
    """Shown at once, since a model that had to call for them would spend a turn on it."""
    return "\n".join(text for name, text in _topics().items() if name in offered) or None
