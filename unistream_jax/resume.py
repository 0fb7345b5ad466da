"""Stores the finished pieces of a long job, so that running the job again skips them.

A result is stored under a fingerprint of its inputs, so a piece whose inputs changed is redone.
"""

import abc
import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unistream_jax.folders import write_whole
from unistream_jax.progress import tracked


def digest(value: Any, digits: int = 12) -> str:
    """Returns the fingerprint of a JSON value, in hexadecimal digits."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:digits]


class ResultStore(abc.ABC):
    """The results of a job's finished pieces, as JSON values under the pieces' keys."""

    @abc.abstractmethod
    def __getitem__(self, key: str) -> Any:
        """Raises `KeyError` if the result is missing, or if a kill or a crash damaged it."""

    @abc.abstractmethod
    def __setitem__(self, key: str, result: Any) -> None:
        """Stores a result, which marks its piece as finished."""

    def is_finished(self, key: str, is_valid: Callable[[Any], bool] = lambda _: True) -> bool:
        """Returns whether a piece can be skipped. `is_valid` checks what its result refers to."""
        try:
            result = self[key]
        except KeyError:
            return False
        return is_valid(result)


class ResultFiles(ResultStore):
    """Stores each result in a file `<key>.done`. It suits many hosts at once, and buckets."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getitem__(self, key: str) -> Any:
        try:
            return json.loads((self.folder / f"{key}.done").read_bytes())
        except (FileNotFoundError, ValueError):
            raise KeyError(key) from None

    def __setitem__(self, key: str, result: Any) -> None:
        write_whole(self.folder / f"{key}.done", json.dumps(result).encode())


class Journal(ResultStore):
    """Stores the results as lines of one local file. It suits one process with many small pieces.

    Args:
        folder: The file goes in its subfolder `journal`. With None, nothing is stored on disk.
        name: The job's name, which is also shown with its progress.
        settings: A JSON value. Only runs with equal settings share their results.
        inputs: A fingerprint of the model and the data, which those runs must share too.
    """

    def __init__(
        self, folder: Path | None, name: str, settings: Any = None, inputs: str = ""
    ) -> None:
        self.name, self._results = name, dict[str, Any]()
        file = f"{name}-{digest(settings)}{inputs and '-'}{inputs}.jsonl"
        self._path = path = folder and folder / "journal" / file
        content = path.read_bytes() if path and path.exists() else b""
        self._line_start = b"\n" if content else b""  # Ends a line that a kill cut short.
        for line in content.splitlines():
            with contextlib.suppress(ValueError, TypeError):
                key, result = json.loads(line.decode())
                self._results[key] = result

    def __getitem__(self, key: str) -> Any:
        return self._results[key]

    def __setitem__(self, key: str, result: Any) -> None:
        self._results[key] = result
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", 0) as file:
                file.write(self._line_start + json.dumps([key, result]).encode() + b"\n")
            self._line_start = b""

    def complete(
        self,
        keys: Sequence[str],
        compute: Callable[[list[int]], Iterable[Any]],
        is_valid: Callable[[int, Any], bool] = lambda index, result: True,
    ) -> list[Any]:
        """Returns a result for each key. `compute` yields those of the unfinished indices."""
        todo = [n for n, key in enumerate(keys) if not self.is_finished(key, partial(is_valid, n))]
        if todo:
            results = tracked(compute(todo), self.name, len(todo), "items")
            for n, result in zip(todo, results, strict=True):
                self[keys[n]] = result
        return [self[key] for key in keys]
