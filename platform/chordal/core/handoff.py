"""An entry of an agent's `next`: who takes the task over, and when."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from chordal.core.conditions import condition
from chordal.core.record import Record

AUTO = "auto"


class Handoff(Record):
    agent: str | None = Field(None, min_length=1)
    choose: tuple[str, ...] | None = Field(None, min_length=1)
    """A model picks one of these, by their descriptions."""
    auto: tuple[str, ...] | None = None
    """The one of these with the best track record. Empty: of all other agents."""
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
