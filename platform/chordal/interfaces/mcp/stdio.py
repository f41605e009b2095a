"""The stdio transport: one message a line."""

import asyncio
import sys

from mcp import MCPError
from pydantic_core import to_json

from chordal.client import AsyncClient
from chordal.concurrency import in_thread
from chordal.interfaces.http.access import Access
from chordal.interfaces.http.tokens import Holder
from chordal.interfaces.mcp.protocol import Request, Server, parse, refusal
from chordal.interfaces.mcp.tools import QUICK_SECONDS, Json


async def serve(client: AsyncClient, tenant: str | None) -> None:
    """Serve until the input ends. Calls that are still open go on as tasks."""
    server = Server(client, client.connection.config())
    holder = {"name": f"{client.connection.user} (stdio)", "tenant": tenant, "decide": False}
    caller = Access(client, Holder.parse(holder, "--tenant"))

    async def on_wait(_task_id: str, notification: Json | None) -> None:
        _write(notification)

    async def answer(line: bytes) -> None:
        try:
            request = Request(caller, parse(line), on_wait)
        except MCPError as error:
            return _write(refusal(None, error))
        response = await server.answer(request)
        await server.sent(request, response)
        return _write(response)

    answering: set[asyncio.Task[None]] = set()
    while line := await in_thread(sys.stdin.buffer.readline):
        if line.strip():
            answering.add(task := asyncio.create_task(answer(line)))
            task.add_done_callback(answering.discard)
    if answering:  # By then each call has its answer, or has been noted as unanswered.
        await asyncio.wait(answering, timeout=1.5 * QUICK_SECONDS)


def _write(message: Json | None) -> None:
    if message:
        sys.stdout.buffer.write(to_json(message, inf_nan_mode="null") + b"\n")
        sys.stdout.buffer.flush()
