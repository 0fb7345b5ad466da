"""Real processes on loopback: several hosts, signals, kills and a full disk."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.conftest import ROOT
from unistream_jax.cluster.membership import Membership
from unistream_jax.data.shards import DataSet
from unistream_jax.unistream.feed import read_latents

EXPERIMENT = ROOT / "tests/cluster/packed_experiment.py"
CPU = {"JAX_PLATFORMS": "cpu"}
pytestmark = pytest.mark.slow


@contextlib.contextmanager
def job(workdir, *overrides, hosts=1, environment=None, place=None, program=None, **options):
    """`place` turns a host's `Membership` into its variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = ["-c", program] if program else ["-m", "unistream_jax"]
    command = [sys.executable, *program, "train", EXPERIMENT, "--workdir", workdir]
    ranks = [
        subprocess.Popen(
            [*command, *overrides],
            env=os.environ
            | CPU
            | (place or Membership.environment)(Membership(address, hosts, rank))
            | (environment or {}),
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        for rank in range(hosts)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()


def ending(ranks):
    """The exit statuses, and what each rank said."""
    said = [rank.communicate(timeout=120)[1] for rank in ranks]
    return [rank.returncode for rank in ranks], said


def logged(workdir, stage="fit"):
    path = workdir / stage / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def wait_for_step(workdir, step, ranks):
    while len(logged(workdir)) < step:
        assert all(rank.poll() is None for rank in ranks), ending(ranks)
        time.sleep(0.01)


def column(workdir, name, stage="fit"):
    return [line[name] for line in logged(workdir, stage)]


@pytest.fixture(scope="module")
def kills(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills") / "runs"
    script = ROOT / "experiments/checks/kill_and_resume.py"
    command = [sys.executable, script, EXPERIMENT, "--kills", "3", "--workdir", folder]
    return folder, subprocess.run(command, env=os.environ | CPU, capture_output=True, text=True)


@pytest.fixture(scope="module")
def undisturbed(kills):
    return kills[0] / "undisturbed"


def test_killed_runs_end_with_the_same_bits(kills):
    folder, result = kills
    assert result.returncode == 0 and "bit for bit" in result.stdout, result.stderr
    assert "was half written; only the steps since" in (folder / "log.txt").read_text()


def test_sigterm_saves_and_a_run_moves_between_host_counts(tmp_path, undisturbed):
    for hosts, step in ((2, 12), (1, 33)):
        with job(tmp_path, hosts=hosts, environment={"PACE": "0.15"}) as ranks:
            wait_for_step(tmp_path, step, ranks)
            ranks[-1].send_signal(signal.SIGTERM)
            signalled = len(logged(tmp_path))
            statuses, said = ending(ranks)
        saved = len(logged(tmp_path))
        assert statuses == [143] * hosts and f"saved step {saved}" in said[0], said
        assert saved <= signalled + 3 and (tmp_path / f"fit/checkpoints/{saved}").is_dir()
    with job(tmp_path, hosts=2) as ranks:
        statuses, said = ending(ranks)
    assert statuses == [0, 0] and f"resuming after step {saved}" in said[0], said
    assert "fit" not in said[1]  # One host logs.
    assert column(tmp_path, "step") == list(range(1, 61))
    assert column(tmp_path, "ids") == column(undisturbed, "ids")
    assert len(set(column(tmp_path, "ids"))) == 60
    found, expected = (
        load_file(w / "fit/model/model.safetensors") for w in (tmp_path, undisturbed)
    )
    np.testing.assert_allclose(found["fit/kernel"], expected["fit/kernel"], atol=1e-4)


OUTSIDE_THE_LOOP = """
import sys, time
from unistream_jax.cli.main import main
from unistream_jax.train.trainer import Trainer
def wait(*_):
    print("waiting", flush=True)
    while True:  # In short sleeps, since a signal that another thread receives ends none.
        time.sleep(0.05)
Trainer.__init__ = wait
sys.exit(main())
"""


def test_sigterm_outside_a_training_loop_stops_all_hosts_at_once(tmp_path):
    """JAX's own handler would only note the signal for the next training step."""
    with job(tmp_path, hosts=2, program=OUTSIDE_THE_LOOP, stdout=subprocess.PIPE) as ranks:
        assert "waiting\n" in ranks[1].stdout
        ranks[1].send_signal(signal.SIGTERM)
        statuses, said = ending(ranks)
    assert statuses == [143, 143] and "finished stages are kept" in said[0], said


def test_a_second_job_is_refused_and_a_dead_peer_ends_the_first(tmp_path):
    slow = "fit.training.steps=100000", "fit.training.checkpoint_every=100000"
    with job(tmp_path, *slow, hosts=2, environment={"PACE": "0.2"}) as ranks:
        wait_for_step(tmp_path, 2, ranks)
        with job(tmp_path, *slow) as second:
            assert ending(second) == (
                [1],
                [f"error: {tmp_path}: another run is using this work folder\n"],
            )
        ranks[1].kill()
        statuses, said = ending(ranks)
    assert statuses[0] == 75 and "host 0 lost contact with another host" in said[0], said
    assert "Traceback" not in said[0]


def test_a_full_disk_and_a_damaged_checkpoint_cost_only_their_steps(tmp_path, undisturbed):
    with job(tmp_path, environment={"PACE": "0.1"}) as ranks:
        while not (tmp_path / "fit/checkpoints/20").exists():
            assert ranks[0].poll() is None
            time.sleep(0.01)
        resource.prlimit(ranks[0].pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        statuses, (said,) = ending(ranks)
    assert statuses == [1] and "only the steps since step 20 run again" in said.splitlines()[-1]
    assert "File too large" in said and "Traceback" not in said
    files = [path for path in (tmp_path / "fit/checkpoints/20/state").rglob("*") if path.is_file()]
    os.truncate(max(files, key=lambda path: path.stat().st_size), 100)
    with job(tmp_path) as ranks:
        statuses, (said,) = ending(ranks)
    assert statuses == [0] and "only the steps since step 10 run again" in said
    assert (tmp_path / "fit/checkpoints/damaged-20").is_dir()
    weights = "fit/model/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (undisturbed / weights).read_bytes()


def as_srun_does(member):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": str(member.hosts),
        "SLURM_NTASKS": str(member.hosts),
        "SLURM_PROCID": str(member.rank),
        "SLURM_LOCALID": str(member.rank),
        # These two keep the test on a free port of the loopback interface.
        "JAX_COORDINATOR_PORT": member.coordinator.partition(":")[2],
        "JAX_COORDINATOR_BIND_ADDRESS": member.coordinator,
    }


def test_the_tasks_of_a_hand_written_srun_train_as_one_job(tmp_path):
    with job(tmp_path, "fit.training.steps=3", hosts=2, place=as_srun_does) as ranks:
        statuses, said = ending(ranks)
    assert statuses == [0, 0] and "fit: done" in said[0] and "fit" not in said[1], said
    assert column(tmp_path, "step") == [1, 2, 3]


WITH_A_BUG = """
import os, sys
from unistream_jax.cli.main import main
from unistream_jax.train.trainer import Trainer
if os.environ["UNISTREAM_RANK"] == "1":
    Trainer.step = lambda *_: {}["UNAVAILABLE: nccl"]
sys.exit(main())
"""


def test_a_bug_on_one_host_ends_all_for_good_whatever_its_message_says(tmp_path):
    with job(tmp_path, hosts=2, program=WITH_A_BUG) as ranks:
        statuses, said = ending(ranks)
    assert statuses == [1, 1] and "KeyError" in said[1], said
    assert said[0].splitlines()[-1] == "error: host 1 failed ('UNAVAILABLE: nccl')"


# The command in the stand-in for a bucket. `down` says which requests of which rank always fail.
IN_A_BUCKET = """
import os, sys, pytest
from tests.bucket import Bucket
from unistream_jax.cli.main import main
rank = int(os.environ["UNISTREAM_RANK"])
bucket = Bucket({root!r}, fault_rate=0.05, seed=rank).install(pytest.MonkeyPatch())
# With one attempt, most saves of this many arrays fail, and now and then eight in a row.
bucket.tensorstore_attempts = 2
saved = lambda: any(bucket.root.glob("bucket/run/fit/checkpoints/*/commit_success.txt"))
bucket.down = lambda kind, name: bool({down})
sys.exit(main())
"""


@pytest.mark.parametrize(
    "down",
    [
        "rank == 1 and kind == 'save' and saved()",
        "rank == 0 and kind.startswith('read') and 'array_record' in name and saved()",
    ],
    ids=["saving", "reading"],
)
def test_an_outage_on_one_host_ends_all_as_restartable(tmp_path, undisturbed, down):
    pytest.importorskip("gcsfs")
    workdir = tmp_path / "bucket/run"

    def run(down):
        program = IN_A_BUCKET.format(root=str(tmp_path), down=down)
        pace = {"PACE": "0.1"}
        with job("gs://bucket/run", hosts=2, program=program, environment=pace, cwd=ROOT) as ranks:
            return ending(ranks)

    statuses, said = run(down)
    assert statuses == [75, 75] and "Traceback" not in "".join(said), said
    assert len({text.splitlines()[-1] for text in said}) == 1 and "503" in said[1].splitlines()[-1]
    statuses, said = run(False)
    assert statuses == [0, 0] and "resuming after step" in said[0], said
    assert column(workdir, "ids") == column(undisturbed, "ids")
    assert not list(workdir.glob("fit/checkpoints/damaged-*"))


AGAIN = """
from dataclasses import replace
from unistream_jax.recipes.overrides import load_experiment

def experiment():
    smoke = load_experiment({smoke!r})
    again = [
        replace(stage, name=f"{{stage.name}}_again", validation_batches=count,
                training=replace(stage.training, stop_after=20))
        for stage, count in ((smoke["tokenizer"], 0), (smoke["asr"], 1), (smoke["unified"], 0))
    ]
    latents = replace(smoke["tts_latents"], name="latents_again")
    return replace(smoke, stages=(*smoke.stages, latents, *again))
"""


def test_two_hosts_through_xmanager_give_the_losses_of_one_process(smoke, tmp_path):
    pytest.importorskip("xmanager")
    workdir = shutil.copytree(smoke, tmp_path / "two")
    (tmp_path / "e.py").write_text(AGAIN.format(smoke=str(ROOT / "experiments/smoke.py")))
    environment = os.environ | CPU | {"HOME": str(tmp_path), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, ROOT / "launch/run.py", tmp_path / "e.py", "--xm", "--hosts", "2"]
    subprocess.run([*command, "--workdir", workdir], env=environment, check=True)
    for stage in ("tokenizer", "asr", "unified"):
        one, two = (column(workdir, "loss", name) for name in (stage, f"{stage}_again"))
        assert two == pytest.approx(one[:2], abs=1e-3)
    one, two = (
        DataSet(workdir / name / "data")["train"] for name in ("tts_latents", "latents_again")
    )
    np.testing.assert_allclose(read_latents(two, 99), read_latents(one, 99), atol=0.01)
