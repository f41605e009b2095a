"""An entry of an agent's `hooks`, and the options of the hooks that come with Chordal."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from chordal.core.errors import unknown
from chordal.core.record import Record, explain
from chordal.core.references import Reference, is_reference, name_of
from chordal.core.shapes import Shape


class ScopeGuardOptions(Record):
    scope: str | None = None
    """What requests are for this agent. By default, its description."""
    model: str | None = None
    extract: Shape | None = None
    """Further fields for the guard to fill in from the request. They are kept as `scope`."""


class SafetyGuardOptions(Record):
    model: str | None = Field(None, min_length=1)
    """One that replies as Llama Guard does. Without it, the task's own is told to."""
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


SHIPPED: dict[str, type[Record]] = {
    "scope_guard": ScopeGuardOptions,
    "safety_guard": SafetyGuardOptions,
    "check": CheckOptions,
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
