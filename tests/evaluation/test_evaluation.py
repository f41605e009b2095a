import json

import pytest

from chordal import evaluate
from chordal_workers.testing.model import call

pytestmark = pytest.mark.chordal(project="../batch/project")


def says(label):
    return json.dumps({"label": label})


def test_failures_are_grouped_by_cause(chordal):
    scripts = {
        "fine": [call("read_file"), call("read_file", path="note.txt"), says("bug")],
        "wrong answer": [says("question")],
        "retrieval miss": [call("list_directory"), says("?")],
        "bad arguments": [call("read_file"), says("?")],
        "call error": [call("read_file", path="absent"), says("?")],
        "invalid output": ["no"] * 4,
        "limit": [call("read_file", path="note.txt")] * 4,
    }
    (chordal.project / "note.txt").write_text("A note.")
    for ticket, replies in scripts.items():
        chordal.model.script(f'"{ticket}"', *replies)
    rows = [{"ticket": ticket, "label": "bug"} for ticket in scripts]
    report = evaluate(chordal.client, rows, agent="reader")
    found = {cause: group.examples[0].input["ticket"] for cause, group in report.failures.items()}
    assert found == {name: name for name in scripts if name != "fine"}
    assert report.scores == {"exact": 1 / 7}


def test_a_truncated_reply_and_a_prompt_past_the_limit_count_as_limits(chordal, unique):
    chordal.model.script(unique, {"content": '{"label": "b', "finish_reason": "length"})
    rows = [{"ticket": ticket, "label": "bug"} for ticket in (unique, "word " * 200)]
    report = evaluate(chordal.client, rows, agent="triage", limits={"tokens": 100})
    assert {cause: len(group.examples) for cause, group in report.failures.items()} == {"limit": 2}


def test_an_expected_value_that_no_answer_could_match_is_a_bad_row(chordal, unique):
    chordal.model.script(unique, says("bug"))
    expected = [{"label": "bug"}, {"lable": "bug"}, {"label": ["bug"]}]
    rows = [{"ticket": unique, "expected": each} for each in expected]
    report = evaluate(chordal.client, rows, agent="triage")
    misspelt, mistyped = report.failures["bad row"].examples
    assert "'lable' was unexpected" in misspelt.detail and "label: " in mistyped.detail
    assert report.passed == len(chordal.model.seen(unique)) == 1


def test_each_metric_tells_near_from_far(chordal, tmp_path):
    answers = {"one": "The parcel was lost", "two": "Your package went missing", "three": "Blue"}
    for ticket, answer in answers.items():
        chordal.model.script(f'"ticket":"{ticket}"', says(answer))
    chordal.model.default = lambda request: json.dumps(
        {"reason": "So it is.", "correct": "Blue" not in str(request)}
    )
    rows = "".join(f"{ticket},the parcel was lost.\n" for ticket in answers)
    (tmp_path / "cases.csv").write_text(f"Ticket,Expected\n{rows}")
    metrics = [
        f"--metric={name}" for name in ("exact", "fuzzy", "semantic", "judge", "operator:ne")
    ]
    files = [str(tmp_path / "cases.csv"), "--out", str(tmp_path / "out.jsonl")]
    process = chordal.spawn("chordal_workers", "eval", "agent", *files, "-a", "triage", *metrics)
    assert process.wait(120) == 0, process.log
    assert "wrong answer: 3" in process.log
    near, reworded, far = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert near["score_exact"] == 0 and near["score_operator:ne"] == 1
    assert near["score_fuzzy"] > 0.8 > reworded["score_fuzzy"]
    assert near["score_semantic"] > 0.7 > reworded["score_semantic"] > far["score_semantic"] + 0.2
    assert (reworded["score_judge"], far["score_judge"]) == (1, 0)
