import pytest

from chordal import TaskFailed
from chordal_workers.testing.model import call

pytestmark = pytest.mark.chordal(project="clock.yaml")
ASK = call("ask_user", question="Which?")


def test_holds_and_limits_fall_due_in_order_and_not_early(chordal):
    fields = {"capabilities": ["ask_user"]}
    patient = chordal.submit("Patient.", ASK, **fields)
    hasty = chordal.submit("Hasty.", ASK, limits={"seconds": 3600}, **fields)
    chordal.clock.advance(hours=23)
    assert chordal.client.task(patient).state == "held"
    with pytest.raises(TaskFailed, match="3600 seconds"):
        chordal.result(hasty)
    chordal.clock.advance(hours=1)
    assert "expired" in chordal.client.task(patient).outcome.output


def test_a_schedule_fires_for_each_time_passed_and_no_real_model_is_asked(chordal):
    chordal.clock.advance(days=3)
    assert len(chordal.model.seen("Write the report.")) == 3
