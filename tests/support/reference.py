"""The generated parts of docs/reference. Run this file to write them anew."""

import ast
import inspect
import json
import re
import textwrap
import warnings
from collections import defaultdict
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints

from fastapi.routing import iter_route_contexts
from msgspec import structs
from pydantic.warnings import UnsupportedFieldAttributeWarning

import chordal
from chordal.client import fields
from chordal.core.chat_format import ChatRequest
from chordal.core.errors import Code
from chordal.core.events import CLASSES, JournalEvent
from chordal.core.task import Request
from chordal.interfaces.http.app import create_app

DOCS = Path(__file__).parents[2] / "docs/reference"
MARK = "<!-- The rest is written by `uv run python tests/support/reference.py`. -->\n"


def one_line(text):
    """For a table's cell. GitHub and the site disagree on how to escape a union's `|` there."""
    return " ".join(text.split()).replace("|", "or")


def table(head, rows):
    if "Meaning" in head:
        bare = [row[0] for row in rows if not row[head.index("Meaning")]]
        assert not bare, f"{bare} need a description, among {[row[0] for row in rows]}"
    lines = [head, ["---"] * len(head), *rows]
    return "\n" + "".join(f"| {' | '.join(map(one_line, line))} |\n" for line in lines)


source = cache(inspect.getsource)


@cache
def statements(module):
    return ast.parse(source(module)).body


def definition(value):
    """The source of a class or a function, as a tree."""
    value = inspect.unwrap(value)
    found = statements(inspect.getmodule(value))
    return [each for each in found if getattr(each, "name", "") == value.__name__][-1]


def attributes(body):
    """For each assignment: its name, its annotation and value as written, and its docstring."""
    for statement, after in pairwise([*body, None]):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = getattr(statement, "target", None) or statement.targets[0]
            written = getattr(statement, "annotation", None), statement.value
            text = after.value if isinstance(after, ast.Expr) else None
            yield (
                ast.unparse(target),
                *(ast.unparse(each) if each else "" for each in written),
                one_line(text.value) if isinstance(text, ast.Constant) else "",
            )


def described(cls):
    """By attribute: its annotation as written, and the docstring under it."""
    found = attributes(definition(cls).body)
    return {name: (annotation, text) for name, annotation, _, text in found if text}


def event_section(type, cls):
    texts, rows = described(cls), []
    for field in structs.fields(cls):
        if field.name not in JournalEvent.__struct_fields__:
            assert field.name in texts, f"{cls.__name__}.{field.name} needs a docstring"
            annotation, text = texts[field.name]
            name = "message" if (type, field.name) == ("replied", "parts") else field.encode_name
            kind = "dict" if name == "message" else annotation
            if not field.required:
                kind = kind.removesuffix(" | None")
            always = "yes" if field.required else ""
            rows.append(f"| `{name}` | `{one_line(kind)}` | {always} | {text} |\n")
    head = "| Field | Type | Always there | Meaning |\n|---|---|---|---|\n"
    return f"\n### `{type}`\n\n{one_line(cls.__doc__)}\n\n{head}{''.join(rows)}"


def events():
    return "".join(event_section(type, cls) for type, cls in CLASSES.items())


def codes():
    texts = described(Code)
    rows = [f"| `{code}` | {texts[code.name][1]} |\n" for code in Code]
    return "\n| Code | Meaning |\n|---|---|\n" + "".join(rows)


def paragraphs(text):
    """A docstring as Markdown. Its section `Args:` becomes a list."""
    text, _, arguments = inspect.cleandoc(text or "").partition("Args:\n")
    text = f"{text.strip()}\n\n" + re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments)
    return f"\n{text.strip()}\n" if text.strip() else ""


def function_section(name, node, module):
    """With the signature as it is written, less `self`."""
    lines = source(module).splitlines()[node.lineno - 1 : node.body[0].lineno - 1]
    signature = textwrap.dedent("\n".join(lines)).rstrip().removesuffix(":")
    signature = re.sub(r"\((\s*)(self|cls)\b,?\s*", r"(\1", signature)
    if node.name == "__init__":
        signature = signature.replace("def __init__", name).removesuffix(" -> None")
    elif any("property" in ast.unparse(each) for each in node.decorator_list):
        signature = f"{node.name}: {ast.unparse(node.returns)}"
    text = f"\n```py\n{signature}\n```\n{paragraphs(ast.get_docstring(node))}"
    for keywords in re.findall(r"Unpack\[(\w+)\]", signature):
        if hasattr(fields, keywords):
            text += f"\nKeyword arguments: {link(keywords)}.\n"
    return text


def link(name):
    return f"[`{name}`](#{name.lower()})"


def class_section(name, cls):
    """Its fields, and its methods that have a docstring. Of a client, all methods."""
    node, module = definition(cls), inspect.getmodule(cls)
    text = paragraphs(ast.get_docstring(node))
    for base in cls.__bases__:
        if base is not chordal.Record and getattr(chordal, base.__name__, None) is base:
            text += f"\nA subclass of {link(base.__name__)}.\n"
    hidden = INTERNAL.get(name, "").split()
    methods = {f.name: f for f in node.body if hasattr(f, "args") and f.name not in hidden}
    found = [each for each in attributes(node.body) if each[0] not in hidden]
    if "__init__" in methods and name not in NOT_CONSTRUCTED:
        text += function_section(name, methods["__init__"], module)
    if "__init__" in methods:
        found += [each for each in attributes(methods["__init__"].body) if each[3]]
    if cls is chordal.Settings:
        found = [(*each[:3], cls.model_fields[each[0]].description) for each in found if each[1]]
    if issubclass(cls, chordal.ChordalError):
        text += f"\nIts `code` is `{cls.code}`.\n" if cls.code != Code.FAILED else ""
        found = [each for each in found if each[3]]
    rows = [
        (f"`{field}`", f"`{annotation}`" if annotation else "", default(value), meaning)
        for written, annotation, value, meaning in found
        if not (field := written.removeprefix("self.")).startswith("_") and (annotation or meaning)
    ]
    if rows and cls is not Code:
        text += table(["Field", "Type", "Default", "Meaning"], rows)
    for method, each in methods.items():
        is_call = name.startswith("Async") and isinstance(each, ast.AsyncFunctionDef)
        if not method.startswith("_") and (is_call or ast.get_docstring(each)):
            text += f"\n#### `{name}.{method}`\n{function_section(method, each, module)}"
    return text


def default(value):
    """Only a literal: an expression would mean little to a reader."""
    try:
        ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return ""
    return f"`{value}`"


def name_section(name, value):
    if inspect.isclass(value):
        text = class_section(name, value)
    elif inspect.isfunction(function := inspect.unwrap(value)):
        text = function_section(name, definition(function), inspect.getmodule(function))
    else:  # An alias of a type doesn't know its module, so it is found by its import.
        (home,) = re.findall(rf"from (\S+) import {name} as", source(chordal))
        found = attributes(statements(import_module(home)))
        ((written, meaning),) = [each[2:] for each in found if each[0] == name]
        text = f"\n```py\n{name} = {written}\n```\n{paragraphs(meaning)}"
    return f"\n### `{name}`\n{text}"


NOT_CONSTRUCTED = ("Setup", "AsyncMemory", "AsyncDocuments")
# Members of public classes that only the engine uses.
INTERNAL = {
    "Agent": "references",
    "Capability": "for_approval",
    "Definition": "coerced wire_name",
    "Hold": "opened_at",
    "Plan": "check",
    "Project": "export_secrets refuse_unread variables",
    "Record": "check_size",
    "Reply": "applied_to",
    "Result": "of undelivered stored",
    "Schedule": "task_id next_to_fire",
    "Settings": "distrusting as_variables",
    "Setup": "is_users names load",
    "Turn": "token ask_model marks budget recorded unanswered offers add",
}


def python_api():
    client = chordal.AsyncClient()
    groups = {
        "Clients": {
            "Client": chordal.Client,
            "AsyncClient": chordal.AsyncClient,
            **{type(each).__name__: type(each) for each in (client.memory, client.documents)},
        },
        "Functions": {},
        "Classes and types": {},
        "Errors": {},
        "Helpers for commands": {f"cli.{n}": getattr(chordal.cli, n) for n in chordal.cli.__all__},
    }
    del groups["Helpers for commands"]["cli.Json"]
    for name in sorted({*dir(chordal)} - {"cli", *groups["Clients"]}):
        value = getattr(chordal, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        group = "Errors" if is_error else "Functions" if name.islower() else "Classes and types"
        groups[group][name] = value
    text = "".join(
        f"\n## {title}\n" + "".join(name_section(*each) for each in names.items())
        for title, names in groups.items()
    )
    text += "\n## Keyword arguments\n"
    for name in sorted({*re.findall(r"Keyword arguments: \[`(\w+)`", text)}):
        types = {}
        for cls in reversed([*typed_dicts(name)]):
            types |= {field: annotation for field, annotation, *_ in attributes(cls.body)}
        rows = [(f"`{field}`", f"`{annotation}`") for field, annotation in types.items()]
        text += f"\n### `{name}`\n" + table(["Name", "Type"], rows)
    return text


def typed_dicts(name):
    """The source of a `TypedDict` of the clients, and of its bases."""
    if name != "TypedDict":
        yield (node := definition(getattr(fields, name)))
        for base in node.bases:
            yield from typed_dicts(base.id)


def json_type(schema):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(map(json_type, choices)))
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " or ".join(f"`{json.dumps(value)}`" for value in values)
    if schema.get("items"):
        return f"list of {json_type(schema['items'])}"
    return "bytes" if schema.get("format") == "binary" else schema.get("type", "any")


def subclasses(cls):
    for each in cls.__subclasses__():
        yield each
        yield from subclasses(each)


def docstrings(cls):
    """By field, with those of its bases. OpenAPI lacks them, since reading source is slow."""
    ours = [each for each in reversed(cls.__mro__) if each.__module__.startswith("chordal.")]
    return {field: text for each in ours for field, (_, text) in described(each).items()}


def field_docstrings(name, properties):
    """Of the class behind an object."""
    for cls in (*subclasses(chordal.Record), ChatRequest):
        known = cls.__annotations__ if cls is ChatRequest else cls.model_fields
        if cls.__name__ == name and {*properties} <= {*known}:
            # A plan's request has fields of a task's.
            return (docstrings(Request) if issubclass(cls, chordal.Plan) else {}) | docstrings(cls)
    return {}


def query_docstrings(app):
    """By method and path, those of the record that a route reads its query into."""
    found = defaultdict(dict)
    for route in iter_route_contexts(app.routes):
        hints = get_type_hints(route.endpoint) if inspect.isfunction(route.endpoint) else {}
        hints.pop("return", None)
        for cls in filter(inspect.isclass, hints.values()):
            if issubclass(cls, chordal.Record):
                for method in route.methods:
                    found[method.lower(), route.path_format] |= docstrings(cls)
    return found


def json_field(name, schema, required, meaning=""):
    absent = f"`{json.dumps(schema['default'])}`" if "default" in schema else ""
    meaning = schema.get("description", meaning)
    return f"`{name}`", json_type(schema), "required" if required else absent, meaning


def content(label, part):
    kinds = [
        json_type(each.get("schema", {})) if kind == "application/json" else f"`{kind}`"
        for kind, each in part.get("content", {}).items()
    ]
    return f"\n{label}: {' or '.join(kinds)}\n" if kinds else ""


def rest_routes():
    with warnings.catch_warnings(action="ignore", category=UnsupportedFieldAttributeWarning):
        app = create_app(SimpleNamespace(aio=chordal.AsyncClient()), None)
        api, queries = app.openapi(), query_docstrings(app)
    text = "\n## Routes\n"
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            text += f"\n### `{method.upper()} {path}`\n{paragraphs(route.get('description'))}"
            text += content("Body", route.get("requestBody", {}))
            text += content("Response", route["responses"][min(route["responses"])])
            texts = queries[method, path]
            rows = [
                (*json_field(field, each["schema"], each["required"], texts.get(field, "")), place)
                for each in route.get("parameters", ())
                for field, place in [(each["name"], each["in"])]
                if place != "path"
            ]
            text += table(["Parameter", "Type", "Default", "Meaning", "In"], rows) if rows else ""
    text += "\n## Objects\n"
    for name, schema in api["components"]["schemas"].items():
        text += f"\n### {name}\n{paragraphs(schema.get('description'))}"
        properties = schema.get("properties", {})
        texts = field_docstrings(name, properties)
        rows = [
            json_field(field, each, field in schema.get("required", ()), texts.get(field, ""))
            for field, each in properties.items()
        ]
        head = ["Field", "Type", "Default", "Meaning"]
        text += table(head, rows) if rows else f"\nType: {json_type(schema)}\n"
    return text


PAGES = {
    "events.md": events,
    "failures.md": codes,
    "python-api.md": python_api,
    "rest-routes.md": rest_routes,
}


def current(name):
    return (DOCS / name).read_text().partition(MARK)[0] + MARK + PAGES[name]()


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(current(name))
