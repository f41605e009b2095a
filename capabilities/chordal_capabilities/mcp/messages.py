"""What servers send: lists of tools, and results."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types

from chordal import Result
from chordal_capabilities.mcp.schemas import mend

logger = logging.getLogger("chordal.mcp")


async def mend_tools(message: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """Client middleware. The library would refuse a whole page for the sake of one tool."""
    reply = await send(message)
    if message.method != "tools/list" or not isinstance(reply.get("tools"), list):
        return reply
    return reply | {"tools": [*filter(None, map(_tool, reply["tools"]))]}


def _tool(sent: Any) -> dict[str, Any] | None:
    if not (isinstance(sent, dict) and isinstance(sent.get("name"), str) and sent["name"]):
        logger.warning("An MCP server lists a tool without a name: %.200r", sent)
        return None
    hints = sent["annotations"] if isinstance(sent.get("annotations"), dict) else {}
    return {
        "name": sent["name"],
        "description": str(sent.get("description") or sent.get("title") or "").strip(),
        "inputSchema": mend(sent.get("inputSchema")),
        "annotations": {
            k: v for k, v in hints.items() if k.endswith("Hint") and v in (True, False)
        },
    }


def result_of(reply: types.CallToolResult) -> Result:
    parts = [*map(_text, reply.content)]
    has_text = any(isinstance(block, types.TextContent) for block in reply.content)
    if reply.structured_content is not None and not has_text:  # Text is meant to repeat it.
        parts.append(Result.of(reply.structured_content).content)
    return Result("\n".join(parts) or "(no content)", error=bool(reply.is_error))


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return f"[{block.type}: {_unshown(block.mime_type, block.data)}]"
        case types.ResourceLink():
            return f"[link to {block.name}: {block.uri}] {block.description or ''}".strip()
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[resource {resource.uri}]\n{resource.text}"
    return f"[resource {resource.uri}: {_unshown(resource.mime_type, resource.blob)}]"


def _unshown(mime_type: str | None, base64: str) -> str:
    return f"{mime_type or 'binary'}, {len(base64.rstrip('=')) * 3 // 4:,} bytes, not shown"
