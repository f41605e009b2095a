"""The chart on a real API server, and the values that it refuses."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from chordal import Settings
from chordal.core.capability import DEFAULT_TIMEOUT
from chordal.core.urls import RedisUrl
from chordal.ledger.keys import Keys
from chordal_workers.testing.cluster import until
from support.kubernetes import CHART, ApiServer, Refused, of_kind, render, run
from support.programs import require

WORKLOADS = ("Deployment", "StatefulSet", "Job")


def reference(key):
    return {"name": "ours", "key": key}


EXTERNAL = {
    "existingSecret": "ours",
    "caSecret": reference("ca.crt"),
    "keda": {"enabled": True},
    "redis": {
        "bundled": False,
        "external": {
            "host": "redis.example",
            "database": 2,
            "tls": True,
            "username": "agents",
            "passwordSecret": reference("redis"),
        },
    },
    "postgresql": {"bundled": False, "external": {"urlSecret": reference("database")}},
    "qdrant": {
        "bundled": False,
        "external": {"url": "https://qdrant.example", "apiKeySecret": reference("qdrant")},
    },
    "slack": {"enabled": True, "botTokenSecret": reference("a"), "appTokenSecret": reference("b")},
    "workspace": {"accessMode": "ReadWriteMany", "existingClaim": "a", "existingTenantsClaim": "b"},
    "env": {"OPENAI_API_KEY": {"secretKeyRef": reference("model")}, "LIMIT": 10_000_000},
    "envFrom": [{"secretRef": {"name": "more"}}],
    "extraPools": {"eighteen-letters-x": {"nodeSelector": {"gpu": "yes"}, "workspace": False}},
    "project": {"files": {"skills/my skill/SKILL.md": "\ufeff---\r\n{{ kept }}\r\n\té\n\n"}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.fixture
def namespace(server, unique):
    metadata = {"name": unique, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    account = {"name": "default", "namespace": unique}  # A controller would make it.
    server.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
    )
    return unique


def start_pods(server, namespace, objects):
    """The security profile is enforced on pods, which no controller makes here."""
    pods = []
    for component, each in of_kind(objects, *WORKLOADS).items():
        spec = each["spec"]["template"]["spec"]
        claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
        volumes = spec["volumes"] + [claim] * (each["kind"] == "StatefulSet")
        metadata = {"name": component, "namespace": namespace}
        pods.append({"metadata": metadata, "spec": spec | {"volumes": volumes}})
    server.create(*({"apiVersion": "v1", "kind": "Pod", **pod} for pod in pods))
    return {pod["metadata"]["name"] for pod in server.get(namespace, "pods")}


def complete(server, job):
    now = datetime.now(UTC).strftime("%FT%TZ")
    conditions = [{"type": type, "status": "True"} for type in ("SuccessCriteriaMet", "Complete")]
    status = {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}
    name = ("-n", job["metadata"]["namespace"], "job", job["metadata"]["name"])
    patch = json.dumps({"status": status})
    server.kubectl("patch", *name, "--subresource=status", "--type=merge", "-p", patch)


def test_one_value_installs_restricted_pods_whose_passwords_last(server, namespace):
    release = ("demo", CHART, "-n", namespace, "--set", "keda.enabled=true", "--timeout=60s")
    with ThreadPoolExecutor() as background:
        install = background.submit(server.helm, "install", *release)
        jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        until(lambda: server.read(jobs)["items"] or (install.done() and install.result()))
        (job,) = server.get(namespace, "jobs")
        objects = server.get(namespace, "deployments,statefulsets,scaledobjects,secrets")
        complete(server, job)
        install.result()

    # The hook's servers are there before it, and nothing competes with KEDA for the replicas.
    stores = {"redis", "postgresql", "qdrant"}
    assert set(of_kind(objects, "StatefulSet")) == stores
    scaled = {name: each["spec"] for name, each in of_kind(objects, "ScaledObject").items()}
    minimums = {name: spec["minReplicaCount"] for name, spec in scaled.items()}
    assert minimums == {"tasks": 0, "capabilities": 0, "approvals": 1}
    for name, spec in scaled.items():
        deployment = of_kind(objects, "Deployment")[name]
        assert spec["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
        pod = deployment["spec"]["template"]["spec"]
        assert pod["terminationGracePeriodSeconds"] > DEFAULT_TIMEOUT
    others = {"migrate", "api", "flower"}
    assert start_pods(server, namespace, [*objects, job]) == {*scaled, *stores, *others}

    def passwords():
        return server.kubectl("-n", namespace, "get", "secret/chordal-demo", "-o=jsonpath={.data}")

    first = passwords()
    assert len(set(json.loads(first).values())) == 5
    server.helm("upgrade", *release, "--no-hooks", "--set", "model=other")
    assert passwords() == first
    server.helm("uninstall", "demo", "-n", namespace)
    assert len(server.get(namespace, "persistentvolumeclaims")) == 2
    server.helm("install", *release, "--no-hooks")
    assert passwords() == first


def test_external_servers_extra_pools_and_the_longest_names_install(server, namespace):
    server.helm("install", "9." + "x" * 51, CHART, "-n", namespace, "--no-hooks", values=EXTERNAL)
    objects = server.get(namespace, "deployments,statefulsets,scaledobjects,configmaps,pvc")

    assert not of_kind(objects, "StatefulSet", "PersistentVolumeClaim")
    assert {"slack", "pool-eighteen-letters-x"} < start_pods(server, namespace, objects)
    (text,) = of_kind(objects, "ConfigMap")["project"]["data"].values()
    assert [text] == [*EXTERNAL["project"]["files"].values()]
    scaled = of_kind(objects, "ScaledObject")["pool-eighteen-letters-x"]
    assert len(f"keda-hpa-{scaled['metadata']['name']}") <= 63
    redis = {"address": "redis.example:6379", "databaseIndex": "2", "enableTLS": "true"}
    assert redis.items() < scaled["spec"]["triggers"][0]["metadata"].items()
    (worker,) = of_kind(objects, "Deployment")["tasks"]["spec"]["template"]["spec"]["containers"]
    given = {variable["name"]: variable.get("value") for variable in worker["env"]}
    assert given["CHORDAL_REDIS_URL"] == "rediss://agents@redis.example:6379/2"
    assert given["LIMIT"] == "10000000"
    (login,) = server.get(namespace, "triggerauthentications")
    assert [each["parameter"] for each in login["spec"]["secretTargetRef"]] == ["ca", "password"]


def external_redis(**values):
    return {"keda": {"enabled": True}, "redis": {"bundled": False, "external": values}}


def test_workers_and_keda_agree_on_sentinel_and_on_a_cluster(server, namespace):
    def installed(name, **values):
        server.helm(
            "install", name, CHART, "-n", namespace, "--no-hooks", values=external_redis(**values)
        )
        found = server.get(namespace, "deployments,scaledobjects,triggerauthentications")
        objects = [each for each in found if name in each["metadata"]["name"]]
        pod = of_kind(objects, "Deployment")["flower"]["spec"]["template"]["spec"]
        given = {
            variable["name"].removeprefix("CHORDAL_").lower(): variable.get("value", "a&b")
            for variable in pod["containers"][0]["env"]
            if variable["name"].startswith("CHORDAL_REDIS")
        }
        triggers = of_kind(objects, "ScaledObject")["tasks"]["spec"]["triggers"]
        running = next(each for each in triggers if each["name"] == "running")
        return Settings.load(**given), running, of_kind(objects, "TriggerAuthentication")

    own = {"master": "main", "username": "watcher", "passwordSecret": reference("sentinel")}
    hosts = ["a:26379", "b:26379"]
    settings, trigger, logins = installed(
        "watched", mode="sentinel", addresses=hosts, tls=True, sentinel=own
    )
    url = RedisUrl(settings.redis_url)
    assert (url.secure, url.master, url.sentinel_login) == (True, "main", ("watcher", "a&b"))
    assert (trigger["type"], trigger["metadata"]["addresses"]) == ("redis-sentinel", url.hosts)
    named = {"sentinelMaster": "main", "sentinelUsername": "watcher"}
    assert url.hosts == "a:26379,b:26379" and named.items() < trigger["metadata"].items()
    assert logins["redis"]["spec"]["secretTargetRef"][0]["parameter"] == "sentinelPassword"

    settings, trigger, _ = installed("sharded", mode="cluster", host="nodes")
    assert (settings.redis_url, settings.redis_prefix) == ("redis://nodes:6379/0", "{chordal}")
    assert (trigger["type"], trigger["metadata"]["addresses"]) == ("redis-cluster", "nodes:6379")
    assert trigger["metadata"]["listName"] == Keys("{chordal}").running + "chordal.tasks"


def test_an_archive_whose_password_is_lost_gets_no_new_one(server, namespace):
    store = of_kind(render({}), "StatefulSet")["postgresql"]
    (claim,) = store["spec"]["volumeClaimTemplates"]
    name = f"{claim['metadata']['name']}-{store['metadata']['name']}-0"
    server.create(claim | {"metadata": {"name": name, "namespace": namespace}})
    with pytest.raises(Refused, match="Restore the Secret"):
        server.helm("install", "demo", CHART, "-n", namespace, "--no-hooks")


def test_the_pods_that_have_the_workspace_share_one_volume_and_its_node():
    objects = render({"keda": {"enabled": True}, "extraPools": {"slow": {}}})
    pods = {name: each["spec"]["template"] for name, each in of_kind(objects, *WORKLOADS).items()}
    claims = {
        name: [claim["claimName"] for claim in found]
        for name, pod in pods.items()
        if (
            found := [
                *filter(None, (v.get("persistentVolumeClaim") for v in pod["spec"]["volumes"]))
            ]
        )
    }
    both = ["chordal-demo-workspace", "chordal-demo-tenants"]
    assert claims == dict.fromkeys(("capabilities", "pool-slow"), both)
    for name in claims:
        ((rule,),) = pods[name]["spec"]["affinity"]["podAffinity"].values()
        assert selected(pods, rule["labelSelector"]) == set(claims)
        assert "replicas" not in of_kind(objects, "Deployment")[name]["spec"]
    assert set(of_kind(objects, "PodDisruptionBudget")) == {"tasks", "approvals", "api"}


def selected(pods, selector):
    wanted = selector["matchLabels"].items()
    return {name for name, pod in pods.items() if wanted <= pod["metadata"]["labels"].items()}


def test_only_chordal_and_keda_reach_redis():
    objects = render({"keda": {"enabled": True}, "networkPolicy": {"httpClients": []}})
    pods = {name: each["spec"]["template"] for name, each in of_kind(objects, *WORKLOADS).items()}
    policies = {name: each["spec"] for name, each in of_kind(objects, "NetworkPolicy").items()}

    assert selected(pods, policies.pop("closed")["podSelector"]) == set(pods)
    assert set(policies) == {"redis", "postgresql", "qdrant"}
    own, keda = policies["redis"]["ingress"][0]["from"]
    assert selected(pods, own["podSelector"]) == set(pods) - set(policies)
    assert keda == {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "keda"}}}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"redis": {"bundled": False}}, "ledger of its own"),
        ({"postgresql": {"bundled": False}}, "archive of its own"),
        ({"redis": {"external": {"host": "redis.example"}}}, "would be ignored"),
        ({"redis": {"external": {"mode": "cluster"}}}, "would be ignored"),
        (external_redis(addresses=["a:1"]), "needs the mode"),
        (external_redis(mode="sentinel", host="a"), "sentinel.master"),
        (external_redis(mode="cluster", host="a", database=1), "database 0"),
        ({"env": {"CHORDAL_REDIS_PREFIX": "a"}}, "Use redis.prefix"),
        ({"redis": {"persistence": False}}, "persistence"),
        ({"env": {"CHORDAL_DATABASE_URL": "sqlite:///a.db"}}, "Use postgresql.external"),
        ({"extraPools": {"a": {"env": {"CHORDAL_WORKSPACE": "/tmp"}}}}, "Use workspace"),
        ({"extraPools": {"a": {"volumeMounts": [{"mountPath": "/workspace/"}]}}}, "would split"),
        ({"extraPools": {"a": {"nodeSelector": {"gpu": "yes"}}}}, "different nodes"),
        ({"extraPools": {"default": {}}}, "default"),
        ({"workspace": {"existingClaim": "shared"}}, "existingTenantsClaim"),
        ({"workspace": {"accessMode": "ReadWriteOncePod"}}, "accessMode"),
        ({"pools": {"approvals": {"replicas": 0}}}, "at least one"),
        ({"keda": {"enabled": True}, "pools": {"approvals": {"minReplicas": 0}}}, "at least one"),
        ({"project": {"files": {"../tools.py": ""}}}, "tools.py"),
        ({"slack": {"enabled": True}}, "botTokenSecret"),
    ],
)
def test_values_that_would_lose_data_or_split_the_workspace_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        render(values)


def test_a_project_file_that_helm_would_garble_is_refused(tmp_path):
    require("helm")
    (tmp_path / "file").write_bytes("policy: {deny: [café]}".encode("latin-1"))
    with pytest.raises(Refused, match="is not UTF-8"):
        run("helm", "template", CHART, f"--set-file=project.files.chordal\\.yaml={tmp_path}/file")
