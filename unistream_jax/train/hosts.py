"""Joins a job's hosts, shares work among them, and ends them all when any of them fails."""

import atexit
import contextlib
import itertools
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import jax
import numpy as np
from jax._src import cloud_tpu_init  # Whether this machine has TPUs has no public name.
from jax._src.distributed import global_state  # The store and the rank have no public name.
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from unistream_jax.errors import (
    PeerLost,
    Preempted,
    TransientError,
    UserError,
    exit_message,
    exit_status,
    first_line,
)
from unistream_jax.faults import is_transient, reportable, status_code

# Other hosts raise the first of these that fits.
_SHARED_ERRORS = (Preempted, TransientError, UserError, ConnectionError, OSError)
_counters = defaultdict[str, Iterator[int]](itertools.count)
_leaving = threading.Event()  # Once it is set, no thread waits for the other hosts.
_JOIN_SECONDS = 1800  # A new machine may have to start, and then pull the image.
_SILENT_PEER_SECONDS = 60
_GRACE_SECONDS, _ROLL_CALL_SECONDS = 5, 15
_FAILURE, _PREEMPTION_NOTICE = "unistream/failure", "RECEIVED_PREEMPTION_NOTICE"
# The codes with which NCCL, Gloo and TPUs report a collective that the network broke.
_COLLECTIVE_STATUSES = ("INTERNAL", "UNKNOWN", "CANCELLED")


def _client() -> Any:
    """Returns JAX's connection to the job's key-value store."""
    if global_state.client is None:
        raise UserError(
            f"this process is one of {jax.process_count()} hosts that have not been joined; "
            "use `unistream train`, or call jax.distributed.initialize() first"
        )
    return global_state.client


def split_cpu(devices_in_all: int) -> None:
    """Simulates CPU devices, unless JAX has started or the user has chosen a number."""
    if devices_in_all > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            own = max(1, devices_in_all // global_state.num_processes)
            jax.config.update("jax_num_cpu_devices", own)


def is_leader() -> bool:
    return jax.process_index() == 0


def on_leader[T](work: Callable[[], T], channel: str = "main") -> T:
    """One host does the work, however long it takes. All get its JSON result, or its error.

    All hosts make the same calls in the same order, so each thread needs a `channel` of its own.
    """
    if jax.process_count() == 1:
        return work()
    key = _next_key(channel)
    return _share(key, work) if is_leader() else _receive(_wait_for(key))


def on_each[T](work: Callable[[], T], channel: str = "main") -> list[T]:
    """Every host does its own work. All wait, and get all JSON results or the first error."""
    if jax.process_count() == 1:
        return [work()]
    key = _next_key(channel)
    with contextlib.suppress(*_SHARED_ERRORS):
        _share(f"{key}/{jax.process_index()}", work)

    def collect() -> list[T]:
        messages = [_wait_for(f"{key}/{rank}") for rank in range(jax.process_count())]
        return list(map(_receive, messages))

    return on_leader(collect, channel)


def _next_key(channel: str) -> str:
    return f"unistream/{channel}/{next(_counters[channel])}"


def _share[T](key: str, work: Callable[[], T]) -> T:
    store = _client()
    try:
        result = work()
    except _SHARED_ERRORS as error:
        failure = ConnectionError(first_line(error)) if is_transient(error) else error
        kind = [isinstance(failure, kind) for kind in _SHARED_ERRORS].index(True)
        store.key_value_set(key, json.dumps({"kind": kind, "error": str(failure)}))
        raise
    store.key_value_set(key, json.dumps({"result": result}))
    return result


def _receive(message: str) -> Any:
    fields = json.loads(message)
    if "error" in fields:
        raise _SHARED_ERRORS[fields["kind"]](fields["error"])
    return fields["result"]


def _wait_for(key: str) -> str:
    while not _leaving.is_set():  # In short waits, between which Python can handle a signal.
        if (message := _poll(key, 1000)) is not None:
            return message
    raise PeerLost("the job has ended")


def _poll(key: str, milliseconds: int) -> str | None:
    """Returns the value of `key`, or None if no host sets it in that time."""
    try:
        return _client().blocking_key_value_get(key, milliseconds)
    except jax.errors.JaxRuntimeError as error:
        if status_code(error) != "DEADLINE_EXCEEDED":
            raise
    return None


def reached_stop(asked: bool) -> bool:
    """Whether to stop after this step: the same on all hosts, once any of them was asked to.

    Every host calls this at every step. JAX's preemption service agrees on the step. Its SIGTERM
    handler would keep a job from stopping outside a training loop, so the notice is posted here.
    """
    if jax.process_count() == 1:
        return asked
    if asked:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # It may have been posted already.
            _client().key_value_set(_PREEMPTION_NOTICE, datetime.now(UTC).isoformat())
    return multihost_utils.reached_preemption_sync_point(next(_counters["steps"]))


def on_all_hosts(condition: bool) -> bool:
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.array(condition)).all())


def from_leader(tree: PyTree) -> PyTree:
    """Broadcasts the leader's values of some small NumPy arrays to all hosts."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def gather(tree: PyTree) -> PyTree:
    """Returns NumPy arrays on the leader, and None on the other hosts. All must call it."""
    if jax.process_count() == 1:
        return jax.device_get(tree)

    def whole(array: jax.Array) -> np.ndarray | None:
        gathered = multihost_utils.process_allgather(array, tiled=True)
        return gathered if is_leader() else None

    return jax.tree.map(whole, tree)


def has_tpus() -> bool:
    """Tells from the PCI bus, without starting a back end or asking a server."""
    return cloud_tpu_init.running_in_cloud_tpu_vm


@contextlib.contextmanager
def joined(**settings: Any) -> Iterator[None]:
    """Makes this process one of a job's hosts. `settings` go to `jax.distributed.initialize`."""
    try:
        jax.distributed.initialize(
            **settings,
            initialization_timeout=_JOIN_SECONDS,
            heartbeat_timeout_seconds=_SILENT_PEER_SECONDS,
        )
    except (jax.errors.JaxRuntimeError, OSError) as error:
        raise PeerLost(f"the hosts did not join ({first_line(error)[:200]})") from None
    except ValueError as error:  # JAX found no such cluster.
        raise UserError(
            f"the other hosts were not found ({first_line(error)}); name them with the "
            "UNISTREAM_* variables, or set UNISTREAM_HOSTS=1"
        ) from None
    rank = global_state.process_id  # `jax.process_index` would start the back end.
    watcher = threading.Thread(target=_watch, args=(rank,), daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Dying now would strand the other hosts.
        _leaving.set()
        watcher.join()
        raise _leave(rank, error) from None
    _leaving.set()
    watcher.join()


def _leave(rank: int, error: BaseException) -> BaseException:
    """Tells the other hosts, and returns what this one is to raise."""
    failure = reportable(error)
    summary = f"host {rank} failed ({first_line(error)[:300]})"
    from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    if from_xla and status_code(error) in _COLLECTIVE_STATUSES and global_state.num_processes > 1:
        failure = TransientError(summary)
    said = exit_message(failure) or f"error: {summary}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host may have been first.
        _client().key_value_set(_FAILURE, json.dumps([exit_status(failure), said]))
    if not _all_answer():
        if exit_message(error) is None:
            cause = first_line(error)[-160:]
            failure = PeerLost(f"host {rank} lost contact with another host ({cause})")
        atexit.register(os._exit, exit_status(failure))  # JAX would wait for the dead host.
    elif rank and exit_message(failure) and not isinstance(failure, TransientError):
        return SystemExit(exit_status(failure))  # The leader says it once.
    return failure


def _all_answer() -> bool:
    """Every host that is alive answers: from `_leave`, or else from `_watch`."""
    try:
        _client().wait_at_barrier("unistream/roll-call", 1000 * _ROLL_CALL_SECONDS)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _watch(rank: int) -> None:
    """Ends this process once another host has failed, even from inside a collective."""
    notice = None
    while notice is None and not _leaving.is_set():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX itself minds a lost leader.
            notice = _poll(_FAILURE, 100)
        _leaving.wait(1)
    if notice is None or _leaving.wait(_GRACE_SECONDS):  # It may fail in the same way.
        return
    status, message = json.loads(notice)
    if rank == 0 or status == exit_status(TransientError()):
        print(message, file=sys.stderr, flush=True)
    try:
        if _all_answer():
            _client().shutdown()  # Together, or the first host's exit would abort the others.
    finally:
        os._exit(status)
