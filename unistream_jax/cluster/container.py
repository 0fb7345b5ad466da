"""Carries a job into a container as one argument, and is the entry point that unpacks it there."""

import json
import os
import subprocess
import sys
import tempfile
import tokenize
from pathlib import Path

from unistream_jax.cluster.job import TRAIN, Job
from unistream_jax.errors import UserError

# Linux allows an argument or variable 128 KiB, and Vertex AI repeats ours, escaped, in a variable.
_LONGEST_PARCEL = 40_000


def pack(job: Job, script: str = "") -> str:
    """Returns jSON with the experiment file in it, so that a new experiment needs no new image.

    `script` is a Bash file in the container that sets variables. The job's own come after it.
    """
    with tokenize.open(job.experiment) as file:
        contents = {
            "arguments": job.arguments,
            "environment": dict(job.environment),
            "file": job.experiment.name,
            "encoding": file.encoding,
            "source": file.read(),
            **({"script": script} if script else {}),
        }
    # Kubernetes and Vertex AI expand $(NAME) and $$, so they are shown no dollar sign.
    parcel = json.dumps(contents).replace("$", r"\u0024")
    if len(parcel) > _LONGEST_PARCEL:
        raise UserError(
            f"{job.experiment}: is too long to send with the job ({len(parcel)} characters, "
            f"limit {_LONGEST_PARCEL}); move code into a module that the image installs"
        )
    return parcel


def _unpack_and_train(parcel: str) -> None:
    contents = json.loads(parcel)
    experiment = Path(tempfile.mkdtemp(prefix="unistream-")) / contents["file"]
    experiment.write_text(contents["source"], encoding=contents["encoding"])
    command = [*TRAIN, str(experiment), *contents["arguments"]]
    inherited = _after_sourcing(contents["script"]) if "script" in contents else dict(os.environ)
    os.execve(command[0], command, inherited | contents["environment"])


def _after_sourcing(script: str) -> dict[str, str]:
    if not Path(script).is_file():
        sys.exit(
            f"error: {script}: no such file; install Google's NCCL plugin on the nodes, "
            "or launch with --gpu-networks none"
        )
    command = ["bash", "-c", 'source "$0" >&2; env -0', script]
    entries = os.fsdecode(subprocess.run(command, stdout=subprocess.PIPE).stdout).split("\0")
    return dict(os.environ) | dict(entry.split("=", 1) for entry in entries if "=" in entry)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].startswith("{"):
        sys.exit("error: this image takes its job from launch/run.py; for others, use --entrypoint")
    _unpack_and_train(sys.argv[1])
