import pytest
from hypothesis import given
from hypothesis import strategies as st

from chordal.core.schemas import conform, schema_of

NULL = {"type": "null"}


def test_types_defaults_and_descriptions_become_a_schema():
    schema = schema_of(
        "label: Literal['a, b', 'c|d'] | its kind, if it's known, urgent: bool = false\n"
        "note: str | None = None | list of worries, tags: dict[str, list[int]], topic"
    )
    assert schema["properties"] == {
        "label": {
            "type": "string",
            "enum": ["a, b", "c|d"],
            "description": "its kind, if it's known",
        },
        "urgent": {"type": "boolean", "default": False},
        "note": {
            "anyOf": [{"type": "string"}, NULL],
            "default": None,
            "description": "list of worries",
        },
        "tags": {
            "type": "object",
            "additionalProperties": {"type": "array", "items": {"type": "integer"}},
        },
        "topic": {"type": "string"},
    }
    assert schema["required"] == ["label", "tags", "topic"]
    given = {"label": schema["properties"]["label"]["enum"][0], "tags": {}, "topic": ""}
    assert conform(schema, given | {"urgent": True}) == given | {"urgent": True, "note": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: strr", "field 'a': Unknown type 'strr'. Did you mean 'str'"),
        ("a: print('x')", "is not a type"),
        ("a: int = 'x'", "doesn't fit"),
        ("a: Literal[bug]", "Put text in quotes"),
        ("a: int, a: str", "appears twice"),
        ("order id: str", "expected a field"),
        ("a: list[int", "can't read"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        schema_of(text)


@given(st.lists(st.sampled_from([*"a:,|=[]'\n 1", "int", "list", "Literal", "None"])).map("".join))
def test_any_text_gives_a_schema_or_a_message(text):
    try:
        schema = schema_of(text)
    except ValueError as error:
        assert str(error)
    else:
        assert set(schema["required"]) <= set(schema["properties"])
