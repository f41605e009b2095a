"""Names, as results and messages show them."""

from collections.abc import Sequence


def quoted(name: str) -> str:
    """Where need be, so that one name can't pass for two."""
    return name if name.isprintable() else repr(name)


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def not_text(name: str) -> str:
    return f"{name} is binary, or text in another encoding than UTF-8."
