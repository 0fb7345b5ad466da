"""Continuous batching: sessions take slots in a pool, and one step serves them all."""

import abc
import contextlib
import signal
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self

import jax

from unistream_jax.compilation import compilation_cache
from unistream_jax.errors import CutOffWarning, UserError
from unistream_jax.serving.arguments import whole_number

# Those whose handlers raise in practice: interrupts, requests to stop, and timeouts.
_SIGNALS = (
    *(signal.SIGINT, signal.SIGALRM, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGVTALRM, signal.SIGPROF),
)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers run when the block has ended, and not within it."""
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


MAX_SLOTS = 4096
_WAITING_PER_SLOT = 8  # Finished streams that may wait for an earlier one's turn.


def check_slots(slots: int) -> int:
    if not 1 <= (slots := whole_number(slots, "slots")) <= MAX_SLOTS:
        raise UserError(f"slots must lie in 1..{MAX_SLOTS}, not {slots}")
    return slots


def slots_for(streams: int) -> int:
    """For work that is all there: a power of 2, so that few sizes ever compile."""
    return min(16, 1 << (max(streams, 1).bit_length() - 1))


class Session[Output](abc.ABC):
    """`put` and `end` only queue input. The pool's `step` does the work, and `take` gives it out.

    Its slot is free again once it has finished, is cancelled, has left its `with` block, or is no
    longer referred to.
    """

    def __init__(self, pool: "Pool") -> None:
        self._pool, self._output = pool, list[Output]()
        self._ended = self.finished = self.left = False
        self.fed = 0  # The samples or characters that it has accepted.
        self.cut_offs = self.slot = 0
        self._cut_off_message = ""
        pool.admit(self)

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether the next step has work to do for it."""

    @abc.abstractmethod
    def _end(self) -> None: ...

    def end(self) -> None:
        with self._pool.lock():
            if not self._ended:
                self._end()

    def take(self) -> list[Output]:
        if self.left:
            self._catch_up()
        # Python handles signals and changes threads at calls, so none may follow the removal.
        taken, self._output[:] = self._output[:], []
        return taken

    def cancel(self) -> None:
        """Gives up whatever has not been made yet."""
        with self._pool.lock():
            self._ended = self.finished = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Ends the input. The rest is made when it is asked for, or when the slot is needed."""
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
        """The warning waits for the end of the step, since a filter may make it an exception."""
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
    """Makes a session's output as it is read. Unlike a generator, it goes on after an exception."""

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
    output: list[Output] = field(default_factory=list)
    cut_offs: int = 0
    error: UserError | None = None
    done: bool = False


Request = tuple[Callable[[], Any], Iterable[tuple[Any, ...]]]  # A start, and arguments for `put`.


class Pool[S: Session](abc.ABC):
    """Any thread may use it. A step runs on the thread that needs it, and serves all sessions."""

    def __init__(self, slots: int) -> None:
        self.slots, self.lock = check_slots(slots), StepLock()
        self._members: list[Callable[[], S | None]] = [lambda: None] * self.slots
        self._undelivered: tuple[Any, Callable[[Any], None]] | None = None

    @property
    def sessions(self) -> list[S]:
        return [
            session for member in self._members if (session := member()) and not session.finished
        ]

    @property
    def free_slots(self) -> int:
        return self.slots - sum(not session.left for session in self.sessions)

    def admit(self, session: S) -> None:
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
        """Advances every session that is ready, together. False if none was."""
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
        """Sessions change only after a compiled call has succeeded, so a failed one can rerun."""

    def _deliver(self, results: Any, share_out: Callable[[Any], None]) -> None:
        """The state has moved on, so if the wait for `results` fails, the next step resumes it."""
        self._undelivered = results, share_out
        on_host = jax.device_get(results)
        self._undelivered = None
        share_out(on_host)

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


@dataclass(frozen=True)
class RecognizedWord:
    """Times are seconds into the stream.

    The model places a word's end only within a block of frames, so `start` and `end` are
    estimates. `emitted` is exact: how much audio the model had read when it wrote the word.
    """

    text: str
    start: float
    end: float
    emitted: float
    confidence: float
