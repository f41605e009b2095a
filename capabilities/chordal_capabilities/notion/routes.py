"""What a request to Notion does, and to what."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode
from uuid import UUID

from chordal_capabilities.sandbox.proxy import Request

ID = "-?".join(f"[0-9a-fA-F]{{{size}}}" for size in (8, 4, 4, 4, 12))
_WORD = r"[\w-]+"
"""In an id's place. A wrong one goes through, to get Notion's own error."""
_READS = {
    "GET": (
        rf"pages/{_WORD}(/markdown|/properties/[^/]+)?",
        rf"blocks/{_WORD}(/children)?",
        rf"databases/{_WORD}",
        rf"data_sources/{_WORD}(/templates)?",
        rf"(users|comments|file_uploads|views)(/{_WORD})?",
        rf"views/{_WORD}/queries/{_WORD}",
        "custom_emojis",
    ),
    "POST": (
        "search",
        rf"data_sources/{_WORD}/query",
        rf"views/{_WORD}/queries",
        "blocks/meeting_notes/query",
    ),
}
_CONTENT = "pages|blocks|databases|data_sources|comments|file_uploads|views"


def is_read(request: Request) -> bool:
    """Whatever is not known to be a read counts as a change."""
    path = request.path.partition("?")[0]
    return any(re.fullmatch(f"/v1/{each}", path) for each in _READS.get(request.method, ()))


def is_content(request: Request) -> bool:
    """Whether it is about the workspace's content, and not, say, about the token."""
    return bool(re.fullmatch(rf"/v1/({_CONTENT})(/{_WORD})*", request.path.partition("?")[0]))


def id_of(value: Any) -> str | None:
    """With dashes, as Notion writes it."""
    return str(UUID(value)) if isinstance(value, str) and re.fullmatch(ID, value) else None


def subject(request: Request) -> tuple[str, str] | None:
    """The kind and id of what the address names, such as `("blocks", id)`."""
    path, _, query = request.path.partition("?")
    kind, _, rest = path.removeprefix("/v1/").partition("/")
    if block := id_of(dict(parse_qsl(query)).get("block_id")):
        return "blocks", block
    id = id_of(rest.partition("/")[0])
    return (kind, id) if id else None


def parent_of(value: dict[str, Any]) -> tuple[str, str] | None:
    """Likewise for the parent that an object, or a request's body, gives."""
    if isinstance(parent := value.get("parent"), dict):
        for kind in ("block", "page", "data_source", "database"):
            if id := id_of(parent.get(f"{kind}_id")):
                return f"{kind}s", id
    return None


def canonical(request: Request) -> str:
    """The same for addresses that differ only in how they are spelled."""
    path, _, query = request.path.partition("?")
    pairs = sorted(pair for pair in parse_qsl(query) if pair != ("page_size", "100"))
    path = "/".join(id_of(part) or part for part in path.split("/"))
    return f"{path}?{urlencode(pairs)}"
