"""An agent as a capability of other agents."""

from chordal.core import shapes
from chordal.core.agent import Agent
from chordal.core.call import Arguments, Call
from chordal.core.capability import Capability, Definition
from chordal.core.task import Subtask

_PROMPT = "prompt: str | All that it needs to know, since it sees nothing of this task"


def as_capability(agent: Agent) -> Capability:
    def run(_: Call, arguments: Arguments) -> Subtask:
        if agent.input:
            return Subtask(agent.name, input=arguments)
        return Subtask(agent.name, arguments["prompt"])

    definition = Definition(
        name=agent.name,
        description=agent.description or f"Hand a piece of work to the agent {agent.name}.",
        parameters=shapes.schema_for(agent.input or _PROMPT),
        effect="read",  # Starting it changes nothing. Each of its own calls meets the policy.
        idempotent=True,
        searchable=False,
        revision=agent.digest(),
    )
    return Capability(definition, run)
