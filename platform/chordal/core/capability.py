"""A capability: its published definition, and the code that a worker runs for it."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal

import jsonschema_rs
from pydantic import Field

from chordal.core.arguments import coerced, refuse_to_fetch, with_defaults
from chordal.core.call import Arguments, Call
from chordal.core.messages import Tool
from chordal.core.record import Record

Effect = Literal["read", "write", "external"]
Coverage = bool | Literal["partly", "perhaps"]
"""How far a rule's text covers a call. An allow rule needs True. "partly" is enough to deny, and
on "perhaps" a deny rule asks."""
DEFAULT_POOL = "default"
DEFAULT_TIMEOUT = 300.0
PAGER = "read_result"
"""The capability that shows a model the rest of a long result."""
FINDER = "find_capabilities"
"""The capability that offers a model more capabilities."""


class Definition(Record):
    """A capability's entry in the catalog."""

    name: str = Field(min_length=1)
    """What models, plans and the policy call it."""
    description: str = ""
    """Tells a model what it does. Searches use this text too."""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    """The JSON Schema of its arguments."""
    effect: Effect = "external"
    """What a call can change. The policy decides by this whether to ask a person."""
    idempotent: bool = False
    """Whether a call that was cut off may run again without approval."""
    timeout: float = Field(DEFAULT_TIMEOUT, gt=0)
    """The most seconds that one attempt may take."""
    pool: str = Field(DEFAULT_POOL, pattern=r"^[a-z0-9][a-z0-9-]*$")
    """The pool of workers that runs its calls."""
    reviews: bool = False
    """Its own code has a say in approval, so a call goes to its worker before any hold."""
    searchable: bool = True
    """Whether a search may offer it. If not, an agent or a request must name it."""
    reconciles: bool = False
    """It can look up the result of a call that was cut off."""
    revision: str = ""
    """Changes with the code, so that an approval never passes to other code."""
    instructions: str = ""
    """Added to the model's instructions while it may call this. Equal texts are added once."""

    @cached_property
    def hash(self) -> str:
        return self.digest()

    @property
    def has_effects(self) -> bool:
        """Whether a second call could do harm. Being `idempotent` doesn't rule that out: it may
        rest on `call.id`, and a model's second call has another."""
        return self.effect != "read" or not self.idempotent

    @cached_property
    def wire_name(self) -> str:
        """The name in the form that providers accept; distinct for distinct names."""
        safe = re.sub(r"[^A-Za-z0-9_-]", "_", self.name)
        if safe == self.name and len(safe) <= 64:
            return safe
        return f"{safe[:55]}_{sha256(self.name.encode()).hexdigest()[:8]}"

    @cached_property
    def tool(self) -> Tool:
        return Tool(self.wire_name, self.description, self.parameters)

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return jsonschema_rs.validator_for(self.parameters, retriever=refuse_to_fetch)

    def coerced(self, arguments: Arguments) -> Arguments:
        """The arguments with loose types converted, such as "5" for an integer."""
        return coerced(self.validator, self.parameters, arguments)

    def with_defaults(self, arguments: Arguments) -> Arguments:
        """Every argument that the call would run with, for an approver to see."""
        return with_defaults(self.parameters, arguments)

    def problem_with(self, arguments: Any) -> str | None:
        """Why these arguments don't fit, if they don't."""
        if not isinstance(arguments, dict):
            return "the arguments must be a JSON object"
        if self.validator.is_valid(arguments):
            return None
        return "; ".join(
            (f"{'.'.join(map(str, error.instance_path))}: " if error.instance_path else "")
            + error.message[:300]
            for error in list(self.validator.iter_errors(arguments))[:10]
        )


class Footprint(Record):
    """What a call would touch. The capability's effect decides any field that is left unset."""

    touches: tuple[str, ...] = ()
    """What the call would change, such as paths or branches."""
    reversible: bool | None = None
    """Whether the call can be undone."""
    remote: bool | None = None
    """Whether the call reaches beyond this machine."""
    version: str = ""
    """The state that the call starts from, such as a commit. If it has changed by the time that
    a plan is approved, the plan is asked again."""


@dataclass(frozen=True)
class Capability:
    """A capability's definition and code.

    Functions, MCP tools, skills, Celery tasks and agents all have this interface.
    """

    definition: Definition
    """Its name, parameters and effect, as the catalog has them."""
    run: Callable[[Call, Arguments], Any | Awaitable[Any]]
    """Returns a value for the model, or a `Result`, a `Question`, `Later`, a `Plan` or a
    `Subtask`."""
    check: Callable[[Arguments], object] | None = None
    """Raises `CallError` for arguments that fit the schema and are still wrong."""
    ask: Callable[[Call, Arguments], bool | str | None] | None = None
    """True or a reason: hold the call. False: run it unasked. None: go by its effect."""
    preview: Callable[[Call, Arguments], str] | None = None
    """What the approver sees besides the arguments, such as a diff."""
    covers: Callable[[str, Arguments], Coverage] | None = None
    """Whether the text in a policy rule such as `run_command(git status)` covers a call."""
    cancel: Callable[[Call], object] | None = None
    """Stops the work behind a `Later` whose task has ended. It may be called more than once."""
    touches: Callable[[Call, Arguments], Footprint | Iterable[str]] | None = None
    """What a call would touch, for a plan's blast radius."""
    computed_defaults: Callable[[Arguments], Arguments] | None = None
    """The omitted arguments whose defaults are computed for each call, so the schema lacks them."""
    reconcile: Callable[[Call, Arguments], Any] | None = None
    """Returns the result of a call that was cut off, or None if it can't find one."""
    version: str | None = None
    """The developer's own name for its code, in place of a hash."""

    def for_approval(self, arguments: Arguments) -> Arguments:
        """The arguments with computed defaults fixed, so that what is approved is what runs."""
        return (
            arguments | self.computed_defaults(arguments) if self.computed_defaults else arguments
        )

    def __post_init__(self) -> None:
        if self.check or self.ask or self.preview or self.covers or self.touches:
            reviewed = Definition(**self.definition.model_dump() | {"reviews": True})
            object.__setattr__(self, "definition", reviewed)
