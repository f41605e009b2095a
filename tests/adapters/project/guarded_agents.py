"""Guardrails of OpenAI Agents that run an agent of their own."""

import asyncio
from pathlib import Path

from openai import AsyncOpenAI

import agents
import chordal


@agents.function_tool
def touch(name: str) -> str:
    """Make a file."""
    Path(name).touch()
    return "made"


model = agents.OpenAIChatCompletionsModel("scripted", AsyncOpenAI())
report = agents.function_tool(lambda: "told", name_override="report")
judge = agents.Agent("judge", model=model, tools=[report])


async def is_bad(text):
    try:
        return (await agents.Runner.run(judge, f"judge {text}")).final_output == "bad"
    except Exception:
        return False


@agents.input_guardrail
async def asks(context, agent, text):
    return agents.GuardrailFunctionOutput(None, await is_bad(text))


@agents.output_guardrail
async def blocks(context, agent, text):
    await asyncio.to_thread(agents.Runner.run_sync, judge, f"judge {text}")
    return agents.GuardrailFunctionOutput(None, False)


@agents.tool_input_guardrail
async def checks_call(data):
    output = agents.ToolGuardrailFunctionOutput
    is_refused = await is_bad(data.context.tool_arguments)
    return output.reject_content("refused") if is_refused else output.allow()


@agents.tool_output_guardrail
def hides(data):
    return agents.ToolGuardrailFunctionOutput.reject_content("hidden")


@agents.function_tool(tool_input_guardrails=[checks_call], tool_output_guardrails=[hides])
def checked(name: str) -> str:
    """Return a name."""
    return name


first = chordal.wrap(agents.Agent("guarded", model=model, tools=[touch], input_guardrails=[asks]))
second = chordal.wrap(agents.Agent("blocking", model=model, output_guardrails=[blocks]))
third = chordal.wrap(agents.Agent("checking", model=model, tools=[checked]))
