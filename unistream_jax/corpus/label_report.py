"""Reports the hours that labelling kept and dropped, by reason."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.corpus.labeller import LabelOutcome
from unistream_jax.data.shard_writer import TALLY
from unistream_jax.labels.merge import TimingErrorModel
from unistream_jax.pages.html import page, table, tag

REPORT, KEPT = "report.html", "kept"
_UNKNOWN_LANGUAGE = "kept without new timestamps, as the aligner does not know its language"
_BINS = 40
_MEASURES = {
    "seconds": ("Duration (s)", 40),
    "disputed": ("Disputed share", 1),
    "score": ("Alignment score", 1),
}


def count(tally: dict[str, float], split: str, outcome: LabelOutcome) -> None:
    """Adds an utterance to the tally, whose keys are "measure/group/name"."""
    name = outcome.dropped or (_UNKNOWN_LANGUAGE if outcome.unknown_language else KEPT)
    hours = outcome.label.seconds / 3600
    tally[f"utterances/{split}/{name}"] += 1
    tally[f"hours/{split}/{name}"] += hours
    side = "dropped" if outcome.dropped else KEPT
    for measure, (_, top) in _MEASURES.items():
        value = outcome.label.seconds if measure == "seconds" else getattr(outcome, measure)
        if value is not None:
            tally[f"{measure}/{side}/{min(int(_BINS * value / top), _BINS - 1)}"] += hours


def outcomes(folder: Path) -> list[tuple[str, str, int, float]]:
    """Returns rows of (split, "kept" or a reason, utterances, hours), the most hours first."""
    tally = _read(folder)
    rows = [(*key, int(tally["utterances"][key]), hours) for key, hours in tally["hours"].items()]
    return sorted(rows, key=lambda row: (row[0], row[1] != KEPT, -row[3]))


def write(
    folder: Path, settings: Mapping[str, Any], error_models: Mapping[str, TimingErrorModel]
) -> None:
    """Writes the report page from the tally in `folder`."""
    from unistream_jax.pages.charts import embedded, panels  # Late: Matplotlib loads slowly.

    rows, tally, by_reason = outcomes(folder), _read(folder), defaultdict[str, float](float)
    for _, outcome, _, hours in rows:
        by_reason[outcome] += hours
    with panels(1, 0.8 + 0.3 * len(by_reason), columns=1) as (axes,):
        colours = ["C0" if name.startswith(KEPT) else "C3" for name in by_reason]
        axes.bar_label(axes.barh([*by_reason], [*by_reason.values()], color=colours), fmt=" %.3f")
        axes.set(xlabel="Hours", ylim=axes.get_ylim()[::-1])
        bars = embedded([axes], "Hours by outcome")
    measures = [name for name in _MEASURES if name in tally]
    with panels(len(measures)) as every:
        for axes, name in zip(every, measures, strict=True):
            (title, top), below = _MEASURES[name], np.zeros(_BINS)
            for side, colour in ((KEPT, "C0"), ("dropped", "C3")):
                heights = np.array([tally[name].get((side, str(n)), 0) for n in range(_BINS)])
                places = np.linspace(0, top, _BINS, endpoint=False)
                axes.bar(
                    places, heights, top / _BINS, below, align="edge", color=colour, label=side
                )
                below = below + heights
            axes.set(xlabel=title, ylabel="Hours")
        every[0].legend()
        spreads = embedded(every, "Hours by duration, disputes and score")
    errors = [
        (name, *(f"{1000 * seconds:.0f}" for seconds in (*model.error, *model.bias)))
        for name, model in error_models.items()
    ]
    columns = [f"{edge} {x} (ms)" for x in ("error", "bias") for edge in ("Start", "End")]
    listed = {name: ", ".join(settings[name]) for name in ("hypotheses", "times")}
    listed |= {name: settings[name] for name in ("reference", "language")} | settings["filters"]
    if listed["min_score"] is None:
        listed["min_score"] = "each aligner's own"
    body = [
        table(["Split", "Outcome", "Utterances", "Hours"], [(*r[:3], f"{r[3]:.3f}") for r in rows]),
        bars,
        spreads,
        tag("p", "skipped.txt names each dropped utterance.", kind="note"),
        tag("h2", "Timestamps, " + ("fitted" if settings["reference"] else "with default weights")),
        table(["Source", *columns], errors),
        tag("h2", "Settings"),
        table([], [(name, "none" if value == "" else value) for name, value in listed.items()]),
    ]
    (folder / REPORT).write_bytes(page("Labelling", body))


def _read(folder: Path) -> dict[str, dict[tuple[str, str], float]]:
    tally: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for key, value in json.loads((folder / TALLY).read_text()).items():
        measure, group, name = key.split("/", 2)
        tally[measure][group, name] = value
    return tally
