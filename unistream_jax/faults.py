"""Tells a transient fault from a lasting one by its type or status code, and retries it."""

import errno
import sys
from collections.abc import Callable, Iterator

import tenacity

from unistream_jax.errors import TransientError, UserError, first_line

# A count and no deadline, so that hosts that retry together also give up together.
ATTEMPTS = 8
FIRST_WAIT_SECONDS = 0.5  # At most. It doubles with each attempt.
_TRANSIENT_STATUSES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")
# What network file systems and mounted buckets answer during an outage.
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTUNREACH, errno.ENETUNREACH)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and those that libraries wrapped in it."""
    while error is not None:
        yield error
        error = error.__cause__


def status_code(error: BaseException) -> str:
    """Returns the code of an error from XLA or TensorStore, such as "DATA_LOSS", or ""."""
    if type(error) is ValueError:  # TensorStore has this one type, and puts the code first.
        code = str(error).partition(":")[0]
        return code if code.isupper() else ""
    return getattr(error, "error_code_string", "")


def is_transient(error: BaseException) -> bool:
    """Tells whether another attempt may succeed. A `TransientError` has had all of its attempts."""
    final = isinstance(error, TransientError | UserError)
    return not final and any(map(_is_transient, causes(error)))


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return not isinstance(error, BrokenPipeError)
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return True
    if gcsfs := sys.modules.get("gcsfs.retry"):  # Without it, none of its errors exist.
        from google.auth.exceptions import TransportError

        if gcsfs.is_retriable(error) or isinstance(error, TransportError):
            return True
    return status_code(error) in _TRANSIENT_STATUSES


def retried[T](work: Callable[[], T], subject: object) -> T:
    """Repeats `work` with backoff while it fails transiently. `subject` starts the message."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_random_exponential(FIRST_WAIT_SECONDS),
    )
    try:
        return retrying(work)
    except tenacity.RetryError as error:
        cause = first_line(error.last_attempt.exception() or error)[:300]
        raise TransientError(f"{subject}: failed {ATTEMPTS} times ({cause})") from None


def reportable(error: BaseException) -> BaseException:
    """A transient fault that nothing could retry becomes a `TransientError`."""
    return TransientError(first_line(error)[:300]) if is_transient(error) else error
