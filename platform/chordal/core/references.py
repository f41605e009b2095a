"""The user's code, named as `module:attribute` so that an agent stays plain data."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

_FORM = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def name_of(value: Any) -> Any:
    """A function or class as its name. Anything else is left for the field to judge."""
    if not (callable(value) and hasattr(value, "__qualname__")):
        return value
    if value.__module__ == "__main__" or "<" in value.__qualname__:
        raise ValueError(
            f"workers can't import {value.__qualname__}. Define it at the top level of a module"
        )
    return f"{value.__module__}:{value.__qualname__}"


def is_reference(text: str) -> bool:
    return bool(_FORM.fullmatch(text))


def _well_formed(text: str) -> str:
    if not is_reference(text):
        raise ValueError(f"expected module:attribute, such as my_checks:is_polite, not {text!r}")
    return text


Reference = Annotated[str, BeforeValidator(name_of), AfterValidator(_well_formed)]
