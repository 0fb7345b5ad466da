"""A job described once, its sweep, and the shell text and commands that submit it."""

import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from unistream_jax.cluster.hardware import Hardware
from unistream_jax.errors import PeerLost, Preempted, UserError, exit_status, import_extra

TRAIN = (sys.executable, "-m", "unistream_jax", "train")
STOPPED = exit_status(Preempted())  # The status of a process that saved after SIGTERM.
RESTARTABLE = (exit_status(PeerLost()), 134, 137, STOPPED)  # 134 is JAX's abort for a lost peer.
SECONDS_TO_SAVE = 300
_LONGEST_FOLDER_NAME = 120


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
        """The command for hosts that share this machine's files and Python."""
        return [*TRAIN, str(self.experiment), *self.arguments]

    @property
    def label(self) -> str:
        """A DNS label of at most 40 characters that differs between work folders."""
        words = "-".join(re.findall("[a-z0-9]+", self.name.lower()))
        words = words if words[:1].isalpha() else f"job-{words}"
        return f"{words[:31].rstrip('-')}-{_short_hash(self.workdir)}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def sweep_points(axes: Mapping[str, str]) -> list[tuple[str, ...]]:
    """Returns every combination of the axes' values as overrides. No axes give one empty point."""
    choices = [[f"{name}={value}" for value in _values(name, text)] for name, text in axes.items()]
    return list(itertools.product(*choices))


def folder_name(point: tuple[str, ...]) -> str:
    """Names a point by its overrides alone, so that a sweep can grow and still resume."""
    overrides = sorted(point)
    name = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]", "_", override) for override in overrides)
    if name == ",".join(overrides) and len(name) <= _LONGEST_FOLDER_NAME:
        return name
    return f"{name[:_LONGEST_FOLDER_NAME]}-{_short_hash(json.dumps(overrides))}"


def _values(name: str, text: str) -> list[str]:
    if text.startswith("["):
        try:
            values = [v if isinstance(v, str) else json.dumps(v) for v in json.loads(text)]
        except ValueError as error:
            raise UserError(f"--sweep {name}: not a JSON list ({error})") from None
    else:
        values = text.split(",") if text else []
    if not values or len(set(values)) < len(values):
        raise UserError(f"--sweep {name} needs values that all differ, as in {name}=1,2")
    return values


def xmanager(module: str) -> ModuleType:
    """Imports a module of XManager, ready for use."""
    imported = import_extra(f"xmanager.{module}", "xm", "XManager")
    import_extra("absl.flags", "xm", "XManager").FLAGS.mark_as_parsed()
    return imported


def quote(word: str) -> str:
    """Returns one Bash word on one line, since sbatch refuses a script with a DOS line break."""
    if word.isprintable():
        return shlex.quote(word)
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "'\\" else f"\\x{byte:02x}"
        for byte in os.fsencode(word)
    )
    return f"$'{''.join(characters)}'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def pipe_to(command: Sequence[str], text: str) -> str:
    """Gives the command `text` as its input and returns its output."""
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on the PATH; --dry-run prints what it would be given")
    result = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = " ".join(result.stderr.split()) or f"exit status {result.returncode}"
        raise UserError(f"{command[0]} refused the job: {cause}")
    return result.stdout.strip()
