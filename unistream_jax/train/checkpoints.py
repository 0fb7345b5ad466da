"""Asynchronous Orbax checkpoints of the train state, whose step is also its place in the data.

They use Orbax's handlers without its manager, at whose barriers a host that failed would leave
the others waiting. Here all hosts learn of a failure, and can try again together.
"""

import asyncio
import contextlib
import errno
import functools
import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, UInt32

from unistream_jax.errors import TransientError, UserError, exit_message, first_line
from unistream_jax.faults import causes, is_transient, retried, status_code
from unistream_jax.locations import is_remote, native_name
from unistream_jax.progress import say
from unistream_jax.train import checkpoint_folder, hosts
from unistream_jax.train.checkpoint_folder import since
from unistream_jax.train.state import TrainState

VERSION = 2
_READABLE_VERSIONS = (1, VERSION)  # Version 1 also held the next batch's index, which is the step.
_DAMAGE_STATUSES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION")
_DAMAGE_TYPES = (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError)
_CHANNEL = "checkpoints"


@jax.jit
def _checksum(state: TrainState) -> UInt32[Array, ""]:
    """Sums all values' bits, which no sharding changes. Orbax stores no checksum of its own."""
    bits = (
        jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        for x in jax.tree.leaves(state)
    )
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in bits]).sum()


def restore_newest(folder: Path, abstract_state: TrainState) -> TrainState | None:
    """Returns the newest intact state, sharded as `abstract_state` says.

    Only files that are missing or corrupt make it pass over a checkpoint. Any other fault, such
    as an outage or a lack of memory, ends the job and changes nothing.
    """
    steps = hosts.on_leader(lambda: checkpoint_folder.recover(folder))
    damaged: dict[int, str] = {}
    restored: tuple[TrainState, int | None] | None = None

    def restore(path: Path) -> str | None:
        nonlocal restored
        try:
            restored = retried(lambda: _restore(path, abstract_state), path)
        except (UserError, TransientError):
            raise
        except Exception as error:  # Orbax, TensorStore and XLA raise many types.
            if not any(map(_is_damage, causes(error))):
                raise UserError(f"{path}: cannot be restored ({_cause(error)})") from None
            return _cause(error)
        return None

    for step in steps:
        found = hosts.on_each(functools.partial(restore, folder / str(step)))
        if not any(found) and restored and restored[1] not in (None, int(_checksum(restored[0]))):
            found = ["it does not match its checksum"]
        if not any(found):
            break
        damaged[step], restored = next(filter(None, found)), None
    if restored is None and len(steps) > 1:  # More likely the machine or the model than the files.
        raise UserError(f"{folder}: no checkpoint can be restored ({damaged[steps[0]]})")

    def set_aside() -> None:
        good = steps[len(damaged)] if restored else 0
        for step, cause in damaged.items():
            aside = checkpoint_folder.set_aside(folder, step)
            say(f"{aside}: cannot be restored ({cause}); {since(good)}")

    hosts.on_leader(set_aside)
    return restored[0] if restored else None


def _is_damage(error: BaseException) -> bool:
    from_tensorstore = type(error) is ValueError and status_code(error) in _DAMAGE_STATUSES
    return from_tensorstore or isinstance(error, _DAMAGE_TYPES)


def _cause(error: BaseException) -> str:
    *_, innermost = causes(error)
    return first_line(innermost)[:200]


def _restore(path: Path, abstract_state: TrainState) -> tuple[TrainState, int | None]:
    """Returns the state, and its checksum unless the checkpoint is too old to have one."""
    header = json.loads((path / "position" / "metadata").read_bytes())
    if (version := header["version"]) not in _READABLE_VERSIONS:
        raise UserError(f"{path}: format version {version}; this release reads up to {VERSION}")
    folder, target = _state_folder(path), ocp.args.StandardRestore(abstract_state)
    with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
        try:
            return handler.restore(folder, args=target), header.get("checksum")
        except ValueError as error:
            if not status_code(error):  # Orbax also blames the model when its metadata is lost.
                handler.metadata(folder)
            raise


def _state_folder(path: Path) -> Any:
    """A bucket's path is handed over as it is, so that Orbax's own requests are retried too."""
    return path / "state" if is_remote(path) else epath.Path(native_name(path / "state"))


class Checkpoints:
    """Every host writes its own shards in the background. All must make the same calls."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._folder, self.newest_step = folder, resumed_step
        # Without the store of per-array metadata, in which each host would wait for the first.
        arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
        registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        self._handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """A write that is under way may end, unless the error may be that of a dead host."""
        waits = error is None or jax.process_count() == 1 or exit_message(error) is not None
        self._writer.shutdown(waits)

    def save(self, state: TrainState) -> None:
        """Returns once the state has left the devices."""
        self.wait(state)
        if self.newest_step < int(state.step):
            self._pending = self._start(state)

    def check(self, state: TrainState) -> None:
        """Acts like `wait`, but leaves alone a write that is still under way."""
        if self._pending and hosts.on_all_hosts(self._pending.done()):
            self.wait(state)

    def wait(self, state: TrainState) -> None:
        """Ends the last write. If a transient fault spoiled it, `state` is saved in its place."""
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.result()
        except ConnectionError as error:
            say(f"{self._folder}: {error}; saving step {int(state.step)} now")
            retried(lambda: self._start(state).result(), self._folder)

    def _start(self, state: TrainState) -> Future[None]:
        copied = threading.Event()
        header = {"version": VERSION, "checksum": int(_checksum(state))}
        writing = self._writer.submit(self._write, state, header, copied)
        writing.add_done_callback(lambda _: copied.set())
        copied.wait()
        return writing

    def _write(self, state: TrainState, header: dict[str, int], copied: threading.Event) -> None:
        """Once it has set `copied`, the next step may overwrite `state`."""
        step = int(state.step)
        place = checkpoint_folder.writing_place(self._folder, step)

        @_saving()
        def write_own_shards() -> None:
            save = self._handler.async_save(_state_folder(place), args=ocp.args.PyTreeSave(state))
            writes = asyncio.run(save) or ()
            copied.set()
            for write in writes:
                write.result()

        @_saving()
        def commit() -> None:
            self._handler.finalize(_state_folder(place))
            (place / "position" / "metadata").write_text(json.dumps(header))
            checkpoint_folder.commit(self._folder, step)
            with contextlib.suppress(OSError, TransientError):  # The next save prunes again.
                checkpoint_folder.prune(self._folder)

        hosts.on_leader(_saving()(lambda: checkpoint_folder.begin(self._folder, step)), _CHANNEL)
        hosts.on_each(write_own_shards, _CHANNEL)
        hosts.on_leader(commit, _CHANNEL)
        self.newest_step = step


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    """Raises `ConnectionError` where another attempt may succeed, and `OSError` otherwise."""
    try:
        yield
    except TransientError:
        raise
    except Exception as error:  # TensorStore reports even a full disk as a ValueError.
        known = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        cause = next((text for text in known if text in str(error)), _cause(error))
        kind = ConnectionError if is_transient(error) else OSError
        raise kind(f"a checkpoint was not saved: {cause}") from None
