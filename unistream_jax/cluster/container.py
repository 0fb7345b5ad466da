"""Carries a job into a container as one argument, and is the entry point that unpacks it there."""

import json
import os
import sys
import tempfile
import tokenize
from pathlib import Path

from unistream_jax.cluster.job import TRAIN, Job
from unistream_jax.errors import UserError

# Linux allows an argument or variable 128 KiB, and Vertex AI repeats ours, escaped, in a variable.
_LONGEST_PARCEL = 40_000


def pack(job: Job) -> str:
    """JSON with the experiment file in it, so that a new experiment needs no new image."""
    with tokenize.open(job.experiment) as file:
        contents = {
            "arguments": job.arguments,
            "environment": dict(job.environment),
            "file": job.experiment.name,
            "encoding": file.encoding,
            "source": file.read(),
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
    os.execve(command[0], command, os.environ | contents["environment"])


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].startswith("{"):
        sys.exit("error: this image takes its job from launch/run.py; for others, use --entrypoint")
    _unpack_and_train(sys.argv[1])
