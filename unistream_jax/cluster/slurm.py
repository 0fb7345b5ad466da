"""A job as a Slurm batch script that requeues itself."""

from pathlib import Path

from unistream_jax.cluster import job as shell
from unistream_jax.cluster.job import RESTARTABLE, SECONDS_TO_SAVE, Job
from unistream_jax.cluster.membership import COORDINATOR, HOSTS, RANK
from unistream_jax.cluster.options import Launch
from unistream_jax.locations import is_remote

_CPUS_PER_GPU = 8

# Users' text appears only as quoted words, never in an #SBATCH line, which has no quoting.
_SCRIPT = """\
#!/bin/bash
{directives}

leader=127.0.0.1
if ((SLURM_JOB_NUM_NODES > 1)); then
  leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
fi
export {coordinator}="$leader:$((20000 + SLURM_JOB_ID % 10000))"
export {variables}

# srun returns its tasks' highest status, so a failure that a restart cannot mend becomes 255.
task='trap : TERM; {rank}=$SLURM_PROCID "$@"; status=$?
case $status in 0|{restartable}) exit $status ;; esac
echo "rank $SLURM_PROCID ended with exit status $status" >&2; exit 255'

trap : TERM  # Outlive the tasks while they save.
srun --kill-on-bad-exit=0 --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" bash -c "$task" task \\
  {command}
status=$?

case $status in {restartable})
  # A job that was cancelled, or that Slurm requeues itself, is no longer RUNNING.
  if [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    if ((${{SLURM_RESTART_COUNT:-0}} < {max_restarts})); then
      scontrol requeue "$SLURM_JOB_ID"
    else
      echo "not requeued after {max_restarts} restarts; launch it again to resume" >&2
    fi
  fi ;;
esac
exit $status
"""


def batch_script(job: Job, max_restarts: int) -> str:
    hosts, gpus = job.hardware.hosts, job.hardware.chips_per_host
    options = [f"ntasks={hosts}", "requeue", f"signal=TERM@{SECONDS_TO_SAVE}", "open-mode=append"]
    if job.hardware.kind == "gpu":
        options += [f"nodes={hosts}", "ntasks-per-node=1", f"gpus-per-node={gpus}"]
        options += [f"cpus-per-task={gpus * _CPUS_PER_GPU}"]
    variables = {**job.environment, HOSTS: str(hosts)}
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH --{option}" for option in options),
        coordinator=COORDINATOR,
        variables=shell.join(f"{name}={value}" for name, value in variables.items()),
        rank=RANK,
        restartable="|".join(map(str, RESTARTABLE)),
        command=shell.join(job.command),
        max_restarts=max_restarts,
    )


def log_file(job: Job) -> Path:
    if is_remote(job.workdir):
        return Path.cwd() / f"slurm-{job.label}.log"
    return Path(job.workdir) / "slurm.log"


def sbatch_command(job: Job, launch: Launch) -> list[str]:
    log = str(log_file(job))
    # A backslash turns Slurm's % patterns off, and is itself dropped unless doubled.
    output = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    extra = [f"--{option.removeprefix('--')}" for option in launch.sbatch]
    return ["sbatch", "--parsable", f"--job-name={job.name}", f"--output={output}", *extra]


def describe(job: Job, launch: Launch) -> str:
    """Returns the submission as a shell command."""
    script = batch_script(job, launch.max_restarts)
    return f"{shell.join(sbatch_command(job, launch))} <<'SCRIPT'\n{script}SCRIPT"


def submit(job: Job, launch: Launch) -> str:
    log_file(job).parent.mkdir(parents=True, exist_ok=True)
    answer = shell.pipe_to(sbatch_command(job, launch), batch_script(job, launch.max_restarts))
    return f"submitted Slurm job {answer.partition(';')[0]}; its log is {log_file(job)}"
