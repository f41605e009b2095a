import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from chordal_workers.testing.cluster import Cluster
from support import samples

TOOLS = """
@capability()
def linger(call: Call) -> str:
    "Start a transfer that never answers."
    _ran(call)
    call.stopped.wait()
    raise ConnectionError("gave up")
"""
AGENTS = """agents:
  drafter: {capabilities: [send_mail], next: editor}
  editor: {search: 0}
"""
FILES = {
    "sample_tools.py": samples.FILES["sample_tools.py"] + TOOLS,
    "chordal.yaml": samples.FILES["chordal.yaml"].replace("agents:\n", AGENTS),
}


def _attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


class Collector(ThreadingHTTPServer):
    """An OTLP receiver over HTTP."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bodies, self.spans, self.metrics = [], [], {}
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_METRIC_EXPORT_INTERVAL": "200",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def receive(self, path, body):
        self.bodies.append(body)
        if path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.spans += [
                    SimpleNamespace(
                        name=span.name,
                        trace=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent=span.parent_span_id.hex(),
                        facts=_attributes(span),
                        failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    )
                    for scope in resource.scope_spans
                    for span in scope.spans
                ]
            return
        for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            for metric in [each for scope in resource.scope_metrics for each in scope.metrics]:
                self.metrics[metric.name] = getattr(metric, metric.WhichOneof("data")).data_points

    def points(self, name, labels=None):
        found = self.metrics.get(name, ())
        return [point for point in found if (labels or {}).items() <= _attributes(point).items()]

    def root(self, task_id):
        roots = [span for span in self.spans if span.name.startswith("invoke_agent")]
        return next((span for span in roots if span.facts["chordal.task.id"] == task_id), None)

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace == trace_id]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(length)) == length:  # Workers are killed at the end.
            self.server.receive(self.path, body)
            self.send_response(200)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def collector():
    with Collector() as collector:
        yield collector
        collector.shutdown()


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, collector):
    """Private, since these tests pause things, and traced."""
    environment = collector.environment | {"CHORDAL_LOG_FORMAT": "json"}
    with Cluster(tmp_path_factory.mktemp("operations"), FILES, **environment) as cluster:
        yield cluster.start_as_one()


@pytest.fixture
def chordal(cluster):
    def run(*arguments, code=0, environment=cluster.environment):
        done = subprocess.run(
            [sys.executable, "-P", "-m", "chordal_workers", *arguments],
            cwd=cluster.project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stderr
        return done.stdout, done.stderr

    return run


@pytest.fixture
def runs(cluster):
    """What the sample capabilities did for some tasks."""

    def read(*task_ids):
        return [run for task_id in task_ids for run in samples.runs(cluster, task_id)]

    return read
