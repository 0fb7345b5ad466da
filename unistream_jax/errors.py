"""The ways in which a command ends early, and the warnings."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """Bad input or settings. The message is one line that names the file and the cause."""


class Preempted(BaseException):
    """A scheduler asked the job to stop. Like an interrupt, it passes `except Exception`."""


class PeerLost(RuntimeError):
    """Another host of the job has died."""


def exit_status(error: BaseException) -> int:
    """Schedulers start a job again after 143 and 75."""
    statuses = {Preempted: 143, PeerLost: 75, KeyboardInterrupt: 130}
    return statuses.get(type(error), 1)


class CutOffWarning(UserWarning):
    """The model did not end a block by itself, so the session ended it."""


class UnspokenWarning(UserWarning):
    """Part of a text has no spoken form."""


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
    """A library's error, cut to fit in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
