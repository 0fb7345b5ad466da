import json

import pytest

from unistream_jax.cluster.membership import Membership, membership
from unistream_jax.errors import UserError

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
