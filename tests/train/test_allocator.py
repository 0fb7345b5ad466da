import os
from types import SimpleNamespace
from unittest import mock

import pytest

from unistream_jax.train import process


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    ("platforms", "machine", "tuned"),
    [
        ("", "plain", True),
        ("", "gpu", False),
        ("", "gpu without its plugin", True),
        ("", "tpu", False),
        ("cpu", "gpu", True),
        ("cuda,cpu", "plain", False),
    ],
)
def test_malloc_is_tuned_only_for_a_program_that_trains_on_the_cpu(
    monkeypatch, tmp_path, platforms, machine, tuned
):
    library = mock.Mock()
    monkeypatch.setattr(
        process,
        "jax",
        SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": platforms})),
    )
    monkeypatch.setattr(process, "ctypes", SimpleNamespace(CDLL=lambda _: library))
    monkeypatch.setattr(process, "find_spec", lambda _: machine == "gpu")
    monkeypatch.setattr(process.platform, "libc_ver", lambda: ("glibc", "2"))
    monkeypatch.setattr(process, "_GPU_DRIVERS", [tmp_path] * ("gpu" in machine))
    monkeypatch.setattr(process, "has_tpus", lambda: machine == "tpu")
    process.tune_allocators()
    assert library.mallopt.called == tuned
