"""Lets threads decode in processes of their own.

PyAV takes the interpreter's lock several times for each packet, so threads alone wait on each
other. `multiprocessing` will not do: it either forks JAX's threads, or runs a user's script again.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from unistream_jax.errors import TransientError, UserError

START_SECONDS = 1.0  # A shorter job would end before its workers had started.
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # By default glibc returns each large array to the system, and faults the next one in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class DecoderProcesses:
    """Each calling thread gets a process, which ends with `close`, or with this process."""

    def __init__(self) -> None:
        self._own, self._first_call = threading.local(), 0.0
        self._processes: list[subprocess.Popen[bytes]] = []

    def call[T](self, function: Callable[..., T], audio: object, *rest: Any) -> T:
        """Calls `function(audio, *rest)` in this thread's process.

        A crash is blamed on `audio`. Any other death is not, so that no intact file is skipped.
        """
        self._first_call = self._first_call or time.monotonic()
        if time.monotonic() - self._first_call < START_SECONDS:
            return function(audio, *rest)
        if not hasattr(self._own, "process"):
            self._own.process = self._start()
        process = self._own.process
        try:
            pickle.dump((function, (audio, *rest)), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            del self._own.process
            if -(status := process.wait()) in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE):
                raise UserError(f"{audio}: made the decoder crash") from None
            raise TransientError(f"{audio}: its decoder ended with status {status}") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        """Ends the processes."""
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        environment = _ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        # In a group of its own, it gets no Ctrl-C from the terminal.
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, process_group=0
        )
        self._processes.append(process)
        return process


def _serve() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Its parent was killed, and it ends quietly.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not end up among the replies.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply: tuple[Any, Exception | None] = function(*arguments), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = None, error
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
