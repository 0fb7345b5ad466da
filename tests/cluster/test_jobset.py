import json
import re

import pytest

from tests.cluster.launching import AWKWARD
from unistream_jax.cluster.membership import Membership, membership

WORKDIR = f"gs://bucket/{AWKWARD}"

# The fields of jobset.x-k8s.io/v1alpha2, from api/jobset/v1alpha2/jobset_types.go in
# kubernetes-sigs/jobset. A string names a model of the Kubernetes client; a set is an enum.
JOBSET = {
    "apiVersion": {"jobset.x-k8s.io/v1alpha2"},
    "kind": {"JobSet"},
    "metadata": "V1ObjectMeta",
    "spec": {
        "replicatedJobs": [
            {"name": str, "groupName": str, "replicas": int, "template": "V1JobTemplateSpec"}
        ],
        "network": {"enableDNSHostnames": bool, "subdomain": str, "publishNotReadyAddresses": bool},
        "successPolicy": {"operator": {"All", "Any"}, "targetReplicatedJobs": [str]},
        "failurePolicy": {
            "maxRestarts": int,
            "restartStrategy": {"Recreate", "BlockingRecreate"},
            "rules": [
                {
                    "name": str,
                    "action": {"FailJobSet", "RestartJobSet", "RestartJobSetAndIgnoreMaxRestarts"},
                    "onJobFailureReasons": [str],
                    "targetReplicatedJobs": [str],
                }
            ],
        },
        "coordinator": {"replicatedJob": str, "jobIndex": int, "podIndex": int},
        "suspend": bool,
        "managedBy": str,
        "ttlSecondsAfterFinished": int,
    },
}


def assert_conforms(value, schema):
    if isinstance(schema, dict):
        assert value.keys() <= schema.keys()
        for name in value:
            assert_conforms(value[name], schema[name])
    elif isinstance(schema, list):
        assert isinstance(value, list)
        for item in value:
            assert_conforms(item, schema[0])
    elif isinstance(schema, set):
        assert value in schema
    elif isinstance(schema, str):  # The model drops unknown fields, and checks types.
        model = getattr(pytest.importorskip("kubernetes.client"), schema)
        assert json.loads(model.from_dict(value).to_json()) == value
    else:
        assert type(value) is schema


@pytest.fixture
def submit(bench):
    bench.program("kubectl", """[[ "$*" == "create --filename -" ]] && cat > manifest""")

    def run(**options):
        assert bench.launch(**{"xm": True, "workdir": WORKDIR, "image": "image"} | options) == 0
        jobset = json.loads((bench.folder / "manifest").read_text())
        assert_conforms(jobset, JOBSET)
        job = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
        return jobset, job, job["template"]["spec"]

    return run


def test_xm_submits_a_tpu_pod_as_a_jobset_and_says_so(bench, submit, capsys):
    jobset, job, pod = submit(hardware="v5e-256", name=AWKWARD)
    name, said = jobset["metadata"]["name"], capsys.readouterr()
    assert f"submitted JobSet {name}" in said.out and "XManager cannot" in said.err
    assert jobset["metadata"]["annotations"]["unistream/name"] == AWKWARD
    assert (job["completions"], job["parallelism"]) == (64, 64)
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v5-lite-podslice",
        "cloud.google.com/gke-tpu-topology": "16x16",
    }
    [train] = pod["containers"]
    assert train["resources"] == {"limits": {"google.com/tpu": "4"}}

    def as_kubernetes_expands(text):
        return re.sub(r"\$\$|\$\(HOME\)", lambda found: "$" if found[0] == "$$" else "/root", text)

    variables = {entry["name"]: entry.get("value", "63") for entry in train["env"]}
    record = bench.run_container(map(as_kubernetes_expands, train["args"]), variables)
    bench.assert_arrived_unchanged(record, WORKDIR)
    assert membership(record["environment"]) == Membership(f"{name}-hosts-0-0.{name}:8476", 64, 63)


def test_gpu_nodes_with_every_option(submit):
    jobset, job, pod = submit(
        hardware="h100x16",
        workdir="/mnt/runs/a",
        volume=("disk=/mnt",),
        namespace="speech",
        service_account="trainer",
        queue="night",
        node_selector=("cloud.google.com/gke-spot=true",),
    )
    [train] = pod["containers"]
    assert (job["completions"], train["resources"]["limits"]) == (2, {"nvidia.com/gpu": "8"})
    assert pod["nodeSelector"]["cloud.google.com/gke-spot"] == "true"
    assert (jobset["metadata"]["namespace"], pod["serviceAccountName"]) == ("speech", "trainer")
    assert jobset["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "night"}
    [mount] = [mount for mount in train["volumeMounts"] if mount["mountPath"] == "/mnt"]
    assert {"name": mount["name"], "persistentVolumeClaim": {"claimName": "disk"}} in pod["volumes"]


@pytest.mark.parametrize("misspelt", ["maxRestarts", "backoffLimit", "mountPath", "onExitCodes"])
def test_the_schema_check_notices_an_unknown_field(submit, misspelt):
    text = json.dumps(submit(target="gke")[0]).replace(misspelt, misspelt.lower())
    with pytest.raises((AssertionError, ValueError)):
        assert_conforms(json.loads(text), JOBSET)


def test_a_dry_run_prints_what_is_submitted(bench, submit, capsys):
    bench.launch(target="gke", workdir=WORKDIR, image="image", dry_run=True)
    assert not (bench.folder / "manifest").exists()
    assert json.loads(capsys.readouterr().out) == submit(target="gke")[0]


def test_a_grown_sweep_submits_its_new_points(bench, capsys):
    bench.program("kubectl", "! grep -q seed=1 || { echo '(AlreadyExists)' >&2; exit 1; }")
    assert bench.launch(target="gke", workdir="gs://b/w", image="i", sweep=("seed=1,2",)) == 1
    said = capsys.readouterr()
    assert "gs://b/w/seed=1: already has a JobSet" in said.err
    assert said.out.count("submitted JobSet") == 1
