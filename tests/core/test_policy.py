from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chordal import Definition
from chordal.core.policy import Policy

rules = st.lists(st.sampled_from(["*", "send_*", "send_mail", "Send_mail", "refund"]), max_size=2)
autonomies = st.sampled_from(["cautious", "proactive"])
definitions = st.builds(
    Definition,
    name=st.sampled_from(["send_mail", "refund", "other"]),
    effect=st.sampled_from(["read", "write", "external"]),
)


@pytest.mark.parametrize(
    ("autonomy", "actions"),
    [("cautious", ["allow", "ask", "ask"]), ("proactive", ["allow", "allow", "ask"])],
)
def test_autonomy_goes_by_effect(autonomy, actions):
    policy, effects = Policy(autonomy=autonomy), ("read", "write", "external")
    assert [policy.rule(Definition(name="x", effect=each)).action for each in effects] == actions


@given(autonomies, rules, rules, rules, definitions, st.sampled_from([None, True, False, "why"]))
def test_deny_beats_ask_and_ask_beats_allow(autonomy, allow, ask, deny, definition, opinion):
    policy = Policy(autonomy=autonomy, allow=allow, ask=ask, deny=deny)
    allowed, asked, denied = (
        any(fnmatchcase(definition.name, rule) for rule in each) for each in (allow, ask, deny)
    )
    action = policy.rule(definition, opinion).action
    assert (action == "deny") == denied == policy.denies(definition.name)
    if asked or opinion:
        assert action != "allow"
    elif allowed and not denied:
        assert action == "allow"


def test_a_rule_with_text_applies_only_where_the_capability_says_that_it_covers_the_call():
    policy = Policy(allow=["shell(git status)"], deny=["shell(rm)"])
    actions = [
        policy.rule(Definition(name="shell"), covers=command.__eq__).action
        for command in ("git status", "ls", "rm")
    ]
    assert actions == ["allow", "ask", "deny"]
    assert not policy.denies("shell")


@pytest.mark.parametrize(
    ("rule", "meant"),
    [
        ("send_mial", "send_mail"),
        ("Send-Mail(ops)", "send_mail"),
        ("github__delete_repos", "github__delete_repo"),
        ("github__create_repo", None),
        ("gitlab__delete_repo", None),
        ("send_mails*", None),
        ("send_sms", None),
    ],
)
def test_a_restriction_that_covers_nothing_is_found_with_the_name_it_meant(rule, meant):
    policy = Policy(ask=["send_*"], deny=[rule], allow=["absent"])
    found = policy.unmatched(["send_mail", "github__delete_repo"])
    assert [*found] == [("deny", 0, rule.partition("(")[0], meant)]
