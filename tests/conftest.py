import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes most of the time.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one process, and the slowest groups start first."""

    def group(item):
        return "smoke" if "smoke" in item.fixturenames else item.path.stem

    slowest = [
        "smoke",
        "test_hosts",
        "test_paper",
        "test_flashtts_toy",
        "test_trainer",
        "test_unistream",
        "test_import",
    ]
    items.sort(key=lambda item: [*slowest, group(item)].index(group(item)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(shared / "xla")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session")
def unistream():
    """Runs the command in a process of its own, on one device."""

    def run(*arguments, stdin=b"", **variables):
        command = [sys.executable, "-m", "unistream_jax", *map(str, arguments)]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
        return subprocess.run(command, input=stdin, capture_output=True, cwd=ROOT, env=environment)

    return run


@pytest.fixture(scope="session")
def smoke(unistream, tmp_path_factory):
    """The work folder of a finished `experiments/smoke.py`."""
    workdir = tmp_path_factory.mktemp("smoke")
    result = unistream("train", "experiments/smoke.py", "--workdir", workdir)
    assert result.returncode == 0, result.stderr.decode()
    return workdir


@pytest.fixture(scope="session")
def real_speech():
    if not (folder := os.environ.get("UNISTREAM_TEST_DATA")):
        pytest.skip("UNISTREAM_TEST_DATA names no folder of corpora")
    return Path(folder)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX lowers a program, cached on disk or not."""
    events = []

    def listener(name, _duration, **details):
        if name.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)
