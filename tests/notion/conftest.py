import json
from contextlib import closing

import pytest

from chordal_workers.testing.cluster import Cluster
from support.notion import TOKEN, Notion
from support.plugins import require_sandbox


@pytest.fixture(scope="package")
def notion():
    with closing(Notion()) as server:
        yield server


class Desk:
    """A cluster with the Notion agent, whose guards get scripted replies too."""

    def __init__(self, cluster):
        self.cluster, self.client, self.model = cluster, cluster.client, cluster.model

    def script(self, prompt, titles, *replies, changes=False, in_scope=True, safety="safe"):
        verdict = {"in_scope": in_scope, "titles": titles, "changes": changes}

        def first(request):
            if "tools" not in request:
                return json.dumps(verdict) if "response_format" in request else safety
            return replies[0](request) if callable(replies[0]) else replies[0]

        return self.model.script(prompt, first, *replies[1:])

    def submit(self, *script, **guards):
        return self.client.submit(self.script(*script, **guards), agent="notion")

    def output(self, task):
        return self.client.result(task, 90)["output"]

    def hold(self, task):
        return self.cluster.holds(task)[0]

    def approve(self, task):
        self.client.approve(self.hold(task).id, "ops")

    def turns(self, prompt):
        return [request for request in self.model.seen(prompt) if "tools" in request]


@pytest.fixture(scope="package")
def open_desk(notion):
    require_sandbox("auto")

    def open_desk(folder, files, **environment):
        variables = {"NOTION_TOKEN": TOKEN, "NOTION_BASE_URL": notion.url} | environment
        cluster = Cluster(folder, files, **variables)
        cluster.desk = Desk(cluster)
        return cluster

    return open_desk


@pytest.fixture(scope="module")
def desk(open_desk, tmp_path_factory, notion):
    # Another host that commands may reach, and Notion scripts may not.
    project = f"notion: {{}}\nsandbox: {{hosts: {{other.test: {{url: '{notion.url}'}}}}}}"
    with open_desk(tmp_path_factory.mktemp("notion"), {"chordal.yaml": project}) as cluster:
        yield cluster.start_as_one().desk
