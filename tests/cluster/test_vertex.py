"""Only XManager's offline parts: nothing here reaches Vertex AI."""

import inspect
import json
import socket
from dataclasses import replace

import pytest

from tests.cluster.launching import AWKWARD, EXPERIMENT
from unistream_jax.cluster import vertex
from unistream_jax.cluster.hardware import parse_hardware
from unistream_jax.cluster.job import Job, xmanager
from unistream_jax.cluster.options import split_settings
from unistream_jax.errors import UserError

pytest.importorskip("xmanager")


def job_on(hardware):
    workdir = f"gs://bucket/{AWKWARD}"
    return Job(name="a", experiment=EXPERIMENT, workdir=workdir, hardware=parse_hardware(hardware))


@pytest.mark.parametrize(
    ("hardware", "machine", "accelerators", "replicas"),
    [
        ("a100x32", "a2-highgpu-8g", 8, [1, 3]),
        ("a100", "a2-highgpu-1g", 1, [1]),
        ("l4", "g2-standard-12", 1, [1]),
        ("l4x4", "g2-standard-48", 4, [1]),
        ("v3-8", "cloud-tpu", 8, [1]),
        ("cpu", "n1-highcpu-16", None, [1]),
    ],
)
@pytest.mark.slow
def test_xmanager_maps_the_request_to_a_real_machine(hardware, machine, accelerators, replicas):
    pools = vertex.job_group(job_on(hardware), "image").jobs.values()
    assert [pool.executor.requirements.replicas for pool in pools] == replicas
    for spec in map(xmanager("cloud.vertex").get_machine_spec, pools):
        assert (spec["machine_type"], spec.get("accelerator_count")) == (machine, accelerators)


def test_the_job_arrives_unchanged(bench):
    job = replace(
        job_on("a100x16"),
        experiment=bench.experiment,
        overrides=(bench.override,),
        environment=split_settings("--env", bench.env),
    )
    with xmanager("xm_mock").MockExperiment() as experiment:
        experiment.add(vertex.job_group(job, "image"))
    _, workers = experiment.launched_jobs
    arguments = workers.args.to_list(xmanager("xm.utils").ARGV_ESCAPER)
    assert workers.executable.image_path == "image"
    bench.assert_arrived_unchanged(bench.run_container(arguments, {}), job.workdir)


@pytest.fixture
def submitted(bench, monkeypatch):
    """XManager's own submission, to a stand-in for the custom job and for the credentials."""
    cloud, jobs = xmanager("cloud.vertex"), []
    accepted = inspect.signature(cloud.aiplatform.CustomJob.submit)

    class CustomJob:
        resource_name = "job"

        def __init__(self, worker_pool_specs, **_):
            self.job_spec = cloud.aip_v1.CustomJobSpec(worker_pool_specs=worker_pool_specs)

        def submit(self, **options):
            accepted.bind(self, **options)
            jobs.append((self.job_spec.worker_pool_specs, options))

        def _dashboard_uri(self):
            return ""

    monkeypatch.setenv("GOOGLE_CLOUD_BUCKET_NAME", "bucket")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr(cloud, "_default_client", None)
    monkeypatch.setattr(cloud.aiplatform, "CustomJob", CustomJob)
    monkeypatch.setattr(cloud.aiplatform, "init", lambda **_: None)
    monkeypatch.setattr(cloud.auth, "get_project_name", lambda: "project")
    monkeypatch.setattr(cloud.auth, "get_service_account", lambda: "account")
    return jobs


@pytest.mark.parametrize(
    ("options", "days", "disks"),
    [
        ({"hardware": "a100x16"}, 30, [500, 500]),
        ({"hardware": "l4", "max_days": 60, "disk_gb": 2000}, 60, [2000]),
        ({"hardware": "v3-8"}, 30, [0]),
    ],
)
def test_a_job_has_its_own_time_limit_and_disk(bench, submitted, capsys, options, days, disks):
    options = options | {"xm": True, "workdir": "gs://bucket/w", "image": "image"}
    bench.launch(**options, dry_run=True)
    shown = json.loads(capsys.readouterr().out)["leader"]
    assert (shown["timeout_seconds"], shown.get("boot_disk_size_gb", 0)) == (days * 86400, disks[0])
    assert bench.launch(**options) == 0
    [(pools, settings)] = submitted
    assert [pool.disk_spec.boot_disk_size_gb for pool in pools] == disks
    assert settings["timeout"] == days * 86400 and settings["restart_job_on_worker_restart"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "vertex", "max_days": 0}, "--max-days must lie in 1"),
        ({"target": "vertex", "disk_gb": 10**12}, "--disk-gb must lie in 1"),
        ({"disk_gb": 200}, "--disk-gb is for --target vertex"),
    ],
)
def test_bad_limits_are_refused(bench, options, message):
    with pytest.raises(UserError, match=message):
        bench.launch(**options)
