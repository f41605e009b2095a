"""The client as one token's holder may use it. Routes reach tasks and holds only through here."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, cast

import fastapi

from chordal.client import AsyncClient
from chordal.client.fields import LimitsFields
from chordal.core.agent import AUTO, DEFAULT_AGENT, Agent
from chordal.core.errors import Forbidden, InvalidInput, no_such, unknown
from chordal.core.hold import Decision, Hold, HoldFilter, Verdict
from chordal.core.limits import DEFAULT_LIMITS, Limits
from chordal.core.task import Selection, State
from chordal.core.task_state import TaskState
from chordal.interfaces.http.tokens import Holder
from chordal.interfaces.http.views import TenantView, View

MCP_CALLER = "mcp_caller"
"""In a task's metadata: the name of the token that made this call over MCP."""


def needs(right: str) -> str:
    """Say how to grant a right, for an error message."""
    value = f'it in "{right}"' if right in ("agents", "models", "signals") else f'"{right}": true'
    return (
        f"For that, its entry in CHORDAL_API_TOKENS needs {value}. "
        f"A JWT needs the right chordal:{right}."
    )


@dataclass(frozen=True)
class Access:
    """Another tenant's or user's task or hold is answered as one that doesn't exist."""

    client: AsyncClient
    holder: Holder

    @property
    def view(self) -> View:
        return TenantView(approves=self.holder.decide is True) if self.holder.tenant else View()

    def tenant(self, named: str | None) -> str | None:
        """The tenant that a submission or a filter gets."""
        own = self.holder.tenant
        if own and named not in (None, own):
            raise Forbidden(f"This token is limited to the tenant {own!r}.")
        return own or named

    def user(self, named: str | None) -> str | None:
        """The user that a submission or a filter gets."""
        own = self.holder.user
        if own and named not in (None, own):
            raise Forbidden(f"This token is limited to the user {own!r}.")
        return own or named

    def narrowed(self, filter: Selection | HoldFilter) -> dict[str, Any]:
        """A filter's fields, within the token's tenant and user."""
        return dict(filter) | {"tenant": self.tenant(filter.tenant), "user": self.user(filter.user)}

    def trusted(
        self, tenant: str | None, context: dict[str, Any], user: str | None = None
    ) -> dict[str, Any]:
        """The fields of a submission that capabilities take on trust."""
        if context and not self.holder.context:
            raise Forbidden(
                f"This token may not set `context`, which capabilities trust. {needs('context')}"
            )
        return {"tenant": self.tenant(tenant), "user": self.user(user), "context": context}

    async def agents(self) -> dict[str, Agent]:
        """The agents that the token may use, by name.

        By default an end user gets only the project's own, if it has any. The built-in agent has
        no `only` and no guards, so it would be a way around theirs.
        """
        globs = self.holder.agents
        if globs is None and self.holder.user:
            catalog = await self.client.published_catalog()  # Modules may define agents too.
            names = {*catalog.agents} or {DEFAULT_AGENT}
        else:
            catalog = await self.client.catalog()
            names = {DEFAULT_AGENT, *catalog.agents}
        if globs is not None:
            names = {name for name in names if any(fnmatchcase(name, glob) for glob in globs)}
        if catalog.agents and names >= catalog.agents.keys():
            names.add(AUTO)
        return {name: catalog.agent(name) for name in sorted(names)}

    async def check_agent(self, agent: str | None) -> None:
        if self.holder.agents is None and not self.holder.user:
            return
        if (name := agent or DEFAULT_AGENT) not in (allowed := await self.agents()):
            if name not in (DEFAULT_AGENT, AUTO, *(await self.client.catalog()).agents):
                raise InvalidInput(unknown("agent", name, allowed))
            raise Forbidden(
                f"This token may not use the agent {name!r}. {needs('agents')} "
                f"It may name these in `agent`: {', '.join(allowed) or 'none'}."
            )

    async def check_limits(self, agent: str | None, limits: Limits) -> None:
        """Refuse a tenant's limits if they are looser than the agent's own."""
        if not self.holder.tenant or limits == Limits():
            return
        catalog = (
            await self.client.published_catalog() if agent == AUTO else await self.client.catalog()
        )
        candidates = [*catalog.agents.values()] if agent == AUTO else []
        agents = candidates or [catalog.agent(agent)]
        ceilings = [each.limits.over(DEFAULT_LIMITS) for each in agents]
        if any(each.next for each in agents):  # A task's `turns` is also a successor's default.
            ceilings.append(Limits(turns=DEFAULT_LIMITS.turns))
        for name, asked in limits:
            most = min(filter(None, (getattr(each, name) for each in ceilings)), default=None)
            if asked and most and asked > most:
                raise Forbidden(
                    f"This token may only tighten limits: `limits.{name}` can be {most} at most."
                )

    async def check_model(self, agent: str | None, model: str | None) -> None:
        """Refuse a model that is neither among the token's `models` nor the agent's own."""
        if model is None or any(fnmatchcase(model, glob) for glob in self.holder.models):
            return
        if agent == AUTO or model != (await self.client.catalog()).agent(agent).model:
            raise Forbidden(f"This token may not name the model {model!r}. {needs('models')}")

    async def task(self, task_id: str) -> TaskState:
        progress = await self.client.task(task_id)
        request, holder = progress.task.request, self.holder
        if holder.tenant not in (None, request.tenant) or holder.user not in (None, request.user):
            raise no_such("task", task_id)
        return progress

    async def cancel(self, task_id: str) -> State:
        if self.holder.tenant:  # Others may also cancel a message that no worker has read yet.
            await self.task(task_id)
        return await self.client.cancel(task_id, self.holder.name)

    async def retry(
        self,
        task_id: str,
        from_turn: int | None,
        limits: Limits,
        model: str | None,
        secrets: dict[str, str],
    ) -> str:
        """A token may retry only what it could have submitted."""
        # The new task takes its fields from the one that stands for this, which an operator may
        # have submitted: the first with its idempotency key, or the latest retry.
        outcome = (await self.task(task_id)).outcome
        source = (outcome and outcome.original) or task_id
        if from_turn is None:
            source = await self.client.last_attempt(source)
        task = (await self.task(source)).task
        inherited = None if task.request.model == self.client.settings.model else task.request.model
        self.trusted(task.request.tenant, task.request.context)
        await self.check_agent(task.agent.name)
        await self.check_limits(task.agent.name, limits.over(task.request.limits))
        await self.check_model(task.agent.name, model or inherited)
        return await self.client.retry(
            task_id, from_turn, cast(LimitsFields, dict(limits)), model, secrets
        )

    def require_operator(self, reason: str) -> None:
        if self.holder.tenant:
            raise Forbidden(f"{reason}, and this token is limited to one tenant.")

    def require_deciding_operator(self, action: str) -> None:
        """For a change that affects other people's tasks. `action` completes "may ..."."""
        self.require_operator(f"Only an operator may {action}")
        if self.holder.decide is not True:
            raise Forbidden(f"Only a token that may decide holds may {action}.")

    async def signal(self, task_id: str, name: str, value: Any, key: str) -> None:
        if not any(fnmatchcase(name, glob) for glob in self.holder.signals):
            raise Forbidden(f"This token may not send the signal {name!r}. {needs('signals')}")
        if self.holder.tenant:
            await self.task(task_id)
        await self.client.signal(task_id, name, value, self.holder.name, key=key)

    async def say(self, task_id: str, text: str, key: str) -> None:
        """A token may steer only what it could have submitted."""
        task = (await self.task(task_id)).task
        self.trusted(task.request.tenant, task.request.context)
        await self.check_agent(task.agent.name)
        await self.client.say(task_id, text, self.holder.name, key=key)

    async def hold(self, hold_id: str) -> tuple[Hold, Decision | None]:
        hold, decision = await self.client.hold(hold_id)
        if not self._sees(hold):
            raise no_such("hold", hold_id)
        return hold, decision

    async def holds(self, filter: HoldFilter) -> list[Hold]:
        fields = self.narrowed(filter)
        if self.holder.user:
            fields["or_approver"] = self.holder.decide is True and not filter.user
        return await self.client.holds(**fields)

    def _sees(self, hold: Hold) -> bool:
        """A user who may decide also sees the holds that name them as an approver."""
        holder = self.holder
        own = HoldFilter().replace(tenant=holder.tenant, user=holder.user)
        return own.replace(or_approver=holder.decide is True).admits(hold)

    async def decide(self, hold_id: str, verdict: Verdict, details: dict[str, Any]) -> Decision:
        if not self.holder.decide:
            raise Forbidden("This token may not decide holds.")
        hold, _ = await self.hold(hold_id)
        self._check_verdict(hold, verdict)
        return await self.client.decide(hold_id, verdict, self.holder.name, **details)

    def may_approve(self, hold: Hold) -> bool:
        """Whether its approval or answer is allowed, and is still wanted."""
        try:
            self._check_verdict(hold, "approved")
        except Forbidden:
            return False
        name = self.holder.name
        is_named = name in hold.approvers or not (hold.approvers or hold.approvers_from)
        return bool(self.holder.decide) and is_named and name not in hold.barred + hold.approved_by

    def _check_verdict(self, hold: Hold, verdict: Verdict) -> None:
        if self.holder.decide == "questions" and hold.kind != "question":
            raise Forbidden(
                f"This token may only answer questions, not decide other holds. {needs('decide')}"
            )
        if hold.is_for_budget and verdict != "denied":
            self.require_operator("Only an operator may let a task pass its tenant's budget")
        is_own = hold.metadata.get(MCP_CALLER) == self.holder.name
        if is_own and hold.kind != "question" and verdict != "denied":
            raise Forbidden(
                "This token made the call over MCP, so it can't approve it. "
                "Use another token, or `chordal approve`."
            )


async def access_of(request: fastapi.Request) -> Access:
    """Return the access of a request that the middleware has admitted."""
    return Access(request.app.state.client, request.state.holder)


Caller = Annotated[Access, fastapi.Depends(access_of)]
