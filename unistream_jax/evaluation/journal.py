"""Keeps each finished piece of an evaluation on disk, so that the same command resumes."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from unistream_jax.progress import tracked


def journalled(
    folder: Path | None,
    name: str,
    settings: Any,
    keys: Sequence[str],
    compute: Callable[[list[int]], Iterable[Any]],
) -> list[Any]:
    """A JSON value for each key. `compute` gets the indices that no run with these settings has."""
    known: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        file = None
        if folder is not None:
            digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
            (folder / "journal").mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(
                (folder / "journal" / f"{name}-{digest}.jsonl").open("a+b", 0)
            )
            file.seek(0)
            whole = file.read().rpartition(b"\n")  # A kill may have cut the last line short.
            file.truncate(len(whole[0] + whole[1]))
            known = dict(map(json.loads, whole[0].splitlines()))
        if todo := [index for index, key in enumerate(keys) if key not in known]:
            for index, value in zip(todo, tracked(compute(todo), name, len(todo)), strict=True):
                known[keys[index]] = value
                if file:
                    file.write(json.dumps([keys[index], value]).encode() + b"\n")
    return [known[key] for key in keys]
