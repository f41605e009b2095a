"""An agent: a named definition of how tasks are done, with its hooks and hand-offs."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from chordal.core.conditions import condition
from chordal.core.errors import unknown
from chordal.core.limits import Limits
from chordal.core.policy import AgentPolicy
from chordal.core.record import Record, Reference, explain, is_reference, name_of
from chordal.core.schemas import Shape

AUTO = "auto"


class Handoff(Record):
    agent: str | None = Field(None, min_length=1)
    choose: tuple[str, ...] | None = Field(None, min_length=1)
    """A model picks one of these, by their descriptions."""
    auto: tuple[str, ...] | None = None
    """The agent with the best track record among these is picked, or if empty, among all others."""
    when: str | None = None
    """A condition on the task's shared values."""
    input: dict[str, str] | None = None
    """For the next agent's inputs that go by another name: the path of a shared value."""
    model: str | None = None
    """The model that chooses. By default, the agent's."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        if isinstance(data, str):
            return {"auto": ()} if data == AUTO else {"agent": data}
        return data

    @field_validator("when")
    @classmethod
    def _readable(cls, when: str | None) -> str | None:
        if when is not None:
            condition(when)
        return when

    @model_validator(mode="after")
    def _goes_one_way(self) -> Self:
        if sum(way is not None for way in (self.agent, self.choose, self.auto)) != 1:
            raise ValueError("give one of `agent`, `choose` and `auto`")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return (self.agent,) if self.agent else self.choose or self.auto or ()


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else () if value is None else (value,)


Next = Annotated[tuple[Handoff, ...], BeforeValidator(_listed)]
"""The first entry whose condition holds is taken. If none does, the task ends."""


class ScopeGuardOptions(Record):
    scope: str | None = None
    """What requests are for this agent. By default, its description."""
    model: str | None = None
    extract: Shape | None = None
    """Further fields for the guard to fill in from the request. They are kept as `scope`."""


class SafetyGuardOptions(Record):
    model: str | None = Field(None, min_length=1)
    """A model that replies as Llama Guard does. By default, the task's model is told to."""
    ignore: tuple[str, ...] = ()
    """Categories, such as S6, that don't stop a task."""


class CheckOptions(Record):
    function: Reference | None = None
    judge: str | None = Field(None, min_length=1)
    """What a judging model holds the answer against."""
    model: str | None = None
    rounds: int = Field(2, ge=0, le=20)
    """How many times the agent may be sent round again."""

    @model_validator(mode="after")
    def _has_one_checker(self) -> Self:
        if (self.function is None) == (self.judge is None):
            raise ValueError("give either `function` or `judge`")
        return self


class SecretScanOptions(Record):
    """The secret scan takes no options."""


SECRET_SCAN = "secret_scan"
SHIPPED: dict[str, type[Record]] = {
    "scope_guard": ScopeGuardOptions,
    "safety_guard": SafetyGuardOptions,
    "check": CheckOptions,
    SECRET_SCAN: SecretScanOptions,
}


def parts(spec: "HookSpec") -> tuple[str, dict[str, Any]]:
    """The hook's name and its options."""
    return (spec, {}) if isinstance(spec, str) else next(iter(spec.items()))


def _as_data(value: Any) -> Any:
    value = name_of(value)
    if not (isinstance(value, str) or (isinstance(value, dict) and len(value) == 1)):
        raise ValueError("a hook is a name, a class, or one name with its options")
    name, options = parts(value)
    name, options = name_of(name), options or {}
    if name in SHIPPED:
        try:
            options = SHIPPED[name].model_validate(options).sparse()
        except ValidationError as error:
            raise ValueError(explain(error, lambda _: name)) from None
    elif not is_reference(str(name)):
        raise ValueError(f"{unknown('hook', str(name), SHIPPED)} Name your own as module:attribute")
    elif not isinstance(options, dict):
        raise ValueError(f"the options of {name} must be a mapping")
    return {name: options} if options else name


HookSpec = Annotated[str | dict[str, dict[str, Any]], BeforeValidator(_as_data)]


def own_hooks(specs: Iterable[HookSpec]) -> list[HookSpec]:
    """Leave out the hooks that come with Chordal."""
    return [spec for spec in specs if parts(spec)[0] not in SHIPPED]


DEFAULT_AGENT = "default"
MAX_OFFERED = 128
"""OpenAI's limit on the tools of one request."""


class Agent(Record):
    """A named definition of how tasks are done: instructions, model, capabilities and limits."""

    name: str = Field(DEFAULT_AGENT, min_length=1)
    """What requests, hand-offs and other agents call it."""
    description: str = ""
    """What it is for. Routing and other agents choose it by this text."""
    system: str | None = None
    """The instructions for the model."""
    model: str | None = None
    """The model's name. By default, CHORDAL_MODEL."""
    capabilities: tuple[str, ...] = ()
    """The names of the capabilities and agents that the model is always offered."""
    search: int | None = Field(None, ge=0, le=MAX_OFFERED)
    """How many more capabilities a search adds. By default 5, or 0 if any are named."""
    limits: Limits = Limits()
    """The limits of its tasks. A request's own limits override them."""
    input: Shape | None = None
    """The type of its input: a signature, a JSON Schema or a Pydantic model."""
    output: Shape | None = None
    """The type of its output, in the same forms. Without one, the output is text."""
    only: tuple[str, ...] | None = None
    """Globs of all that the agent may call. Subtasks and hand-offs inherit them."""
    policy: AgentPolicy | None = None
    """Rules that tighten the project's policy. Subtasks and hand-offs inherit them."""
    next: Next = ()
    """The hand-offs. After the agent's answer, the first whose condition holds is taken."""
    hooks: tuple[HookSpec, ...] = ()
    """The hooks of its tasks, in order."""
    evaluator: Annotated[str, BeforeValidator(name_of)] = "tools"
    """`tools`, `plan`, or a function as `module:attribute`."""
    context: dict[str, str] | None = None
    """Files that the model is shown, by name. Paths start at the project file's folder."""

    memory: bool = False
    """Whether a task starts with similar tasks and notes, and is offered `remember` and
    `recall`."""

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
        """The `module:attribute` names of the user's code that the agent uses."""
        hooks = [*map(parts, self.hooks)]
        checks = [options.get("function", "") for name, options in hooks if name == "check"]
        return [*filter(is_reference, (self.evaluator, *(name for name, _ in hooks), *checks))]

    def to_yaml(self) -> str:
        """Return the definition as YAML."""
        from chordal.core.document import dump  # PyYAML is slow to import.

        return dump(self.sparse())

    @classmethod
    def from_yaml(cls, text: str | bytes, source: str = "The agent") -> Self:
        """Load a definition from YAML."""
        from chordal.core.document import Document

        document = Document.parse(text, source)
        return document.validate(cls, document.data)
