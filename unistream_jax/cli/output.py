"""Where a command's audio goes."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from unistream_jax.errors import UserError

if TYPE_CHECKING:
    from unistream_jax.audio.timebase import Samples


def refuse_overwriting(out: Path, *inputs: Path | None) -> None:
    if out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
        raise UserError(f"{out}: is also an input; choose another output")


def write_pieces(out: Path, make: Callable[[], Iterable["Samples"]]) -> None:
    """To a file, which is checked before `make` is called; or for a dash, as PCM on stdout."""
    from unistream_jax.audio.files import audio_writer, pcm_bytes

    if str(out) == "-":
        for piece in make():
            sys.stdout.buffer.write(pcm_bytes(piece))
            sys.stdout.buffer.flush()
        return
    with audio_writer(out) as file:
        for piece in make():
            file.write(piece)
