"""Asynchronous Orbax checkpoints of the state and the position in the data."""

from pathlib import Path

import orbax.checkpoint as ocp

from unistream_jax.errors import UserError, first_line
from unistream_jax.train.state import TrainState

VERSION = 1


class Checkpoints:
    """Keeps the newest two. Call `close` to wait for the last write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, state: TrainState, next_batch: int) -> None:
        position = ocp.args.JsonSave({"version": VERSION, "next_batch": next_batch})
        items = ocp.args.Composite(state=ocp.args.StandardSave(state), position=position)
        self._manager.save(int(state.step), args=items, force=True)

    def restore(self, abstract_state: TrainState) -> tuple[TrainState, int] | None:
        """The newest state, sharded as `abstract_state` says, and the index of its next batch."""
        step = self._manager.latest_step()
        if step is None:
            return None
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(abstract_state), position=ocp.args.JsonRestore()
        )
        path = self._folder / str(step)
        try:
            restored = self._manager.restore(step, args=items)
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged folder.
            raise UserError(
                f"{path}: cannot be restored ({first_line(error)[:200]}); "
                "remove it to resume from the checkpoint before"
            ) from None
        if (version := restored["position"]["version"]) != VERSION:
            raise UserError(f"{path}: format version {version}; this release reads {VERSION}")
        return restored["state"], restored["position"]["next_batch"]

    def close(self) -> None:
        self._manager.close()
