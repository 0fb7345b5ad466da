import json
import os
from unittest.mock import Mock

import jax
import pytest
from jax._src import distributed
from jax._src.clusters import cloud_tpu_cluster

from unistream_jax.cluster.membership import Membership, join_settings, membership
from unistream_jax.errors import UserError
from unistream_jax.train import hosts

SECOND = Membership("leader:1234", 2, 1)


def vertex(pools, pool, index):
    return {"CLUSTER_SPEC": json.dumps({"cluster": pools, "task": {"type": pool, "index": index}})}


def test_reads_our_variables_before_those_of_vertex():
    pools = {"workerpool1": ["b:2222", "c:2222"], "workerpool0": ["a:2222"]}
    assert membership(vertex(pools, "workerpool0", 0)) == Membership("a:2222", 3, 0)
    assert membership(vertex(pools, "workerpool1", 1)) == Membership("a:2222", 3, 2)
    assert membership(vertex(pools, "workerpool1", 1) | SECOND.environment()) == SECOND


def test_a_single_host_is_no_member():
    for environment in ({}, {"UNISTREAM_HOSTS": "1"}, vertex({"chief": ["a:2222"]}, "chief", 0)):
        assert membership(environment) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("UNISTREAM_RANK", "2"),
        ("UNISTREAM_RANK", "-1"),
        ("UNISTREAM_RANK", ""),
        ("UNISTREAM_HOSTS", "two"),
        ("UNISTREAM_HOSTS", "0"),
        ("UNISTREAM_COORDINATOR", "leader"),
        ("UNISTREAM_COORDINATOR", "leader:70000"),
    ],
)
def test_names_the_bad_variable(name, value):
    with pytest.raises(UserError, match=name):
        membership(SECOND.environment() | {name: value})


@pytest.mark.parametrize("spec", ["{", "[]", '{"cluster": {"a": ["b:1", "c:1"]}, "task": {}}'])
def test_refuses_a_bad_cluster_spec(spec):
    with pytest.raises(UserError, match="CLUSTER_SPEC"):
        membership({"CLUSTER_SPEC": spec})


class Connecting(Exception):
    """Stops JAX where it would open its connection."""


@pytest.fixture
def join(monkeypatch):
    """Runs JAX's own detection, with mocks for the metadata server, names and the connection."""

    def run(environment, metadata=None):
        state, client, updates = distributed.State(), Mock(side_effect=Connecting), Mock()

        def ask(key):
            assert metadata is not None, "there is no metadata server here"
            return (metadata[key], 200) if key in metadata else ("", 404)

        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", ask)
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", metadata is not None)
        monkeypatch.setattr(cloud_tpu_cluster, "socket", Mock())
        monkeypatch.setattr(distributed, "_jax", Mock(get_distributed_runtime_client=client))
        monkeypatch.setattr(distributed, "config", Mock(update=updates))
        monkeypatch.setattr(jax.distributed, "initialize", state.initialize)
        with (
            pytest.raises(Connecting),
            hosts.joined(**join_settings(environment, metadata is not None)),
        ):
            pass
        assert client.call_args.kwargs["init_timeout"] >= 1800
        member = Membership(state.coordinator_address, state.num_processes, state.process_id)
        return member, dict(call.args for call in updates.mock_calls).get(
            "jax_cuda_visible_devices"
        )

    return run


def srun(tasks, nodes, **others):
    names = "JOB_ID STEP_NODELIST STEP_NUM_TASKS NTASKS STEP_NUM_NODES PROCID LOCALID"
    values = 5, "gpu[03-04]", tasks, tasks, nodes, tasks - 1, tasks // nodes - 1
    return {f"SLURM_{n}": str(v) for n, v in zip(names.split(), values, strict=True)} | others


def test_srun_gives_a_task_its_whole_node_or_a_gpu_of_its_own(join):
    four = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert join(srun(2, 2, **four)) == (Membership("gpu03:61445", 2, 1), None)
    assert join(srun(8, 2, **four)) == (Membership("gpu03:61445", 8, 7), "3")
    assert join(srun(8, 2, CUDA_VISIBLE_DEVICES="0"))[1] is None
    assert join(srun(4, 2, CUDA_VISIBLE_DEVICES="2,3", SLURM_GPUS_PER_TASK="2"))[1] is None
    assert join(srun(8, 2) | SECOND.environment()) == (SECOND, None)


def test_tpu_hosts_find_each_other(join):
    metadata = {"agent-worker-number": "1", "worker-network-endpoints": "a:0:w0,b:1:w1"}
    assert join({}, metadata)[0] == Membership("w0:8482", 2, 1)
    gke = {"TPU_WORKER_HOSTNAMES": "x,y,z", "TPU_WORKER_ID": "2"}
    assert join(gke, {})[0] == Membership("x:8482", 3, 2)
    with pytest.raises(UserError, match="other hosts were not found"):
        join({}, {})


@pytest.mark.parametrize(
    ("environment", "has_tpus"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "5", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),
        (srun(1, 1, SLURM_NTASKS="4"), False),
        (srun(2, 2, UNISTREAM_HOSTS="1"), False),
        ({"TPU_WORKER_HOSTNAMES": "x,y"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True),
        ({"JAX_PLATFORMS": "cpu"}, True),
        ({"UNISTREAM_HOSTS": "1"}, True),
    ],
)
def test_nothing_is_detected_where_no_cluster_shows(environment, has_tpus):
    assert join_settings(environment, has_tpus) is None


def test_hosts_that_were_never_joined_are_told_so(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(UserError, match="one of 4 hosts that have not been joined"):
        hosts.on_leader(list)
