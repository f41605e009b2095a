"""How near an output is to the expected one, from 0 to 1."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from typing import Any

from chordal.core.errors import InvalidInput, unknown
from chordal.importing import import_user_module
from chordal.offline import similarity
from chordal.settings import Settings

Score = Callable[[Any, Any], float | bool]
"""Takes the output and the expected value."""
JUDGE = "judge"
PASS_MARKS = {"exact": 1.0, "fuzzy": 0.8, "semantic": 0.7, JUDGE: 1.0}
LETTERS = 2000
"""Longer texts are matched word by word, since matching letters takes quadratic time."""


@dataclass(frozen=True)
class Metric:
    name: str
    pass_mark: float
    score: Score | None
    """None for the judge, whose verdicts are tasks."""


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _pairs(output: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """Only the fields that are expected count."""
    if isinstance(expected, dict) and isinstance(output, dict) and expected:
        yield from ((output.get(name), value) for name, value in expected.items())
    else:
        yield output, expected


def _worst_field(likeness: Callable[[str, str], float], output: Any, expected: Any) -> float:
    """Only text can be nearly right: 1000 is no nearer to 10000 than 7 is."""
    scores = []
    for given, wanted in _pairs(output, expected):
        if isinstance(given, str):
            given, wanted = given.strip(), text_of(wanted).strip()
            scores.append(1.0 if given == wanted else likeness(given, wanted))
        else:
            same_kind = isinstance(given, bool) == isinstance(wanted, bool)
            scores.append(float(given == wanted and same_kind))
    return min(scores)


def _spelling(given: str, wanted: str) -> float:
    words = given.casefold().split(), wanted.casefold().split()
    if max(len(given), len(wanted)) > LETTERS:
        return SequenceMatcher(None, *words).ratio()
    return SequenceMatcher(None, " ".join(words[0]), " ".join(words[1]), autojunk=False).ratio()


exact = partial(_worst_field, lambda *_: 0.0)
fuzzy = partial(_worst_field, _spelling)


def resolve(settings: Settings, specs: Sequence[str | Score], cleanup: ExitStack) -> list[Metric]:
    """A spec is a function, or `NAME` or `NAME=MARK`, where a name may be `module:function`."""
    metrics: dict[str, Metric] = {}
    for spec in specs:
        if isinstance(spec, str):
            name, _, mark = spec.partition("=")
            metric = Metric(name, _mark(name, mark), _score(settings, name, cleanup))
        else:
            metric = Metric(getattr(spec, "__name__", "custom"), 0.5, spec)
        if metrics.setdefault(metric.name, metric) is not metric:
            raise InvalidInput(f"Two metrics are named {metric.name!r}.")
    if not metrics:
        raise InvalidInput("Name at least one metric.")
    return [*metrics.values()]


def _mark(name: str, text: str) -> float:
    try:
        mark = float(text) if text else PASS_MARKS.get(name, 0.5)
    except ValueError:
        mark = math.nan
    if not 0 <= mark <= 1:
        raise InvalidInput(f"The pass mark of {name} must be from 0 to 1, not {text!r}.")
    return mark


def _score(settings: Settings, name: str, cleanup: ExitStack) -> Score | None:
    if name == "semantic":
        return partial(_worst_field, cleanup.enter_context(similarity(settings)))
    if name in PASS_MARKS:
        return {"exact": exact, "fuzzy": fuzzy}.get(name)
    if ":" not in name:
        raise InvalidInput(f"{unknown('metric', name, PASS_MARKS)} Your own is module:function.")
    module, _, attribute = name.partition(":")
    found = import_user_module(settings.project_file.parent, module, f"The metric {name}")
    function: Score | None = getattr(found, attribute, None)
    if not callable(function):
        raise InvalidInput(f"The metric {name} is not a function.")
    return function
