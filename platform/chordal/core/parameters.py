"""A function's parameters: their schema, and a model's arguments as their Python types."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from chordal.core.call import Arguments, Call
from chordal.core.errors import CallError, InvalidInput
from chordal.core.record import explain


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the name, and costs tokens in every request.


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        self.description = (docstring.description or "").strip()
        try:
            if inspect.isasyncgenfunction(function):
                raise TypeError("a capability returns its result, and this one yields")
            hints = _parameter_hints(function)
            self._hidden = [name for name, hint in hints.items() if hint in (Call, Call | None)]
            self._model = self._arguments_model(hints, docstring)
            self.schema = self._model.model_json_schema(schema_generator=_Untitled)
        except (NameError, TypeError, PydanticUserError) as error:
            reason = str(error).splitlines()[0]
            raise InvalidInput(f"capability {function.__qualname__}: {reason}") from None
        del self.schema["title"]
        simple = (str, int, float, bool)
        self.checks_more_than_schema = any(
            hint not in simple for key, hint in hints.items() if key not in self._hidden
        )

    def _arguments_model(
        self, hints: dict[str, Any], docstring: docstring_parser.Docstring
    ) -> type[BaseModel]:
        described = {param.arg_name: param.description for param in docstring.params}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"a model can't pass {parameter} by name")
            if name in ("self", "cls") and name not in hints:
                raise TypeError(
                    "mark a method on an instance: `name = capability(instance.method)`"
                )
            if name not in self._hidden:
                hint = hints.get(name, Any)
                notes = [
                    note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)
                ]
                extra: dict[str, Any] = {}
                if description := described.get(name) or " ".join(notes):
                    extra["description"] = description
                if (
                    not isinstance(parameter.default, FieldInfo)
                    and parameter.default is not parameter.empty
                ):
                    extra["default"] = parameter.default
                # Aliased, so that a parameter may be called `schema`, `json` or `_id`.
                fields[f"field_{name}"] = (hint, Field(alias=name, **extra))
        return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)

    def bind(self, arguments: Arguments) -> Arguments:
        """The arguments as the Python types that the signature names, with defaults filled in."""
        try:
            values = self._model.model_validate(arguments).__dict__
        except ValidationError as error:
            raise CallError(explain(error, lambda _: "Invalid arguments")) from None
        return {name.removeprefix("field_"): value for name, value in values.items()}

    def run(self, call: Call, arguments: Arguments) -> Any:
        return self._function(**self.bind(arguments), **dict.fromkeys(self._hidden, call))

    def by_name(self, function: Callable[..., Any]) -> Callable[[Any, Arguments], Any]:
        return lambda first, arguments: function(first, **self.bind(arguments))


def _parameter_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Without the return type, which is often imported only for type checkers."""
    parameters = inspect.signature(function).parameters
    written = {name: p.annotation for name, p in parameters.items() if p.annotation is not p.empty}
    names = getattr(inspect.unwrap(function), "__globals__", {})
    hints = get_type_hints(SimpleNamespace(__annotations__=written), names, include_extras=True)
    for name, parameter in parameters.items():
        if isinstance(parameter.default, FieldInfo):  # As in `count: int = Field(3, gt=0)`.
            hints[name] = Annotated[hints.get(name, Any), parameter.default]
    return hints
