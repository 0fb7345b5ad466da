"""Only XManager's offline parts: nothing here makes a Vertex AI client."""

from dataclasses import replace

import pytest

from tests.cluster.launching import AWKWARD, EXPERIMENT
from unistream_jax.cluster import vertex
from unistream_jax.cluster.hardware import parse_hardware
from unistream_jax.cluster.job import Job
from unistream_jax.cluster.options import split_settings
from unistream_jax.cluster.xm import xmanager

pytest.importorskip("xmanager")


def job_on(hardware):
    workdir = f"gs://bucket/{AWKWARD}"
    return Job(name="a", experiment=EXPERIMENT, workdir=workdir, hardware=parse_hardware(hardware))


@pytest.mark.parametrize(
    ("hardware", "machine", "accelerators", "replicas"),
    [
        ("a100x32", "a2-highgpu-8g", 8, [1, 3]),
        ("a100", "a2-highgpu-1g", 1, [1]),
        ("l4x4", "g2-standard-48", 4, [1]),
        ("v3-8", "cloud-tpu", 8, [1]),
        ("cpu", "n1-highcpu-16", None, [1]),
    ],
)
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
