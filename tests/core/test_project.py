import sys
from pathlib import Path

import pytest

from chordal import InvalidInput, Settings, Setup
from chordal.config.project import Project

TOOL = "from chordal import capability\n@capability\ndef {name}(to: str): ...\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHORDAL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("my_tools", None)


def load(content=None):
    if content is not None:
        Path("chordal.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Project.load(Settings.load())


@pytest.mark.parametrize("content", [None, "", "# Nothing yet.\n", "policy:\n  allow:\nagents:\n"])
def test_a_missing_or_blank_project_file_gives_the_cautious_defaults(content):
    assert load(content).config.policy.autonomy == "cautious"


def test_a_models_protocol_may_have_capitals_and_its_headers_stay_as_typed():
    entry = load("models: {m: {api: Chat, headers: {A: 2, B: 1.10, C: 2023-06-01}}}").config.models
    assert (entry["m"].api, [*entry["m"].headers.values()]) == ("chat", ["2", "1.10", "2023-06-01"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_project_file_saved_on_windows_is_read(encoding):
    assert load("policy:\r\n  deny: [é]\r\n".encode(encoding)).config.policy.deny == ("é",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- a", "line 1: expected sections"),
        ("agents: {}\npolcy: {}", "line 2: Unknown section 'polcy'. Did you mean 'policy'"),
        ("policy:\n  alow: [a]", "line 2: unknown field 'policy.alow'"),
        ("policy:\n  autonomy: bold", "line 2: policy.autonomy: .*'cautious'"),
        ("policy:\n  deny: refund", "line 2: policy.deny: .* a list"),
        ("policy:\n  deny: [a]\n  deny: [b]", "line 3: 'deny' appears twice"),
        ("policy:\n  deny:\n  - a\n  - b(", r"line 4: policy.deny.1: .*name"),
        ("policy:\n\tdeny: []", "line 2: .* tab"),
        ("policy:\n  autonomy:\xa0cautious\n  deny: []", "line 3: .* no-break space .* line 2"),
        ("```yaml\npolicy:\n```", "line 1: .* code fence"),
        ("secrets: [\x1b]", "remove the control character"),
        pytest.param("secrets: " + "[" * 600, "it is nested too deeply", id="deep"),
        ("policy: cautious", "line 1: policy: .* a mapping"),
        ("agents:\n  a:\n    system: !!timestamp 2027-13-45", "line 3: month"),
        ("agents: !!python/name:os.getcwd", "line 1: "),
        (b"agents: {caf\xe9: {}}", "not UTF-8"),
    ],
)
def test_a_broken_project_file_is_refused_with_its_line(content, message):
    with pytest.raises(InvalidInput, match=rf"chordal\.yaml[,:] {message}"):
        load(content)


def test_a_project_file_is_never_silently_passed_over(monkeypatch):
    Path("chordal.yml").write_text("policy: {deny: ['*']}")
    with pytest.raises(InvalidInput, match=r"Rename it chordal\.yaml"):
        load()
    monkeypatch.setenv("CHORDAL_CONFIG", "chordal.yml")
    assert load().config.policy.deny == ("*",)
    monkeypatch.setenv("CHORDAL_CONFIG", "absent.yaml")
    with pytest.raises(InvalidInput, match=r"absent\.yaml: No such file"):
        load()


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        ("capabilities: [absent]", "", "line 1: can't import absent"),
        ("capabilities: [my_tools]", "\n1 / 0", r"ZeroDivisionError.*my_tools\.py, line 2"),
        ("capabilities: [my_tools]", "\ndef (", r"SyntaxError.*my_tools\.py, line 2"),
        ("capabilities: [my_tools]", TOOL.format(name="read_file"), "Two capabilities are named"),
        ("capabilities: [email]", "", "an installed module is also named email"),
        (
            "capabilities: [my_tools]\npolicy: {deny: [mail(ops)]}",
            TOOL.format(name="mail"),
            "line 2: this rule would never apply",
        ),
    ],
)
def test_capabilities_that_cannot_load_as_meant_stop_the_worker(content, code, message):
    for name in ("my_tools.py", "email.py"):
        Path(name).write_text(code)
    setup = Setup(Settings.load(), load(content))
    with setup.cleanup, pytest.raises(InvalidInput, match=message):
        setup.load()


def test_each_source_of_settings_beats_the_one_before(monkeypatch):
    Path(".env").write_text("\ufeffCHORDAL_MODEL=env\r\nOPENAI_API_KEY=hidden\r\nOTHER=1\r\n")
    assert Settings.load().model == "env"
    Path(".env.sandbox").write_text("export CHORDAL_MODEL='sandbox'")
    assert Settings.load().model == "sandbox"
    monkeypatch.setenv("CHORDAL_MODEL", "real")
    assert Settings.load().model == "real"
    settings = Settings.load(model="given")
    assert (settings.model, settings.openai_api_key.get_secret_value()) == ("given", "hidden")
    assert "hidden" not in repr(settings)


def test_a_wrong_setting_is_named_without_its_value(monkeypatch):
    with pytest.raises(InvalidInput, match="Did you mean 'redis_url'"):
        Settings.load(redis_uri="redis://")
    monkeypatch.setenv("CHORDAL_REDIS_URL", "amqp://:hidden@broker")
    with pytest.raises(InvalidInput, match=r"^CHORDAL_REDIS_URL: expected redis://.* for TLS$"):
        Settings.load()


def test_a_section_that_its_plug_in_never_reads_is_refused():
    setup = Setup(Settings.load(), load("sandbox: {seconds: 5}\ngit: false\n"))
    with setup.cleanup, pytest.raises(InvalidInput, match="line 2: the plug-in git has no sett"):
        setup.load()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("CHORDAL_WORKSPCE=safe", "Did you mean 'CHORDAL_WORKSPACE'"),
        ("CHORDAL_WORKSPACE: safe", "expected NAME=value"),
        ('set OPENAI_BASE_URL="http://127.0.0.1', "expected NAME=value"),
    ],
)
def test_a_setting_in_an_env_file_is_never_silently_passed_over(line, message):
    others = "CHORDAL_VERSION=1\nCHORDAL_REDIS_PASSWORD=x\nanother program's line\n\n"
    Path(".env").write_text(others)
    Settings.load()
    Path(".env").write_text(f"{others}{line}\n")
    with pytest.raises(InvalidInput, match=rf"\.env, line 5: .*{message}"):
        Settings.load()
