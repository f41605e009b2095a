"""`@capability`: from a function's signature and docstring to a definition."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from hashlib import sha256
from types import CodeType, SimpleNamespace
from typing import Annotated, Any, TypeVar, cast, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from chordal.core.call import Arguments, Call
from chordal.core.capability import (
    DEFAULT_POOL,
    DEFAULT_TIMEOUT,
    Capability,
    Coverage,
    Definition,
    Effect,
)
from chordal.core.errors import CallError, InvalidInput
from chordal.core.record import explain

Function = TypeVar("Function", bound=Callable[..., Any])
ATTRIBUTE = "__capability__"


@overload
def capability(function: Function, /) -> Function: ...
@overload
def capability(
    *,
    effect: Effect = ...,
    idempotent: bool | None = ...,
    name: str | None = ...,
    timeout: float = ...,
    pool: str = ...,
    searchable: bool = ...,
    ask: Callable[..., bool | str | None] | None = ...,
    preview: Callable[..., str] | None = ...,
    covers: Callable[..., Coverage] | None = ...,
    touches: Callable[..., Any] | None = ...,
) -> Callable[[Function], Function]: ...
def capability(
    function: Any = None,
    /,
    *,
    effect: Effect = "external",
    idempotent: bool | None = None,
    name: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    pool: str = DEFAULT_POOL,
    searchable: bool = True,
    ask: Callable[..., bool | str | None] | None = None,
    preview: Callable[..., str] | None = None,
    covers: Callable[..., Coverage] | None = None,
    touches: Callable[..., Any] | None = None,
) -> Any:
    """Let models call a function. It stays an ordinary function for everyone else.

    `ask`, `preview` and `touches` get the `Call` and then the arguments by name; `covers` gets a
    policy rule's text and then the arguments by name. See `Capability` for what each means.
    """

    def mark(function: Function) -> Function:
        if not (callable(function) and hasattr(function, "__qualname__")):
            raise InvalidInput(
                f"@capability takes a function and options by name, as in "
                f'@capability(effect="read"). It got {function!r}.'
            )
        signature = _Signature(function)
        fields = {
            "name": name or function.__name__,
            "description": signature.description,
            "parameters": signature.schema,
            "effect": effect,
            "idempotent": effect == "read" if idempotent is None else idempotent,
            "timeout": timeout,
            "pool": pool,
            "searchable": searchable,
            "revision": _revision(function),
        }
        marked = Capability(
            Definition.parse(fields, f"capability {function.__qualname__}"),
            run=signature.run,
            check=signature.bind if signature.checks_more_than_schema else None,
            ask=ask and signature.by_name(ask),
            preview=preview and signature.by_name(preview),
            covers=covers and signature.by_name(covers),
            touches=touches and signature.by_name(touches),
        )
        # A bound method takes no attributes, and a function may be marked under a second name.
        plain = inspect.isfunction(function) and not hasattr(function, ATTRIBUTE)
        holder: Any = function if plain else update_wrapper(partial(function), function)
        setattr(holder, ATTRIBUTE, marked)
        return cast(Function, holder)

    return mark(function) if function else mark


def capability_of(value: object) -> Capability | None:
    """The capability that a value is, or that `@capability` made of it."""
    found = value if isinstance(value, Capability) else inspect.getattr_static(value, ATTRIBUTE, 0)
    return found if isinstance(found, Capability) else None


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the name, and costs tokens in every request.


class _Signature:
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


def _revision(function: Callable[..., Any]) -> str:
    """A hash of the function's own code, wherever in its file it stands."""

    def parts(value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, [parts(item) for item in value.co_consts]
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    code = getattr(inspect.unwrap(function), "__code__", None)
    return sha256(repr(parts(code)).encode()).hexdigest()[:12]
