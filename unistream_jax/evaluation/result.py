"""What an evaluation gives: figures with intervals, every utterance's result, and its audio."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unistream_jax.audio.timebase import Samples
from unistream_jax.data.utterance import Word
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.folders import has_signature, read_json

FORMAT, VERSION = "unistream result", 1
RESULT, REPORT = "result.json", "report.html"


class Clip(NamedTuple):
    name: str
    samples: Samples
    words: Sequence[Word] = ()


class Result(Mapping[str, Any]):
    """A mapping of JSON values. `clips(n)` gives item `n`'s audio, for a report."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        items: list[dict[str, Any]],
        more: Mapping[str, Any],
        clips: Callable[[int], list[Clip]] = lambda _: [],
    ) -> None:
        self.clips, scores = clips, metrics.scores(items, settings.get("protocol"))
        intervals = metrics.estimates([{**settings, "items": items}])
        self._fields = {
            **settings,
            "utterances": len(items),
            **scores,
            **more,
            "resampled": metrics.units(items)[0],
            "intervals": {
                name: [round(x.low, 3), round(x.high, 3)] for name, x in intervals.items()
            },
            "items": items,
        }

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return "\n".join(f"{name:<26}{value}" for name, value in self.rows())

    def rows(self) -> list[tuple[str, str]]:
        """The figures, as text."""
        rows = []
        for name, value in self.items():
            if name in self["intervals"]:
                rows.append((name, str(metrics.Estimate(value, *self["intervals"][name]))))
            elif name in ("rounds", "layers"):
                rows += [(f"{name[:-1]} {n}", _text(row)) for n, row in enumerate(value, start=1)]
            elif name not in ("items", "intervals", "curves") and value != {}:
                rows.append((name, _text(value)))
        return rows

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **self})


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_text(part)}" for name, part in value.items())
    return "none" if value is None else str(value)


def is_result(path: Path) -> bool:
    return has_signature(path, json.dumps(FORMAT).encode())


def read_result(path: Path) -> dict[str, Any]:
    """A folder written by `eval --out`, or a file of what `eval --json` printed."""
    path = path / RESULT if path.is_dir() else path
    fields = read_json(path)
    items = fields.get("items")
    if fields.get("format") != FORMAT or not (items and all("id" in item for item in items)):
        raise UserError(f"{path}: is no result of `unistream eval`")
    if fields.get("version") != VERSION:
        raise UserError(
            f"{path}: format version {fields.get('version')}; this release reads {VERSION}"
        )
    return fields
