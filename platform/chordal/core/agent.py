"""An agent: a named definition of how tasks are done."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator

from chordal.core.handoff import Next
from chordal.core.hook_options import HookSpec, parts
from chordal.core.limits import Limits
from chordal.core.policy import AgentPolicy
from chordal.core.record import Record
from chordal.core.references import is_reference, name_of
from chordal.core.shapes import Shape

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
    input: Shape | None = None
    output: Shape | None = None
    only: tuple[str, ...] | None = None
    """Name globs: all that it may ever call, its subtasks and successors included."""
    policy: AgentPolicy | None = None
    next: Next = ()
    hooks: tuple[HookSpec, ...] = ()
    evaluator: Annotated[str, BeforeValidator(name_of)] = "tools"
    """`tools`, `plan`, or a function as `module:attribute`."""
    context: dict[str, str] | None = None
    """Files that the model is shown, by name. Paths start at the project file's folder."""

    memory: bool = False
    """It starts with similar tasks and notes, and is offered `remember` and `recall`."""

    @field_validator("evaluator")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in ("tools", "plan") and not is_reference(name):
            raise ValueError("expected tools, plan, or a function as module:attribute")
        return name

    @property
    def uses_model(self) -> bool:
        return not is_reference(self.evaluator)

    @property
    def references(self) -> list[str]:
        """The user's code that it names."""
        hooks = [*map(parts, self.hooks)]
        checks = [options.get("function", "") for name, options in hooks if name == "check"]
        return [*filter(is_reference, (self.evaluator, *(name for name, _ in hooks), *checks))]

    def to_yaml(self) -> str:
        from chordal.core.document import dump  # PyYAML is slow to import.

        return dump(self.sparse())

    @classmethod
    def from_yaml(cls, text: str | bytes, source: str = "The agent") -> Self:
        from chordal.core.document import Document

        document = Document.parse(text, source)
        return document.validate(cls, document.data)
