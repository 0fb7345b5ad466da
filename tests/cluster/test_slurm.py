import os
import subprocess

import pytest

from tests.cluster.launching import AWKWARD
from unistream_jax.cluster.membership import Membership, membership
from unistream_jax.errors import UserError

SRUN = """
while [[ $1 == --* ]]; do shift; done
SLURM_PROCID=0 "$@"; first=$?
SLURM_PROCID=1 "$@"; second=$?
exit $((first > second ? first : second))
"""


@pytest.fixture
def slurm(bench):
    """Submits, then runs the batch script on two pretended nodes."""
    bench.program("sbatch", r"""printf '%s\0' "$@" > options; cat > script; echo '7;cluster'""")
    bench.program("srun", SRUN)
    bench.program("squeue", "echo $STATE")
    bench.program("scontrol", """[[ $1 == show ]] && echo $'a\\nb' || echo "$@" > requeued""")

    def run(state="RUNNING", restarts=0, **options):
        assert bench.launch(target="slurm", hardware="h100x16", **options) == 0
        variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "STATE": state}
        variables["SLURM_RESTART_COUNT"] = str(restarts)
        return subprocess.run(["bash", "script"], env=os.environ | variables).returncode

    return run


def test_the_job_arrives_unchanged_on_each_node(bench, slurm, capsys):
    assert slurm(name=AWKWARD, sbatch=("time=4:00:00",)) == 0
    assert "submitted Slurm job 7;" in capsys.readouterr().out
    for rank, record in zip((0, 1), bench.records(), strict=True):
        bench.assert_arrived_unchanged(record)
        assert membership(record["environment"]) == Membership("a:20007", 2, rank)
    options = (bench.folder / "options").read_bytes().decode().split("\0")
    assert {f"--job-name={AWKWARD}", "--time=4:00:00"} <= set(options)
    script = (bench.folder / "script").read_bytes().decode()
    assert "\r" not in script and "\n#SBATCH -x" not in script
    assert "#SBATCH --nodes=2\n" in script and "#SBATCH --gpus-per-node=8\n" in script


@pytest.mark.parametrize(
    ("act", "situation", "requeued"),
    [
        ("143", {}, True),
        ("75,137", {}, True),
        ("0", {}, False),
        ("1,75", {}, False),
        ("143", {"state": "COMPLETING"}, False),
        ("143", {"restarts": 2, "max_restarts": 2}, False),
    ],
)
def test_requeues_only_what_a_restart_can_mend(bench, slurm, act, situation, requeued):
    assert (slurm(act=act, **situation) == 0) == (act == "0")
    assert (bench.folder / "requeued").exists() == requeued


@pytest.mark.parametrize(("workdir", "output"), [("/w %j", "/w %%j"), (r"/w\%j", r"/w\\%j")])
def test_a_dry_run_shows_the_submission_with_slurms_patterns_escaped(
    bench, slurm, capsys, workdir, output
):
    bench.launch(target="slurm", workdir=workdir, dry_run=True)
    assert not (bench.folder / "script").exists()
    subprocess.run(["bash", "-c", capsys.readouterr().out], check=True)
    assert f"--output={output}/slurm.log" in (bench.folder / "options").read_text().split("\0")
    assert (bench.folder / "script").read_text().endswith("exit $status\n")


def test_a_refusal_by_sbatch_is_passed_on(bench):
    bench.program("sbatch", "echo 'invalid partition' >&2; exit 1")
    with pytest.raises(UserError, match="sbatch refused the job: invalid partition"):
        bench.launch(target="slurm")
