"""Streams that share one batch. They join and leave between steps, and nothing recompiles."""

import abc
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from unistream_jax.errors import UserError

MAX_SLOTS = 4096
_WAITING_PER_SLOT = 8  # Finished streams that may wait for an earlier one's turn.
Output = TypeVar("Output")


def check_slots(slots: int) -> int:
    if not 1 <= slots <= MAX_SLOTS:
        raise UserError(f"slots must lie in 1..{MAX_SLOTS}, not {slots}")
    return slots


def slots_for(streams: int) -> int:
    """For work that is all there: a power of 2, so that few sizes ever compile."""
    return min(16, 1 << (max(streams, 1).bit_length() - 1))


class Session(abc.ABC, Generic[Output]):
    """`put` and `end` only queue input. The pool's `step` does the work, and `take` gives it out.

    Its slot is free again once it has finished, is cancelled, or is no longer referred to.
    """

    def __init__(self, pool: "Pool") -> None:
        self._pool, self._output = pool, deque[Output]()
        self._ended = self.finished = False
        self.cut_offs = 0
        self.slot = pool.admit(self)

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether the next step has work to do for it."""

    @abc.abstractmethod
    def end(self) -> None: ...

    def take(self) -> list[Output]:
        return [self._output.popleft() for _ in range(len(self._output))]

    def cancel(self) -> None:
        self._ended = self.finished = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _require_open(self) -> None:
        if self._ended:
            raise UserError("this session is closed; start another")

    def _run(self) -> Iterator[Output]:
        """Steps the pool for as long as this session has work."""
        while self._output or (self.ready and self._pool.step()):
            if self._output:
                yield self._output.popleft()


S = TypeVar("S", bound=Session)


@dataclass
class Served(Generic[Output]):
    output: list[Output] = field(default_factory=list)
    cut_offs: int = 0
    error: UserError | None = None
    done: bool = False


Request = tuple[Callable[[], Any], Iterable[tuple[Any, ...]]]  # A start, and arguments for `put`.


class Pool(abc.ABC, Generic[S]):
    """Use a pool and its sessions from one thread at a time."""

    def __init__(self, slots: int) -> None:
        self.slots = check_slots(slots)
        self._members: weakref.WeakValueDictionary[int, S] = weakref.WeakValueDictionary()

    @property
    def sessions(self) -> list[S]:
        return [session for session in self._members.values() if not session.finished]

    @property
    def free_slots(self) -> int:
        return self.slots - len(self.sessions)

    def admit(self, session: S) -> int:
        taken = {other.slot for other in self.sessions}
        for slot in (slot for slot in range(self.slots) if slot not in taken):
            self._members[slot] = session
            return slot
        raise UserError(f"all {self.slots} slots are in use; end a session or make a larger pool")

    def step(self) -> bool:
        """Advances every session that is ready, together. False if none was."""
        if ready := [session for session in self.sessions if session.ready]:
            self._advance(ready)
        return bool(ready)

    @abc.abstractmethod
    def _advance(self, sessions: list[S]) -> None: ...

    def serve(self, requests: Iterable[Request]) -> Iterator[Served]:
        """Runs each request to its end, as many at once as fit. Results keep their order."""
        waiting, results = iter(requests), deque[Served]()
        running: list[tuple[Any, Iterator[tuple[Any, ...]], Served]] = []
        while True:
            while self.free_slots and len(results) < _WAITING_PER_SLOT * self.slots:
                if (request := next(waiting, None)) is None:
                    break
                results.append(result := Served[Any]())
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
            self.step()
            for session, _, result in running:
                result.output += session.take()
                result.cut_offs, result.done = session.cut_offs, session.finished
            running = [each for each in running if not each[2].done]
            while results and results[0].done:
                yield results.popleft()


def _supply(session: Any, pieces: Iterator[tuple[Any, ...]], result: Served) -> None:
    """Reads no further ahead than the next step needs."""
    try:
        while not (session.ready or session.finished):
            piece = next(pieces, None)
            session.end() if piece is None else session.put(*piece)
    except UserError as error:
        result.error = error
        session.cancel()
