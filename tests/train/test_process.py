"""The library leaves its process as it was. Only the command tunes it."""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.conftest import ROOT

# It prints what has changed. The libraries come first, since their imports make changes too.
PROGRAM = """
import json, logging, os, signal, sys, warnings
import flax.linen, grain, jax, optax, orbax.checkpoint

lookups = []
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and lookups.append(args[1]))
signal.signal(signal.SIGTERM, lambda *_: None)

def state():
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio", "gcsfs")]
    return {
        "malloc": "mallopt" in lookups,
        "environment": dict(os.environ),
        "hook": sys.unraisablehook,
        "loggers": [(x.level, *x.filters) for x in loggers],
        "warnings": [x for x in warnings.filters if "coroutine" in str(x)],
        "signals": [signal.getsignal(x) for x in (signal.SIGTERM, signal.SIGINT)],
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
    }

before = state()
path, workdir = sys.argv[2:]
exec(sys.argv[1])
print(json.dumps([name for name, value in state().items() if value != before[name]]))
"""
LIBRARY = """
import unistream_jax as us
from unistream_jax import progress
progress.silent = True
us.run_experiment(us.load_experiment(path, ["fit.training.steps=3"]), workdir)
assert progress.silent
"""
COMMAND = """
from unistream_jax.cli.main import main
assert main(["train", path, "--workdir", workdir, "fit.training.steps=3"]) == 0
"""


def changes(code, workdir):
    experiment = ROOT / "tests/cluster/packed_experiment.py"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("XLA_PYTHON_CLIENT")}
    command = [sys.executable, "-c", PROGRAM, code, experiment, workdir]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and (workdir / "fit/checkpoints/3").is_dir(), result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.slow
def test_importing_and_training_change_nothing(tmp_path):
    assert changes(LIBRARY, tmp_path) == []


@pytest.mark.slow
def test_the_command_tunes_its_process(tmp_path):
    malloc = ["malloc"] * (platform.libc_ver()[0] == "glibc")
    assert changes(COMMAND, tmp_path) == [*malloc, "environment", "hook", "loggers"]
