"""One training job, described once for every back end."""

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from unistream_jax.cluster.hardware import Hardware
from unistream_jax.errors import PeerLost, Preempted, exit_status

TRAIN = (sys.executable, "-m", "unistream_jax", "train")
STOPPED = exit_status(Preempted())
"""The exit status of a process that saved after SIGTERM."""
RESTARTABLE = (exit_status(PeerLost()), 134, 137, STOPPED)
"""A peer was lost, JAX aborted for that reason, SIGKILL, or SIGTERM."""
SECONDS_TO_SAVE = 300


@dataclass(frozen=True, kw_only=True)
class Job:
    """Each host runs `TRAIN` with the experiment file and `arguments`."""

    name: str
    experiment: Path
    workdir: str
    data: str = ""
    overrides: tuple[str, ...] = ()
    hardware: Hardware
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        data = ["--data", self.data] if self.data else []
        return ["--workdir", self.workdir, *data, *self.overrides]

    @property
    def command(self) -> list[str]:
        """For hosts that share this machine's files and Python."""
        return [*TRAIN, str(self.experiment), *self.arguments]

    @property
    def label(self) -> str:
        """A DNS label of at most 40 characters that differs between work folders."""
        words = "-".join(re.findall("[a-z0-9]+", self.name.lower()))
        words = words if words[:1].isalpha() else f"job-{words}"
        return f"{words[:31].rstrip('-')}-{short_hash(self.workdir)}"


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
