"""The ways in which a command ends early, and the warnings."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """Bad input or settings. The message is one line that names the file and the cause."""


class Preempted(BaseException):
    """A scheduler asked the job to stop. Like an interrupt, it passes `except Exception`."""


class TransientError(Exception):
    """A fault outside the job, such as a bucket's outage. Starting the job again may mend it.

    It is no `OSError` or `UserError`, so nothing takes it for a bad file.
    """


class PeerLost(TransientError):
    """Another host of the job has died."""


def exit_status(error: BaseException) -> int:
    """Returns a command's exit status. Schedulers start a job again after 143 and 75."""
    statuses = {Preempted: 143, TransientError: 75, KeyboardInterrupt: 130}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 1)


def exit_message(error: BaseException) -> str | None:
    """Returns a command's last line, or None for a bug, which needs its traceback."""
    if isinstance(error, TransientError):
        return f"error: {error}; the same command again resumes"
    if isinstance(error, Preempted):
        return f"stopped by SIGTERM; {error}; the same command again resumes"
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}"
    if isinstance(error, UserError | OSError):
        return f"error: {error}"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else None


class CutOffWarning(UserWarning):
    """The model did not end a block by itself, so the session ended it."""


class UnspokenWarning(UserWarning):
    """Part of a TTS input has no spoken form, and is left out."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the '{extra}' extra ({error}); "
            f"install the project again with it, as in: pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """Returns a library's error, cut to fit in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


NO_TRANSCRIPT, NO_TIMESTAMPS = "no transcript", "no word timestamps"  # Reasons for a rejection.


class Rejected(Exception):
    """An utterance does not fit a layout. The message is the reason under which it is counted."""
