"""Making capabilities: of a function by `@capability`, and of an agent."""

import ast
import inspect
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from copy import copy
from functools import partial, update_wrapper
from hashlib import sha256
from itertools import chain, takewhile
from types import CodeType, ModuleType, SimpleNamespace
from typing import Annotated, Any, TypeVar, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from chordal.core import langchain, schemas
from chordal.core.agent import Agent
from chordal.core.call import Arguments, Call
from chordal.core.capability import (
    DEFAULT_POOL,
    DEFAULT_TIMEOUT,
    Capability,
    Coverage,
    Definition,
    Effect,
)
from chordal.core.errors import InvalidArguments, InvalidInput
from chordal.core.record import explain
from chordal.core.serialization import items_of
from chordal.core.task import Subtask


def parameter_hints(
    function: Callable[..., Any], parameters: Iterable[inspect.Parameter]
) -> dict[str, Any]:
    """Return the parameters' types. Raises `NameError` for a type that can't be found."""
    by_name = {parameter.name: parameter for parameter in parameters}
    written = {name: p.annotation for name, p in by_name.items() if p.annotation is not p.empty}
    holder = SimpleNamespace(__annotations__=written)
    module = getattr(inspect.unwrap(function), "__globals__", None)
    if module is None:  # A class, or an instance of one with `__call__`.
        module = vars(sys.modules[function.__module__])
    names = {"Call": Call} | module
    while True:
        try:
            hints = get_type_hints(holder, names, include_extras=True)
            break
        except NameError as error:
            if not error.name or error.name in names or not _import(error.name, names):
                raise
    for name, parameter in by_name.items():
        if isinstance(parameter.default, FieldInfo):  # As in `count: int = Field(3, gt=0)`.
            hints[name] = Annotated[hints.get(name, Any), parameter.default]
    return hints


def _import(name: str, names: dict[str, Any]) -> bool:
    """Run the module's own import of this one name, which `if TYPE_CHECKING:` skipped."""
    with suppress(ImportError, KeyError, OSError, SyntaxError, TypeError):
        source = inspect.getsource(sys.modules[names["__name__"]])
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                node.names = [a for a in node.names if (a.asname or a.name.split(".")[0]) == name]
                if node.names:
                    exec(compile(ast.Module([node], []), names["__file__"], "exec"), names)
    return name in names


_HEADING = re.compile(
    r"((keyword |other )?(args|arguments|parameters|params)):?", flags=re.IGNORECASE
)
_FIELD = re.compile(r"[:@](?:param|parameter|arg|argument|key|keyword|type) (?:[^:]* )?(\w+):.*")
_ENTRY = re.compile(r"(\w+) *(?:\(.*?\))? *(?::.*)?")


def _split_docstring(docstring: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return all the text that is not about one parameter, and each parameter's own text."""
    described = {
        param.arg_name: _own_text(param.description or "", docstring)
        for param in docstring_parser.parse(docstring).params
        if param.arg_name in parameters
    }
    kept: list[str] = []
    under_heading, entry_text = False, ""
    for line in docstring.splitlines():
        text = line.strip()
        entry = _FIELD.fullmatch(text) or (_ENTRY.fullmatch(text) if under_heading else None)
        if described and _HEADING.fullmatch(text):
            under_heading, entry_text = True, "-" * len(text)  # NumPy's style underlines it.
        elif entry and entry[1] in described:
            entry_text = described[entry[1]]
        elif not text or text not in entry_text:
            kept.append(line)
            entry_text = entry_text if not text else ""
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip(), described


def _own_text(description: str, docstring: str) -> str:
    """In Sphinx's style the parser gives the last parameter the unindented paragraphs after it."""
    first, *rest = description.split("\n\n")
    return "\n\n".join([first, *takewhile(lambda text: f"\n\n{text}" not in docstring, rest)])


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the name, and costs tokens in every request.


class Parameters:
    def __init__(self, function: Callable[..., Any], kind: str = "capability") -> None:
        self._function = function
        target, parameters = _open_parameters(function)
        named: Any = function if hasattr(function, "__name__") else target
        named = named if hasattr(named, "__name__") else type(target)
        self.name: str = named.__name__
        self.qualified_name: str = getattr(named, "__qualname__", self.name)
        self.code: Callable[..., Any] = target if hasattr(target, "__name__") else named.__call__
        """The function that holds the code, behind any `partial` or callable object."""
        self._yields = inspect.isgeneratorfunction(inspect.unwrap(self.code))
        docstring = getattr(function, "__dict__", {}).get("__doc__") or _docstring(target)
        self.description, described = _split_docstring(
            inspect.cleandoc(docstring), inspect.signature(target).parameters
        )
        try:
            if inspect.isasyncgenfunction(self.code):
                raise TypeError("a capability returns its result, and this one yields")
            hints = parameter_hints(self.code, parameters)
            self._hidden = [name for name, hint in hints.items() if hint in (Call, Call | None)]
            self._model = self._arguments_model(parameters, hints, described)
            self.schema = self._model.model_json_schema(schema_generator=_Untitled)
        except (NameError, TypeError, PydanticUserError) as error:
            reason = str(error).splitlines()[0]
            raise InvalidInput(f"{kind} {self.qualified_name}: {reason}") from None
        del self.schema["title"]
        self.factories = {
            name for name, field in self._model.model_fields.items() if field.default_factory
        }
        simple = (str, int, float, bool)
        self.checks_more_than_schema = any(
            hint not in simple for key, hint in hints.items() if key not in self._hidden
        )

    def _arguments_model(
        self, parameters: list[inspect.Parameter], hints: dict[str, Any], described: dict[str, str]
    ) -> type[BaseModel]:
        fields: dict[str, Any] = {}
        for parameter in parameters:
            name = parameter.name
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

    def _validated(self, arguments: Arguments, call: Call | None = None) -> BaseModel:
        try:
            return self._model.model_validate(arguments, context=call)
        except ValidationError as error:
            raise InvalidArguments(explain(error, lambda _: "Invalid arguments")) from None

    def bind(self, arguments: Arguments, call: Call | None = None) -> Arguments:
        """The arguments as the Python types that the signature names, with defaults filled in.
        Without the call, a `File` has only the name that was given."""
        values = self._validated(arguments, call).__dict__
        return {name.removeprefix("field_"): value for name, value in values.items()}

    def computed_defaults(self, arguments: Arguments) -> Arguments:
        """Call the `default_factory` of each omitted argument, and return the values as JSON."""
        values = self._validated(arguments)
        omitted = self.factories - values.model_fields_set
        return values.model_dump(mode="json", include=omitted, by_alias=True)

    def run(self, call: Call, arguments: Arguments) -> Any:
        value = self._function(**self.bind(arguments, call), **dict.fromkeys(self._hidden, call))
        # A generator's body runs only as it is read, and what it raises is the call's failure.
        return items_of(value) if self._yields and inspect.isgenerator(value) else value

    def by_name(self, function: Callable[..., Any]) -> Callable[[Any, Arguments], Any]:
        def call(first: Any, arguments: Arguments) -> Any:
            return function(
                first, **self.bind(arguments, first if isinstance(first, Call) else None)
            )

        return call


def _open_parameters(
    function: Callable[..., Any],
) -> tuple[Callable[..., Any], list[inspect.Parameter]]:
    """The callable behind any `partial`, and the parameters that are still open.

    What a `partial` binds is the developer's choice, and may be a key. The model never sees it.
    """
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(function, partial):
        args, keywords = function.args + args, function.keywords | keywords
        function = function.func
    try:
        signature = inspect.signature(partial(function, *args, **keywords))
    except ValueError as error:  # Its text can hold the bound values.
        name = getattr(function, "__qualname__", type(function).__name__)
        raise InvalidInput(f"capability {name}: can't read its parameters") from error.__cause__
    return function, [each for each in signature.parameters.values() if each.name not in keywords]


def _docstring(function: Callable[..., Any]) -> str:
    """Return a docstring. For a callable object, use that of `__call__`, or else of its class."""
    own = None if hasattr(function, "__name__") else type(function).__call__.__doc__
    return own or inspect.getdoc(function) or ""


Function = TypeVar("Function")
ATTRIBUTE = "__capability__"
logger = logging.getLogger(__name__)


@overload
def capability(
    function: Function,
    /,
    *,
    effect: Effect = ...,
    idempotent: bool | None = ...,
    name: str | None = ...,
    timeout: float = ...,
    pool: str = ...,
    searchable: bool = ...,
    ask: Callable[..., bool | str | None] | None = ...,
    reconcile: Callable[..., Any] | None = ...,
    version: str | int | None = ...,
) -> Function: ...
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
    reconcile: Callable[..., Any] | None = ...,
    version: str | int | None = ...,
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
    reconcile: Callable[..., Any] | None = None,
    version: str | int | None = None,
) -> Any:
    """Let models call a function or a LangChain tool. It stays as it was for everyone else.

    `ask`, `preview`, `touches` and `reconcile` get the `Call` and then the arguments by name;
    `covers` gets a policy rule's text and then the arguments by name. See `Capability` for what
    each means.
    """

    def mark(function: Any) -> Any:
        is_tool = langchain.is_tool(function)
        if not (callable(function) or is_tool):
            raise InvalidInput(
                f"@capability takes a function and options by name, as in "
                f'@capability(effect="read"). It got {function!r}.'
            )
        parameters = langchain.ToolParameters(function) if is_tool else Parameters(function)
        fields = {
            "name": name or parameters.name,
            "description": parameters.description,
            "parameters": parameters.schema,
            "effect": effect,
            "idempotent": effect == "read" if idempotent is None else idempotent,
            "timeout": timeout,
            "pool": pool,
            "searchable": searchable,
            "reconciles": bool(reconcile),
            "revision": revision_of(parameters.code) if version is None else str(version),
        }
        marked = Capability(
            Definition.parse(fields, f"capability {parameters.qualified_name}"),
            run=parameters.run,
            check=parameters.bind if parameters.checks_more_than_schema else None,
            ask=ask and parameters.by_name(ask),
            preview=preview and parameters.by_name(preview),
            covers=covers and parameters.by_name(covers),
            touches=touches and parameters.by_name(touches),
            reconcile=reconcile and parameters.by_name(reconcile),
            version=None if version is None else str(version),
            computed_defaults=parameters.computed_defaults if parameters.factories else None,
        )
        if is_tool:  # It stays a LangChain tool, which is a pydantic model.
            tool = copy(function) if capability_of(function) else function
            vars(tool)[ATTRIBUTE] = marked
            return tool
        # A bound method takes no attributes, and a function may be marked under a second name.
        plain = inspect.isfunction(function) and not hasattr(function, ATTRIBUTE)
        holder: Any = function if plain else update_wrapper(partial(function), function)
        setattr(holder, ATTRIBUTE, marked)
        return holder

    return mark(function) if function else mark


def capability_of(value: object) -> Capability | None:
    """The capability that a value is, or that `@capability` made of it."""
    found = value if isinstance(value, Capability) else inspect.getattr_static(value, ATTRIBUTE, 0)
    return found if isinstance(found, Capability) else None


def capabilities_in(module: ModuleType) -> list[tuple[str, Capability]]:
    """A module's capabilities, each with the name that it is found under.

    They may stand in a public list, tuple or dict. A LangChain tool needs no mark if it stands in
    one, or is made of the module's own function. Any other may be a mere part of a capability.
    """
    names = {**vars(module)}
    public = {name: value for name, value in names.items() if not name.startswith("_")}
    groups = {name: _members(value) for name, value in public.items()}
    own = [
        value
        for value in public.values()
        if langchain.is_tool(value) and _is_function_of(module, langchain.code_of(value))
    ]
    for value in chain(own, *groups.values()):
        if langchain.is_tool(value) and not capability_of(value):
            capability(value)
    for name, value in public.items():
        if langchain.is_tool(value) and not capability_of(value):
            problem = "The LangChain tool %s.%s is not offered. To offer it, add `capability(%s)`."
            logger.warning(problem, module.__name__, name, name)
        if any(map(capability_of, groups[name])) and not all(map(capability_of, groups[name])):
            problem = "In %s.%s, the items that lack @capability are not offered."
            logger.warning(problem, module.__name__, name)
    members = ((name, value) for name, group in groups.items() for value in group)
    return [(name, found) for name, v in (*names.items(), *members) if (found := capability_of(v))]


def _members(value: Any) -> list[object]:
    """Of a collection, the items that could be capabilities."""
    if type(value) not in (list, tuple, set, frozenset, dict):
        return []
    items = value.values() if type(value) is dict else value
    return [
        item
        for item in items
        if callable(item) or type(item) is Capability or langchain.is_tool(item)
    ]


def _is_function_of(module: ModuleType, code: object) -> bool:
    return inspect.isfunction(code) and code.__module__ == module.__name__


def revision_of(function: Callable[..., Any]) -> str:
    """A hash of the function's own code, wherever in its file it stands."""

    def parts(value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, [parts(item) for item in value.co_consts]
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    code = getattr(inspect.unwrap(function), "__code__", None)
    return sha256(repr(parts(code)).encode()).hexdigest()[:12]


_PROMPT = "prompt: str | All that it needs to know, since it sees nothing of this task"


def as_capability(agent: Agent) -> Capability:
    def run(_: Call, arguments: Arguments) -> Subtask:
        if agent.input:
            return Subtask(agent.name, input=arguments)
        return Subtask(agent.name, arguments["prompt"])

    definition = Definition(
        name=agent.name,
        description=agent.description or f"Hand a piece of work to the agent {agent.name}.",
        parameters=schemas.schema_for(agent.input or _PROMPT),
        effect="read",  # Starting it changes nothing. Each of its own calls meets the policy.
        idempotent=True,
        searchable=False,
        revision=agent.digest(),
    )
    return Capability(definition, run)
