"""An evaluation's result: its metrics with their intervals, and every utterance's scores."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unistream_jax.audio.timebase import Samples
from unistream_jax.data.utterance import Word
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.protocols import EDITS
from unistream_jax.folders import has_signature, read_json
from unistream_jax.pages.text import text_table

FORMAT, VERSION = "unistream result", 1
RESULT, REPORT = "result.json", "report.html"
_UNITS = {
    r"(\w+_)?[wc]er|\w+_percent": "%",
    r"\w+_seconds": "s",
    r"\w+_ms": "ms",
    r"\w*similarity": "cosine",
    "utmos|pesq": "MOS",
    "stoi|voicing_f1|acceptance_by_head": "0 to 1",
    "real_time_factor": "s per s of audio",
    "|".join(("words", *EDITS)): "words",
    "words_per_second": "words/s",
    "tokens_per_pass": "tokens",
    "code_perplexity": "codes",
    "utterances|recordings|missing|run_on|cut_off|empty_references|unscored|left_out": "utterances",
}
Table = tuple[list[str], list[list[str]]]  # The header and the rows.


class Clip(NamedTuple):
    """A named piece of 24 kHz audio for a report, with word timestamps if there are any."""

    name: str
    samples: Samples
    words: Sequence[Word] = ()


class Result(Mapping[str, Any]):
    """An evaluation's settings and metrics, as a mapping of JSON values that prints as tables.

    `result["wer"]` is a metric, `result["intervals"]["wer"]` is its 95% confidence interval, and
    `result["items"]` has every utterance's scores.

    Attributes:
        clips: Returns the audio of the utterance with a given index in `items`.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        items: list[dict[str, Any]],
        more: Mapping[str, Any],
        clips: Callable[[int], list[Clip]] = lambda _: [],
    ) -> None:
        self.clips, scores = clips, metrics.scores(items, settings.get("protocol"))
        intervals = metrics.estimates([{**settings, "items": items}])
        edits = {x: sum(item[x] for item in items) for x in EDITS if all(x in i for i in items)}
        self._settings = settings
        self._fields = {
            **settings,
            "utterances": len(items),
            **scores,
            **edits,
            **more,
            "resampled": metrics.resampling_groups(items)[0],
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
        return "\n\n".join(text_table(*table) for table in self.tables())

    def tables(self) -> list[Table]:
        """Returns the settings, the metrics and any metrics by round or layer, as text cells."""
        settings, figures, tables = [], [], list[Table]()
        for name, field in self.items():
            if name in ("rounds", "layers"):
                tables.append(_numbered_table(name.removesuffix("s"), field))
            elif name in self["intervals"]:
                value, *ends = metrics.Estimate(field, *self["intervals"][name]).formatted()
                figures.append([name, value, unit_of(name), *ends])
            elif name not in ("items", "intervals", "curves"):
                for path, value in _leaves([metrics.MODEL_ROLES.get(name, name)], field):
                    row = [": ".join(path), "none" if value is None else str(value)]
                    if name in self._settings or isinstance(value, str):
                        settings.append(row)
                    else:
                        figures.append([*row, unit_of(*path), "", ""])
        header = ["metric", "value", "unit", "95% CI low", "95% CI high"]
        return [(["setting", "value"], settings), (header, figures), *tables]

    def to_json(self) -> str:
        """Returns the content of `result.json`."""
        return json.dumps({"format": FORMAT, "version": VERSION, **self})


def unit_of(*names: str) -> str:
    """Returns the unit of the first of these metrics that has one."""
    units = (unit for name in names for form, unit in _UNITS.items() if re.fullmatch(form, name))
    return next(units, "")


def _leaves(path: list[str], value: Any) -> Iterator[tuple[list[str], Any]]:
    if not isinstance(value, dict | list | tuple):
        yield path, value
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        yield from _leaves([*path, str(key)], part)


def _numbered_table(name: str, rows: Sequence[Mapping[str, float]]) -> Table:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    header = [name, *(f"{x} ({'cosine' if name == 'layer' else unit_of(x)})" for x in columns)]
    return header, [[str(n), *(str(r.get(x, "")) for x in columns)] for n, r in enumerate(rows, 1)]


def is_result(path: Path) -> bool:
    return has_signature(path, json.dumps(FORMAT).encode())


def read_result(path: Path) -> dict[str, Any]:
    """Reads a folder that `eval --out` wrote, or a file of what `eval --json` printed."""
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
