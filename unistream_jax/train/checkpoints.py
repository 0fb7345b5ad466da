"""Asynchronous Orbax checkpoints of the state and the position in the data."""

import contextlib
import errno
import functools
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from unistream_jax.errors import UserError, first_line
from unistream_jax.locations import native_name, remove_folder
from unistream_jax.progress import say
from unistream_jax.train import hosts
from unistream_jax.train.state import TrainState

VERSION = 1


def saved_steps(folder: Path) -> list[int]:
    """The steps whose checkpoints were written to their end, newest first."""
    if not folder.exists():
        return []
    numbered = (path for path in folder.iterdir() if path.name.isdecimal())
    whole = (path for path in numbered if ocp.utils.is_checkpoint_finalized(native_name(path)))
    return sorted((int(path.name) for path in whole), reverse=True)


def restore_newest(folder: Path, abstract_state: TrainState) -> tuple[TrainState, int] | None:
    """The newest sound state, sharded as `abstract_state` says, and the index of its next batch."""
    steps = hosts.on_leader(lambda: _clear_unfinished(folder))
    damaged: dict[int, str] = {}
    restored = None
    for step in steps:
        cause = "on another host"
        try:
            restored = _restore(folder / str(step), abstract_state)
        except UserError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged folder.
            cause = first_line(error)[:200]
        if hosts.on_all_hosts(restored is not None):
            break
        damaged[step], restored = cause, None
    if restored is None and len(steps) > 1:  # More likely the machine or the model than the files.
        raise UserError(f"{folder}: no checkpoint can be restored ({damaged[steps[0]]})")
    good = "the start" if restored is None else f"step {steps[len(damaged)]}"
    hosts.on_leader(lambda: _set_aside(folder, damaged, good))
    return restored


def _clear_unfinished(folder: Path) -> list[int]:
    steps = saved_steps(folder)
    for path in list(folder.iterdir()) if folder.exists() else ():
        step = path.name.partition(".orbax-checkpoint-tmp")[0]
        if step.isdecimal() and (step != path.name or int(step) not in steps):
            good = f"step {steps[0]}" if steps else "the start"
            say(f"{path}: was half written; only the steps since {good} run again")
            remove_folder(path)
    return steps


def _set_aside(folder: Path, damaged: dict[int, str], good: str) -> None:
    for step, cause in damaged.items():
        aside = folder / f"damaged-{step}"
        if aside.exists():
            remove_folder(aside)
        (folder / str(step)).rename(aside)
        say(f"{aside}: cannot be restored ({cause}); only the steps since {good} run again")


def _restore(path: Path, abstract_state: TrainState) -> tuple[TrainState, int]:
    """Without Orbax's manager, at whose barriers a host that failed would leave the others."""
    position = json.loads((path / "position" / "metadata").read_bytes())
    if position["version"] != VERSION:
        raise UserError(
            f"{path}: format version {position['version']}; this release reads {VERSION}"
        )
    with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
        folder = epath.Path(native_name(path / "state"))
        state = handler.restore(folder, args=ocp.args.StandardRestore(abstract_state))
    return state, position["next_batch"]


class Checkpoints:
    """Keeps the newest two. Every host writes its own shards. `close` waits for the last write."""

    def __init__(self, folder: Path) -> None:
        _quiet_failed_writes()
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        self._manager = ocp.CheckpointManager(native_name(folder), options=options)

    def save(self, state: TrainState, next_batch: int) -> None:
        position = ocp.args.JsonSave({"version": VERSION, "next_batch": next_batch})
        items = ocp.args.Composite(state=ocp.args.StandardSave(state), position=position)
        with _saving():
            self._manager.save(int(state.step), args=items, force=True)

    def check(self) -> None:
        """Raises if the write in the background has failed."""
        with _saving():
            self._manager.check_for_errors()

    def close(self) -> None:
        with _saving():
            self._manager.close()


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        cause = next((c for c in causes if c in str(error)), first_line(error)[:300])
        raise OSError(f"a checkpoint was not saved: {cause}") from None


@functools.cache
def _quiet_failed_writes() -> None:
    """Keeps a failed write to one message. Its error reaches `_saving`.

    Orbax closes its event loop at the first failure. Each write that was under way then prints a
    traceback: from TensorStore's callback, or from asyncio when the task is collected.
    """
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())
    logging.getLogger("absl").addFilter(
        lambda record: record.levelno < logging.ERROR or "orbax" not in record.pathname
    )
