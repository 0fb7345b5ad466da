"""Corpus-level metrics, their bootstrap confidence intervals, and paired comparisons.

Each metric is a ratio of sums over utterances, so that groups of utterances can be resampled.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

from unistream_jax.errors import UserError
from unistream_jax.evaluation.protocols import protocol_named

Item = Mapping[str, Any]
Figures = Mapping[str, Any]
Values = Float[np.ndarray, "items ..."]
DRAWS = 2000
_MIN_GROUPS = 8  # Fewer speakers say too little about the others.
MODEL_ROLES = {"judge": "ASR model", "speaker_judge": "speaker model", "quality_judge": "MOS model"}
# By name: the items' total, their weight (or else 1), and a scale.
_METRICS: dict[str, tuple[str, str | None, float]] = {
    "wer": ("word_errors", "words", 100),
    "cer": ("character_errors", "characters", 100),
    "emission_delay_seconds": ("delay_seconds", "timed_words", 1),
    **{name: (name, None, 1) for name in ("similarity", "utmos", "stoi", "pesq", "voicing_f1")},
}
_HIGHEST = {"similarity": 1.0, "utmos": 5.0, "stoi": 1.0, "pesq": 4.65, "voicing_f1": 1.0}


@dataclass(frozen=True)
class Estimate:
    """A value and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{} [{}, {}]".format(*self.formatted())

    def formatted(self) -> list[str]:
        """Returns the value and both ends as text, with the same number of decimals."""
        digits = 2 if max(abs(self.low), abs(self.high)) >= 1 else 3
        return [f"{x:.{digits}f}" for x in (self.value, self.low, self.high)]


def _scored(name: str, items: Sequence[Item]) -> np.ndarray:
    return np.array([item.get(_METRICS[name][0]) is not None for item in items])


def _parts(name: str, items: Sequence[Item], protocol: str | None) -> np.ndarray | None:
    """Returns the totals and the weights. An item that has no such score has no weight."""
    total, weight, scale = _METRICS[name]
    pairs = [
        (x[total], x[weight] if weight else 1) if x.get(total) is not None else (0, 0)
        for x in items
    ]
    totals, weights = np.array(pairs, float).T
    if not (scored := _scored(name, items)).any():
        return None
    if name == "wer" and protocol and protocol_named(protocol).mean_of_utterances:
        totals, weights = totals / np.maximum(weights, 1), scored.astype(float)
    return np.stack([scale * totals, weights])


def resampling_groups(items: Sequence[Item], wanted: str | None = None) -> tuple[str, list[str]]:
    """Returns the unit of resampling, and each item's group.

    The unit is voice prompts or speakers, or utterances where those are too few.
    """
    field = wanted or next((x for x in ("prompt", "speaker") if all(i.get(x) for i in items)), "id")
    field = "id" if field == "utterance" else field
    if not all(item.get(field) for item in items):
        raise UserError(f"these results name no {field}s to resample")
    groups = [item[field] for item in items]
    if field == "id" or (not wanted and len(set(groups)) < _MIN_GROUPS):
        return "utterances", [item["id"] for item in items]
    return f"{field}s", groups


def scores(items: Sequence[Item], protocol: str | None = None) -> dict[str, float]:
    """Returns each metric that the utterances' results hold, over all of them."""
    parts = {name: _parts(name, items, protocol) for name in _METRICS}
    return {name: round(float(ratio(*x)), 3) for name, x in parts.items() if x is not None}


def estimates(
    runs: Sequence[Figures], baseline: Sequence[Figures] = (), resample: str | None = None
) -> dict[str, Estimate]:
    """Returns each metric's mean over `runs`, less that over `baseline`, with a 95% interval.

    All runs see the same resamples, which pairs them. A metric covers the utterances that have its
    score in every run.

    Args:
        runs: Results of one system. Several count as its seeds, whose spread widens the interval.
        baseline: Results of another system, on the same utterances.
        resample: `speaker`, `prompt` or `utterance`. By default it suits the results.
    """
    _require_comparable(every := [*runs, *baseline])
    _, all_groups = resampling_groups(_items(runs[0]), resample)
    found = {}
    for name in _METRICS:
        if not (shared := np.all([_scored(name, _items(run)) for run in every], axis=0)).any():
            continue
        groups = list(itertools.compress(all_groups, shared))
        value, spread = 0.0, np.zeros(DRAWS)
        for sign, side in ((1, runs), (-1, baseline)):
            each = (_parts(name, _items(run), run.get("protocol")) for run in side)
            if known := [parts[:, shared] for parts in each if parts is not None]:
                values = [float(ratio(*parts)) for parts in known]
                value += sign * float(np.mean(values))
                spread += sign * np.mean([deviations(*x, groups) for x in known], axis=0)  # type: ignore[call-arg]
                spread += _between_runs(values, 1 + sign)
        low, high = interval(value, spread).tolist()
        if not baseline:
            low, high = max(low, min(value, 0)), min(high, max(value, _HIGHEST.get(name, high)))
        found[name] = Estimate(value, low, high)
    return found


def _items(run: Figures) -> list[Item]:
    return sorted(run["items"], key=lambda item: item["id"])


def _require_comparable(runs: Sequence[Figures]) -> None:
    for setting in ("task", "protocol", *MODEL_ROLES):
        if len(found := {run[setting] for run in runs if run.get(setting)}) > 1:
            name = MODEL_ROLES.get(setting, setting)
            raise UserError(f"the runs differ in their {name}: {' and '.join(sorted(found))}")
    if len({tuple((x["id"], x.get("text", "").casefold()) for x in _items(r)) for r in runs}) > 1:
        raise UserError("the runs were scored on different utterances, so they cannot be paired")


def ratio(totals: Values, weights: Values) -> Float[np.ndarray, "..."]:
    """Returns the ratio of the sums. With no weight, as for empty references, it is the total."""
    return totals.sum(axis=0) / np.maximum(weights.sum(axis=0), 1)


def deviations(
    totals: Values, weights: Values, groups: Sequence[str], seed: int = 0
) -> Float[np.ndarray, "draws ..."]:
    """Returns each resample's ratio, less the sample's. Equal groups and seeds resample alike.

    A bootstrap of few groups understates the spread, so it is widened as Student's t is.
    """
    _, members = np.unique(groups, return_inverse=True)
    count, rng = members.max() + 1, np.random.default_rng(seed)
    sums = np.zeros((2, count, *totals.shape[1:]))
    np.add.at(sums[0], members, totals)
    np.add.at(sums[1], members, np.broadcast_to(weights, totals.shape))
    picks = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(DRAWS))
    drawn = np.array([np.tensordot(times, sums, (0, 1)) for times in picks])
    freedom = max(int(count) - 1, 1)
    widening = np.sqrt(count / freedom) * special.stdtrit(freedom, 0.975) / special.ndtri(0.975)
    found = drawn[:, 0] / np.maximum(drawn[:, 1], 1) - ratio(totals, weights)
    return widening * np.where(drawn.any(axis=1), found, 0)  # A resample of nothing is no score.


def _between_runs(scores: Sequence[float], seed: int) -> Float[np.ndarray, " draws"]:
    """Draws how far the mean of several seeds' scores may lie from that of all seeds."""
    if len(scores) < 2:
        return np.zeros(DRAWS)
    error = np.std(scores, ddof=1) / np.sqrt(len(scores))
    return error * np.random.default_rng(seed).standard_t(len(scores) - 1, DRAWS)


def interval(
    value: Float[np.ndarray, "..."] | float, deviations: Float[np.ndarray, "draws ..."]
) -> Float[np.ndarray, "2 ..."]:
    """Returns the ends of the 95% confidence interval."""
    return value + np.quantile(deviations, [0.025, 0.975], axis=0)
