"""The same agent in each SDK."""

import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pydantic_ai
from agents.mcp import MCPServerStdio
from fastmcp.client.transports import StdioTransport
from openai import AsyncOpenAI
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import agents
import chordal

TIME_SERVER = ["-m", "mcp_server_time"]
MARKS = {"look_*": "read", "convert_*": "read"}
both_have_paid = threading.Barrier(2, timeout=60)


@dataclass
class Shop:
    tenant: str | None
    lock: object = field(default_factory=threading.Lock)
    """No serializer takes it."""


def deps(turn):
    return Shop(turn.tenant)


def log(name, line):
    with Path(f"{name}.log").open("a") as file:
        file.write(f"{line}\n")


def refund(order: str, cents: int = 100) -> str:
    """Refund an order."""
    log(order, cents)
    return f"refunded {cents}"


def pay(order: str, outcome: str) -> str:
    """Pay for an order."""
    log(order, "paid")
    if outcome == "die":
        both_have_paid.wait()  # So that one crash cuts off the call of each SDK.
        os._exit(1)
    raise RuntimeError("the bank hung up")


def sign(order: str) -> str:
    """Sign for an order."""
    return "signed"


client = AsyncOpenAI(max_retries=0)
model = OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=client))
first = pydantic_ai.Agent(
    model, deps_type=Shop, tools=[refund, pay, pydantic_ai.Tool(sign, requires_approval=True)]
)


@first.tool(name="look_up")
async def look_up_first(ctx: pydantic_ai.RunContext[Shop], order: str) -> dict:
    return {"order": order, "tenant": ctx.deps.tenant}


@first.tool
def look_closely(ctx: pydantic_ai.RunContext[Shop]) -> str:
    if not ctx.tool_call_approved:
        raise pydantic_ai.ApprovalRequired
    return "seen"


@first.tool_plain
def look_again() -> str:
    raise pydantic_ai.ModelRetry("name an order")


pydantic_shop = chordal.wrap(first, name="pydantic", deps=deps, tools=MARKS)
clock = pydantic_ai.Agent(model, toolsets=[MCPToolset(StdioTransport(sys.executable, TIME_SERVER))])
pydantic_clock = chordal.wrap(clock, name="pydantic_clock", tools=MARKS)


@agents.function_tool
async def look_up(ctx: agents.RunContextWrapper[Shop], order: str) -> dict:
    return {"order": order, "tenant": ctx.context.tenant}


@agents.input_guardrail
def polite(ctx, agent, text):
    return agents.GuardrailFunctionOutput(None, "rude" in str(text))


chat = agents.OpenAIChatCompletionsModel("scripted", client)
tools = [*map(agents.function_tool, (refund, pay)), agents.function_tool(sign, needs_approval=True)]
second = agents.Agent("shop", model=chat, tools=[look_up, *tools])
openai_shop = chordal.wrap(second, name="openai", deps=deps, tools=MARKS)
desk = agents.Agent("desk", model="scripted", handoffs=[second], input_guardrails=[polite])
openai_desk = chordal.wrap(desk, deps=deps, tools=MARKS)
server = MCPServerStdio({"command": sys.executable, "args": TIME_SERVER}, cache_tools_list=True)
openai_clock = chordal.wrap(
    agents.Agent("openai_clock", model=chat, mcp_servers=[server]), tools=MARKS
)


async def consult_pydantic(question: str) -> str:
    """Ask an expert."""
    return (await first.run(question, deps=Shop("inner"))).output


async def consult_openai(question: str) -> str:
    """Ask an expert."""
    return (await agents.Runner.run(second, question, context=Shop("inner"))).final_output


def block_on_pydantic(question: str) -> str:
    """Ask an expert."""
    return asyncio.run(consult_pydantic(question))


def block_on_openai(question: str) -> str:
    """Ask an expert."""
    return agents.Runner.run_sync(second, question).final_output


def block_in_a_pool(question: str) -> str:
    """Ask an expert."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(block_on_openai, question).result()


def block_in_a_thread(question: str) -> str:
    """Ask an expert."""
    said = []

    def ask():
        try:
            said.append(block_on_pydantic(question))
        except Exception as error:
            said.append(str(error))

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    return said[0]


experts = [consult_pydantic, consult_openai, block_on_pydantic, block_on_openai]
experts += [block_in_a_pool, block_in_a_thread]
leads = {
    "pydantic": pydantic_ai.Agent(model, tools=experts),
    "openai": agents.Agent(
        "lead",
        model=chat,
        tools=[*map(agents.function_tool, experts), second.as_tool("shop", "Ask the shop.")],
    ),
}
DELEGATING = MARKS | {"consult_*": {"delegates": True}, "block_*": {"delegates": True}}
UNMARKED = {"*": "read"}
pydantic_lead = chordal.wrap(leads["pydantic"], name="pydantic_lead", tools=DELEGATING)
openai_lead = chordal.wrap(leads["openai"], name="openai_lead", deps=deps, tools=DELEGATING)
pydantic_unmarked = chordal.wrap(leads["pydantic"], name="pydantic_unmarked", tools=UNMARKED)
openai_unmarked = chordal.wrap(leads["openai"], name="openai_unmarked", tools=UNMARKED)
DENIED = {"tools": DELEGATING, "policy": {"deny": ["consult_*"]}}
pydantic_denied = chordal.wrap(leads["pydantic"], name="pydantic_denied", **DENIED)
openai_denied = chordal.wrap(leads["openai"], name="openai_denied", **DENIED)


def topic(turn):
    return turn.prompt[::-1]


async def instructions(ctx, agent):
    return await consult_openai(f"Brief on {ctx.context}")


class Debriefing(agents.AgentHooks):
    async def on_end(self, context, agent, output):
        await consult_pydantic(f"Debrief on {context.context}")


async def brief_pydantic(ctx: pydantic_ai.RunContext[str]) -> str:
    return await consult_pydantic(f"Brief on {ctx.deps}")


prepared = pydantic_ai.Agent(model, instructions=brief_pydantic)


@prepared.output_validator
async def debrief(ctx: pydantic_ai.RunContext[str], output: str) -> str:
    return await consult_openai(f"Debrief on {ctx.deps}")


pydantic_briefed = chordal.wrap(prepared, name="pydantic_briefed", deps=topic)
briefed = agents.Agent("openai_briefed", instructions=instructions, model=chat, hooks=Debriefing())
openai_briefed = chordal.wrap(briefed, deps=topic)
responses = agents.OpenAIResponsesModel("scripted", client)
openai_responses = chordal.wrap(agents.Agent("responses", model=responses))


@chordal.agent()
async def blocker(turn, seconds: float) -> None:
    """Block the loop that the SDKs' requests run on."""

    async def block():
        log("blocker", turn.task_id)
        time.sleep(seconds)

    await turn.once(block)
