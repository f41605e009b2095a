"""Helm, and a real Kubernetes API server on loopback. It checks every object and runs no pod."""

import json
import os
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from secrets import token_hex

import httpx2
import yaml

from chordal_workers.redis_server import free_port
from chordal_workers.testing.cluster import Process, until
from support.programs import require

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"


class Refused(Exception):
    pass


def run(*command, input=None, **options):
    done = subprocess.run(command, input=input, capture_output=True, text=True, **options)
    if done.returncode:
        raise Refused(done.stderr)
    return done.stdout


def render(values, release="demo"):
    require("helm")
    text = run("helm", "template", release, CHART, "-f", "-", input=yaml.safe_dump(values))
    return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]


def of_kind(objects, *kinds):
    """By component."""
    return {
        each["metadata"]["labels"].get("app.kubernetes.io/component"): each
        for each in objects
        if each["kind"] in kinds
    }


def keda_definitions():
    """KEDA's own from the folder in KEDA_CRDS, or else two that take any fields."""
    if folder := os.environ.get("KEDA_CRDS"):
        return [yaml.safe_load(file.read_text()) for file in Path(folder).glob("*keda*.yaml")]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return [
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.keda.sh"},
            "spec": {
                "group": "keda.sh",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [
                    {"name": "v1alpha1", "served": True, "storage": True, "schema": schema}
                ],
            },
        }
        for kind in ("ScaledObject", "TriggerAuthentication")
    ]


class ApiServer:
    def __init__(self, folder):
        require("etcd", "kube-apiserver", "kubectl", "helm", "openssl")
        self._folder = folder
        self._cleanup = ExitStack()
        self.environment = os.environ | {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "cache"),
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self):
        with self._cleanup as started:
            self._start()
            until(lambda: self._answers("/readyz"))
            self.create(*keda_definitions())
            until(lambda: {"scaledobjects", "triggerauthentications"} <= self._keda_kinds())
            self._cleanup = started.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _start(self):
        store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, token = free_port(), token_hex(16)
        (self._folder / "tokens").write_text(f"{token},tests,tests,system:masters\n")
        run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-out", self._folder / "key")
        self._serve(
            f"etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls={store}"
            f" --advertise-client-urls={store} --listen-peer-urls={peers}"
            f" --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        )
        self._serve(
            f"kube-apiserver --etcd-servers={store} --secure-port={port} --cert-dir=."
            " --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --token-auth-file=tokens"
            " --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24"
            " --service-account-issuer=tests --service-account-key-file=key"
            " --service-account-signing-key-file=key"
        )
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        config = {
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        (self._folder / "kubeconfig").touch(0o600)
        (self._folder / "kubeconfig").write_text(json.dumps(config))
        until((self._folder / "apiserver.key").exists)  # It is written after the certificate.
        self._http = httpx2.Client(
            base_url=server["server"],
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self._folder / "apiserver.crt"),
            timeout=60,
            trust_env=False,
        )
        self._cleanup.callback(self._http.close)

    def _serve(self, line):
        command = line.split()
        process = Process(command, self._folder / f"{command[0]}.log", cwd=self._folder)
        self._cleanup.callback(process.stop)

    def _answers(self, path):
        with suppress(httpx2.TransportError):
            return self._http.get(path).is_success
        return False

    def _keda_kinds(self):
        return {each["name"] for each in self.read("/apis/keda.sh/v1alpha1").get("resources", ())}

    def read(self, path):
        """For polling, where a kubectl for each look would take a whole core."""
        response = self._http.get(path)
        return response.json() if response.is_success else {}

    def kubectl(self, *arguments, input=None):
        return run("kubectl", *arguments, input=input, env=self.environment)

    def helm(self, *arguments, values=None):
        given = ("-f", "-") if values else ()
        return run("helm", *arguments, *given, input=json.dumps(values), env=self.environment)

    def create(self, *objects):
        self.kubectl("create", "-f", "-", input=yaml.safe_dump_all(objects))

    def get(self, namespace, kinds):
        return json.loads(self.kubectl("-n", namespace, "get", kinds, "-o", "json"))["items"]
