"""Every YAML example loads through the loader of the file that it is."""

import json
import tomllib

import pytest
import yaml

from chordal import Agent, Document, Plan, Project, Settings
from chordal.core.task import Request
from chordal_capabilities.skills.format import Skill
from support.kubernetes import render
from support.manual import PLUGIN_SECTIONS, blocks


def project_file(text, folder):
    (folder / "chordal.yaml").write_text(text)
    project = Project.load(Settings.load(_env_file=None, config=folder / "chordal.yaml"))
    for name, type in PLUGIN_SECTIONS.items():
        project.section(name, type)


def record(type):
    def load(text, folder):
        document = Document.parse(text, "the example")
        document.validate(type, document.data)

    return load


def helm_values(text, folder):
    assert render(yaml.safe_load(text))


# By a key that only such a file has. Any other example is a project file.
LOADERS = {
    "calls": record(Plan),
    "prompt": record(Request),
    "next": record(Agent),
    "pools": helm_values,
    "oauth_config": lambda text, folder: None,  # An app manifest, which only Slack can load.
}


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_yaml_examples_load(block, tmp_path):
    keys = yaml.safe_load(block.text)
    load = next((LOADERS[key] for key in keys if key in LOADERS), project_file)
    load(block.text, tmp_path)


@pytest.mark.parametrize("block", blocks("json", "jsonl", "toml", "markdown"), ids=str)
def test_other_examples_are_well_formed(block):
    load = {
        "json": json.loads,
        "jsonl": lambda text: [json.loads(line) for line in text.splitlines()],
        "toml": tomllib.loads,
        "markdown": lambda text: Skill.parse(text, block.page),
    }
    assert load[block.language](block.text)
