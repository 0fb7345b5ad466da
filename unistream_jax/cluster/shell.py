"""Text for Bash, and calls to a scheduler's own command."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence

from unistream_jax.errors import UserError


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
