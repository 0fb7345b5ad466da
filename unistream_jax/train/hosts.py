"""Several processes as one job. With one process, every function here is the plain thing."""

import atexit
import contextlib
import itertools
import json
import os
import re
import signal
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state  # The key-value store has no public name.
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from unistream_jax.errors import PeerLost, Preempted, UserError, exit_status, first_line

T = TypeVar("T")
_SILENT_PEER_SECONDS = 60
_NETWORK_ERROR = re.compile(r"gloo|nccl|coordination|UNAVAILABLE|DEADLINE_EXCEEDED", re.IGNORECASE)
_messages = itertools.count()


@contextlib.contextmanager
def joined(coordinator: str, hosts: int, rank: int) -> Iterator[None]:
    """Makes this process one of `hosts`. It asks no cluster manager and no metadata server."""
    loopback = coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        coordinator,
        hosts,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if loopback else None,
        heartbeat_timeout_seconds=_SILENT_PEER_SECONDS,
    )
    try:
        yield
    except BaseException as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Dying now would strand the other hosts.
        failure = error
        if not isinstance(error, UserError) and _NETWORK_ERROR.search(str(error)):
            failure = PeerLost(
                f"host {rank} lost contact with another host ({first_line(error)[-160:]}); "
                "the same command again resumes from the newest checkpoint"
            )
        if isinstance(failure, PeerLost) or not _all_failed():
            # JAX would wait at exit for hosts that are themselves waiting for this one.
            atexit.register(os._exit, exit_status(failure))
        elif rank and isinstance(error, UserError | Preempted):
            raise SystemExit(exit_status(error)) from None  # The leader says it once.
        raise failure from None


def _all_failed() -> bool:
    try:
        _client().wait_at_barrier("unistream/failed", 5000)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _client() -> Any:
    return global_state.client


def split_cpu(devices_in_all: int) -> None:
    """It has no effect once JAX has started, or where the user has chosen a number."""
    if devices_in_all > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            own = max(1, devices_in_all // global_state.num_processes)
            jax.config.update("jax_num_cpu_devices", own)


def is_leader() -> bool:
    return jax.process_index() == 0


def on_leader(work: Callable[[], T]) -> T:
    """One host does the work, however long it takes. All get its JSON result, or its error."""
    if jax.process_count() == 1:
        return work()
    key = f"unistream/message/{next(_messages)}"
    if is_leader():
        try:
            result = work()
        except (UserError, OSError, Preempted) as error:
            message = {"preempted" if isinstance(error, Preempted) else "error": str(error)}
            _client().key_value_set(key, json.dumps(message))
            raise
        _client().key_value_set(key, json.dumps({"result": result}))
        return result
    reply = json.loads(_wait_for(key))
    if "result" not in reply:
        raise UserError(reply["error"]) if "error" in reply else Preempted(reply["preempted"])
    return reply["result"]


def on_each(work: Callable[[], None]) -> None:
    """Every host does its own work, however long it takes. All wait, and get the first error."""
    if jax.process_count() == 1:
        return work()
    key, outcome = f"unistream/message/{next(_messages)}", ""
    try:
        work()
    except (UserError, OSError) as error:
        outcome = str(error)
    _client().key_value_set(f"{key}/{jax.process_index()}", json.dumps(outcome))

    def collect() -> None:
        outcomes = [json.loads(_wait_for(f"{key}/{rank}")) for rank in range(jax.process_count())]
        for failure in filter(None, outcomes):
            raise UserError(failure)

    return on_leader(collect)


def _wait_for(key: str) -> str:
    while True:  # In short waits, between which Python can handle a signal.
        try:
            return _client().blocking_key_value_get(key, 1000)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


def on_all_hosts(condition: bool) -> bool:
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.array(condition)).all())


def from_leader(tree: PyTree) -> PyTree:
    """The leader's values of some small NumPy arrays, on all hosts."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def gather(tree: PyTree) -> PyTree:
    """Sharded arrays as NumPy arrays on the leader, and None on the others. All must call it."""
    if jax.process_count() == 1:
        return jax.device_get(tree)

    def whole(array: jax.Array) -> np.ndarray | None:
        gathered = multihost_utils.process_allgather(array, tiled=True)
        return gathered if is_leader() else None

    return jax.tree.map(whole, tree)
