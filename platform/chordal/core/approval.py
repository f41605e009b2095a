"""A call's approval, as a state machine. Every rule about when an approval counts is here.

none ---- a person approves the call ------------------------------> approved
none ---- a person approves its plan, which reviewed the call -----> planned
none ---- a person approves its plan, which could not review it ---> provisional
approved, planned, provisional ---- what was approved changes -----> lapsed
any state ---- the call is held -----------------------------------> none
"""

from enum import StrEnum
from typing import Any, Self

from chordal.core.errors import CallError
from chordal.core.record import StepRecord

REDEFINED = "the capability has changed since the call was approved"
REWRITTEN = "a hook has changed the approved arguments"
MOVED = "things have moved since it was approved"


class Moved(CallError):
    """Raised by `Call.recheck`: what the call's approver was shown no longer holds."""


class Stage(StrEnum):
    NONE = "none"
    APPROVED = "approved"
    """It covers every reason to ask."""
    PLANNED = "planned"
    """It covers every reason to ask, except a mark that the plan did not show."""
    PROVISIONAL = "provisional"
    """It covers only the reason that the plan showed."""
    LAPSED = "lapsed"
    """A person must be asked again, whatever the policy says."""


class Shown(StepRecord, frozen=True):
    """What a hold showed of the world, such as the file that a write would replace."""

    hash: str
    """Of the preview and the footprint's version."""
    arguments: dict[str, Any] | None = None
    """The arguments that were previewed, if the approver has edited them since."""


class Approval(StepRecord, frozen=True):
    stage: Stage = Stage.NONE
    by: str | None = None
    definition: str | None = None
    """The hash of the capability's definition that was approved."""
    reason: str = ""
    """The reason to ask that a plan's approver saw, or why the approval has lapsed."""
    shown: Shown | None = None
    arguments_final: bool = False
    """The hooks have run and a person may have seen the arguments, so hooks don't run again."""

    @classmethod
    def of_plan(cls, by: str | None, definition: str, reason: str, reviewed: bool) -> Self:
        """Make the approval of one of a plan's calls. `by` is None if nobody approved the call."""
        if by is None:
            return cls(arguments_final=reviewed)
        stage = Stage.PLANNED if reviewed else Stage.PROVISIONAL
        return cls(
            stage=stage, by=by, definition=definition, reason=reason, arguments_final=reviewed
        )

    @property
    def granted(self) -> bool:
        return self.stage not in (Stage.NONE, Stage.LAPSED)

    def is_outdated(self, definition: str) -> bool:
        """Say whether the approval was granted for another definition than this one."""
        return self.granted and self.definition != definition

    def reason_to_hold(self, definition: str, asks: str | None, mark: str | None) -> str | None:
        """Say why the call must wait for a person, or return None if it may run.

        Args:
            definition: The hash of the definition that would run.
            asks: The reason to ask that the policy or the capability gives, if any.
            mark: The mark that the task's family has on the capability, if any.
        """
        reason = joined(mark, asks)
        if self.is_outdated(definition):
            return joined(REDEFINED, reason)
        match self.stage:
            case Stage.APPROVED:
                return None
            case Stage.PLANNED if not mark:
                return None
            case Stage.PLANNED | Stage.PROVISIONAL if reason == self.reason:
                return None
            case Stage.LAPSED:
                return joined(self.reason, reason)
        return reason

    def after_hooks(self, changed: bool) -> Self:
        """Move on after the hooks have seen the arguments, and perhaps changed them."""
        approval = self._lapse(REWRITTEN) if changed and self.granted else self
        return approval.replace(arguments_final=True)

    def after_move(self) -> Self:
        """Move on after finding that the world is no longer as the hold showed it."""
        return self._lapse(MOVED)

    def after_hold(self, digest: str | None) -> Self:
        """Move on as a person is asked. `digest` is of what they are shown, if anything."""
        shown = Shown(hash=digest) if digest else None
        return type(self)(shown=shown, arguments_final=self.arguments_final)

    def after_approval(self, by: str, definition: str, replaced: dict[str, Any] | None) -> Self:
        """Move on as a person approves. `replaced` has the old arguments, if they were edited."""
        shown = self.shown
        if shown and shown.arguments is None:
            shown = shown.replace(arguments=replaced)
        return self.replace(
            stage=Stage.APPROVED, by=by, definition=definition, reason="", shown=shown
        )

    def _lapse(self, reason: str) -> Self:
        return type(self)(stage=Stage.LAPSED, reason=reason, arguments_final=self.arguments_final)


def joined(*reasons: str | None) -> str | None:
    """Join the reasons that apply. An approval covers them all, so a hold must show them all."""
    return "; ".join(filter(None, reasons)) or None
