"""SIGTERM: the notice that a scheduler gives before it kills a job."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree


@contextlib.contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python allows no handler.
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


class StopVote:
    """Lets all hosts stop after the same step, when any one of them was asked to."""

    def __init__(self, mesh: Mesh) -> None:
        self.asked = False
        self._ballots = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._any = jax.jit(jnp.any, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def ask(self) -> None:
        self.asked = True

    def cast(self) -> jax.Array | None:
        """Call it before a step is sent, so that the devices count the vote first."""
        if jax.process_count() == 1:
            return None
        own = np.full(len(self._ballots.addressable_devices), self.asked)
        return self._any(jax.make_array_from_process_local_data(self._ballots, own))

    def carried(self, vote: jax.Array | None, step_before: PyTree) -> bool:
        """Call it after the step is sent. The devices have that step to do while the host waits.

        Without the wait, the host would run many steps ahead, and a stop would come too late.
        """
        jax.block_until_ready(step_before)
        return self.asked if vote is None else bool(vote)
