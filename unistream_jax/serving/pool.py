"""Continuous batching: sessions take slots in a pool, and one step serves them all."""

import abc
import contextlib
import functools
import signal
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from unistream_jax.compilation import compilation_cache
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.layers.attention import KVCache
from unistream_jax.serving.arguments import whole_number

MAX_SLOTS = 4096
_WAITING_PER_SLOT = 8  # So many finished streams may wait for an earlier one's result.
# These signals' handlers raise in practice: interrupts, requests to stop, and timeouts.
_SIGNALS = (
    *(signal.SIGINT, signal.SIGALRM, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGVTALRM, signal.SIGPROF),
)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Defers Python's signal handlers until the block has ended."""
    if threading.current_thread() is not threading.main_thread():  # Only that one runs them.
        yield
        return
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    arrived, deferring = dict[int, FrameType | None](), True

    def note(number: int, frame: FrameType | None) -> None:
        if deferring:
            arrived[number] = frame
        else:  # A handler raised while the others were put back.
            handlers[number](number, frame)

    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                handlers[int(number)] = handler
                signal.signal(number, note)
        yield
    finally:
        try:
            for each, handler in handlers.items():
                signal.signal(each, handler)
        finally:
            deferring = False
        for each, frame in arrived.items():
            handlers[each](each, frame)


class StepLock:
    """A reentrant lock under which signals wait.

    It goes to a waiting thread before its last holder, so a long input starves no other stream.
    """

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._holder: int | None = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if self._holder == threading.get_ident():
            yield
            return
        with signals_deferred():
            with self._turnstile:
                self._lock.acquire()
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = None
                self._lock.release()


def check_slots(slots: int) -> int:
    if not 1 <= (slots := whole_number(slots, "slots")) <= MAX_SLOTS:
        raise UserError(f"slots must lie in 1..{MAX_SLOTS}, not {slots}")
    return slots


def slots_for(streams: int) -> int:
    """Returns a batch size for offline work: a power of 2, so that few sizes ever compile."""
    return min(16, 1 << (max(streams, 1).bit_length() - 1))


class Session[Output](abc.ABC):
    """One stream in a pool.

    `put` and `end` only queue input. The pool's `step` does the work, and `take` returns it.
    Its slot is free again once it has finished, is cancelled, has left its `with` block, or is no
    longer referred to.

    Attributes:
        fed: The number of samples or characters that it has accepted.
        finished: Whether all its output has been generated.
        cut_offs: How often a length limit has stopped the model.
    """

    def __init__(self, pool: "Pool") -> None:
        self._pool, self._output = pool, list[Output]()
        self._ended = self.finished = self.left = False
        self.fed = self.cut_offs = self.slot = 0
        self._cut_off_message = ""
        pool.admit(self)

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether the next step has work to do for it."""

    @abc.abstractmethod
    def _end(self) -> None: ...

    def end(self) -> None:
        """Marks the end of the input."""
        with self._pool.lock():
            if not self._ended:
                self._end()

    def take(self) -> list[Output]:
        """Removes and returns the output that is ready."""
        if self.left:
            self._catch_up()
        # Python handles signals and changes threads at calls, so none may follow the removal.
        taken, self._output[:] = self._output[:], []
        return taken

    def cancel(self) -> None:
        """Frees the slot, and generates nothing more."""
        with self._pool.lock():
            self._ended = self.finished = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Ends the input. The rest is generated when it is read or when the slot is needed."""
        with self._pool.lock():
            try:
                self.end()
            except UserError:
                self.end()  # The refused word is gone now.
                if error is None:
                    raise
            finally:
                self.left = self._ended

    def warn_of_cut_off(self) -> None:
        if message := self._cut_off_message:
            self._cut_off_message = ""
            warnings.warn(message, CutOffWarning, stacklevel=2)

    def _note_cut_off(self, message: str) -> None:
        """Keeps the warning for the end of the step, since a filter may make it an exception."""
        self.cut_offs += 1
        if self.cut_offs == 1:
            self._cut_off_message = message

    def _require_open(self) -> None:
        if self._ended:
            raise UserError("this session is closed; start another")

    def _step(self) -> bool:
        with self._pool.lock():
            return self.ready and self._pool.step()

    def _catch_up(self) -> None:
        while self._step():
            pass


class Results[Output](Iterator[Output]):
    """Computes a session's output as it is read. Unlike a generator, it survives an exception."""

    def __init__(self, session: Session[Output]) -> None:
        self._session = session

    def __next__(self) -> Output:
        output, has_work = self._session._output, True
        while True:
            taken, output[:1] = output[:1], []  # As in `Session.take`, no call follows.
            if taken:
                return taken[0]
            if not has_work:
                raise StopIteration
            has_work = self._session._step()


@dataclass
class StreamResult[Output]:
    """The outcome of one stream in a batch.

    Attributes:
        output: Its words, or its chunks of audio.
        cut_offs: How often a length limit stopped the model.
        error: Why its input was refused, if it was.
        done: Whether the stream has ended.
    """

    output: list[Output] = field(default_factory=list)
    cut_offs: int = 0
    error: UserError | None = None
    done: bool = False


Request = tuple[Callable[[], Any], Iterable[tuple[Any, ...]]]  # A start, and arguments for `put`.


class Pool[S: Session](abc.ABC):
    """A fixed number of slots, whose sessions advance as one batch.

    Any thread may use it. A step runs on the thread that needs it, and serves all sessions.
    """

    def __init__(self, slots: int) -> None:
        self.slots, self.lock = check_slots(slots), StepLock()
        self._members: list[Callable[[], S | None]] = [lambda: None] * self.slots
        self._undelivered: tuple[Any, Callable[[Any], None]] | None = None

    @property
    def sessions(self) -> list[S]:
        """The sessions that hold a slot."""
        return [
            session for member in self._members if (session := member()) and not session.finished
        ]

    @property
    def free_slots(self) -> int:
        """The number of sessions that may still start."""
        return self.slots - sum(not session.left for session in self.sessions)

    def admit(self, session: S) -> None:
        """Gives a new session a slot."""
        while True:
            with self.lock():
                taken = {other.slot for other in self.sessions}
                for slot in (slot for slot in range(self.slots) if slot not in taken):
                    session.slot, self._members[slot] = slot, weakref.ref(session)
                    return
                if not self.free_slots:
                    raise UserError(
                        f"all {self.slots} slots are in use; end a session or make a larger pool"
                    )
                self.step()  # Until one that has left its `with` block has finished.

    def step(self) -> bool:
        """Advances every session that is ready, together, and returns whether any was."""
        with self.lock():
            ready = [session for session in self.sessions if session.ready]
            if self._undelivered:
                self._deliver(*self._undelivered)
            elif ready:
                with compilation_cache():
                    self._advance(ready)
            for session in ready:
                session.warn_of_cut_off()
        return bool(ready)

    @abc.abstractmethod
    def _advance(self, sessions: list[S]) -> None:
        """Runs a step. Sessions change only once a jitted call succeeds, so it can run again."""

    def _deliver(self, results: Any, distribute: Callable[[Any], None]) -> None:
        """Fetches `results` for the sessions. If that fails, the next step tries again."""
        self._undelivered = results, distribute
        on_host = jax.device_get(results)
        self._undelivered = None
        distribute(on_host)

    def serve(self, requests: Iterable[Request]) -> Iterator[StreamResult]:
        """Runs each request to its end, as many at once as fit. Results keep their order."""
        waiting, results = iter(requests), deque[StreamResult]()
        running: list[tuple[Any, Iterator[tuple[Any, ...]], StreamResult]] = []
        while True:
            while self.free_slots and len(results) < _WAITING_PER_SLOT * self.slots:
                if (request := next(waiting, None)) is None:
                    break
                results.append(result := StreamResult[Any]())
                try:
                    with compilation_cache():
                        running.append((request[0](), iter(request[1]), result))
                except UserError as error:
                    result.error, result.done = error, True
            if not results:
                if not self.free_slots:
                    raise UserError("other sessions hold all of this pool's slots")
                return
            for each in running:
                _supply(*each)
            with self.lock():
                self.step()
                for session, _, result in running:
                    result.output += session.take()
                    result.cut_offs, result.done = session.cut_offs, session.finished
            running = [each for each in running if not each[2].done]
            while results and results[0].done:
                yield results.popleft()


def _supply(session: Any, pieces: Iterator[tuple[Any, ...]], result: StreamResult) -> None:
    """Reads no further ahead than the next step needs."""
    try:
        while not (session.ready or session.finished):
            piece = next(pieces, None)
            session.end() if piece is None else session.put(*piece)
    except UserError as error:
        result.error = error
        session.cancel()


@functools.partial(jax.jit, donate_argnums=0)
def with_cache_row(cache: KVCache, own: KVCache, row: Int[Array, ""]) -> KVCache:
    """Replaces a row with the one row of `own`, which may be shorter if it has not wrapped."""
    missing = cache.stored.shape[1] - own.stored.shape[1]

    def put(whole: Array, part: Array) -> Array:
        padded = jnp.pad(part, [(0, 0)] * 3 + [(0, missing), (0, 0)])
        return jax.lax.dynamic_update_slice_in_dim(whole, padded, row, axis=1)

    return KVCache(
        put(cache.keys, own.keys),
        put(cache.values, own.values),
        cache.stored.at[row].set(jnp.pad(own.stored[0], (0, missing), constant_values=-1)),
        cache.length.at[row].set(own.length[0]),
        cache.prefix.at[row].set(own.prefix[0]),
    )


@functools.partial(jax.jit, donate_argnums=0)
def with_slot(state: PyTree, own: PyTree | None, slot: Int[Array, ""]) -> PyTree:
    """Replaces a slot's state with that of a batch of one, or clears it if `own` is None."""
    if own is None:
        return jax.tree.map(lambda whole: whole.at[slot].set(0), state)
    return jax.tree.map(lambda whole, part: whole.at[slot].set(part[0]), state, own)


def in_slots(inputs: Mapping[int, PyTree], slots: int) -> PyTree:
    """Returns some streams' inputs as one batch on the host. The other slots get zeros."""

    def batch(*rows: np.ndarray) -> np.ndarray:
        whole = np.zeros((slots, *rows[0].shape), rows[0].dtype)
        whole[[*inputs]] = rows
        return whole

    return jax.tree.map(batch, *inputs.values())


def where_active(active: Bool[Array, " slots"], new: PyTree, old: PyTree) -> PyTree:
    """Returns the new state for active slots, and the old state for idle ones."""
    if len(active) == 1:  # A step of one stream runs only when that stream is active.
        return new
    return jax.tree.map(
        lambda a, b: jnp.where(active.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old
    )
