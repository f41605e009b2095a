import json
from pathlib import Path
from threading import Barrier

import pytest

from chordal_workers.testing.model import call, results

EXAMPLE = Path(__file__).parents[2] / "examples" / "research"
NOTES = {f"notes/{path.name}": path.read_text() for path in (EXAMPLE / "notes").iterdir()}


@pytest.mark.chordal(project=EXAMPLE, files=NOTES)
def test_the_researchers_work_side_by_side(chordal):
    both = Barrier(2, timeout=60)

    def report(request):
        both.wait()
        return json.dumps({"finding": results(request)[0], "source": "notes"})

    for site in ("harbour", "mill"):
        chordal.model.script(f"Cost of {site}?", call("read_file", path=f"notes/{site}.md"), report)
    questions = [call("researcher", question=f"Cost of {site}?") for site in ("harbour", "mill")]
    result = chordal.run("Which site?", questions, agent="lead")
    assert "9,000" in result["output"] and "6,500" in result["output"]
    assert len(chordal.client.task(result["id"]).subtasks) == 2
