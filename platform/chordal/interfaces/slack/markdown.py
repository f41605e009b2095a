"""A model's Markdown as Slack's own markup, mrkdwn. The caller escapes the result.

Slack's `markdown` block would do this, but would also let a model's text disguise a link.
"""

from collections.abc import Callable, Iterable
from textwrap import indent

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

FENCE = "```"
_MARKS = {"strong": "*", "em": "_", "s": "~"}
_PARSER = MarkdownIt("js-default").disable(["entity", "reference"])


def code(text: str) -> str:
    """Put text in a code block. Backticks in the text can't close the block."""
    return f"{FENCE}\n" + text.replace("``", "`\u200b`\u200b") + f"\n{FENCE}"


def to_mrkdwn(markdown: str) -> str:
    try:
        return _blocks(Node(_PARSER.parse(markdown)).children)
    except RecursionError:  # Hundreds of marks, one inside the other.
        return markdown


def _blocks(nodes: Iterable[Node], between: str = "\n\n") -> str:
    return between.join(map(_block, nodes))


def _block(node: Node) -> str:
    match node.type:
        case "heading":
            return f"*{title}*" if (title := _inline(node, marks=False)) else ""
        case "fence" | "code_block":
            return code(node.content.removesuffix("\n"))
        case "blockquote":
            return indent(_blocks(node.children), "> ", lambda _: True)
        case "bullet_list":
            return _list(node, lambda _: "•")
        case "ordered_list":
            return _list(node, lambda position: f"{int(node.attrs.get('start', 1)) + position}.")
        case "table":
            return _table(node)
        case "hr":
            return "⸻"
    return _inline(node)


def _list(node: Node, marker: Callable[[int], str]) -> str:
    lines = []
    for position, item in enumerate(node.children):
        parts = [
            indent(_block(each), "    ") if each.type.endswith("_list") else _block(each)
            for each in item.children
        ]
        lines.append(f"{marker(position)} " + "\n".join(parts))
    return "\n".join(lines)


def _table(node: Node) -> str:
    """Slack has no tables in text, so the columns are lined up in a code block."""
    rows = [
        [_inline(cell, marks=False) for cell in row.children]
        for part in node.children
        for row in part.children
    ]
    widths = [min(60, max(map(len, column))) for column in zip(*rows, strict=True)]
    return code("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _inline(node: Node, marks: bool = True) -> str:
    inner = "".join(_inline(each, marks) for each in node.children)
    match node.type:
        case "text":
            return node.content
        case "softbreak" | "hardbreak":
            return "\n"
        case "code_inline":
            return f"`{node.content}`" if marks else node.content
        case "link" | "image":
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            return address if inner in ("", address) else f"{inner} ({address})"
    mark = _MARKS.get(node.type, "") if marks else ""
    return f"{mark}{inner}{mark}"
