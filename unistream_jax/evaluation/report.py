"""An evaluation's HTML report, and charts and audio players for notebooks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
from markupsafe import Markup

from unistream_jax.evaluation.protocols import EDITS, protocol_named
from unistream_jax.evaluation.result import Clip, Result, unit_of
from unistream_jax.pages.charts import embedded, panels, spectrogram
from unistream_jax.pages.html import audio_player, table, tag
from unistream_jax.train.summaries import read_metrics

_WORST_ITEMS, _BEST_ITEMS = 6, 2
_HISTOGRAMS = {
    "wer": "WER of an utterance (%)",
    "emission_delay_seconds": "Mean emission delay of an utterance (s)",
    "similarity": "Speaker similarity (cosine)",
    "utmos": "UTMOS (1 to 5)",
    "stoi": "STOI (0 to 1)",
}
_BY_ROUND = {"wer": "WER (%)", "cer": "CER (%)", "similarity": "Similarity to the target (cosine)"}


def sections(result: Result) -> Iterator[Markup]:
    """Yields the report's tables and charts, and its worst and best utterances."""
    yield from (table(*each) for each in result.tables())
    if "curves" in result:
        yield probe_chart(result["curves"])
        return
    if "rounds" in result:
        yield _rounds_chart(result["rounds"])
    items = [item | _rates(item) for item in result["items"]]
    if shown := [name for name in _HISTOGRAMS if any(item.get(name) is not None for item in items)]:
        with panels(len(shown)) as every:
            for axes, name in zip(every, shown, strict=True):
                axes.hist([item[name] for item in items if item.get(name) is not None], 20)
                axes.set(xlabel=_HISTOGRAMS[name], ylabel="Utterances")
            yield embedded(every, "Histograms of the scores")
    if "wer" in shown:
        yield tag("p", "Errors: ", tag("del", "reference"), " ", tag("ins", "hypothesis"))
    order = sorted(
        range(len(items)), key=lambda n: (-items[n].get("wer", 0), items[n].get("similarity") or 0)
    )
    for title, chosen in (
        ("worst", order[:_WORST_ITEMS]),
        ("best", order[_WORST_ITEMS:][-_BEST_ITEMS:]),
    ):
        if chosen:
            yield tag("h3", f"The {title} utterances")
        yield from (_utterance(items[n], result.clips(n), result.get("protocol")) for n in chosen)


def marked_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> Markup:
    """Returns the aligned words, with the reference's struck out where the two differ."""
    pieces = []
    for chunk in jiwer.process_words(" ".join(reference), " ".join(hypothesis)).alignments[0]:
        missed = " ".join(reference[chunk.ref_start_idx : chunk.ref_end_idx])
        added = " ".join(hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx])
        if chunk.type == "equal":
            pieces.append(missed)
        else:
            pieces += [tag(name, text) for name, text in (("del", missed), ("ins", added)) if text]
    return Markup(" ").join(pieces)


def playable(clips: Sequence[Clip]) -> Markup:
    """Returns HTML with an audio player for each clip, and spectrograms of the first two."""
    parts = []
    for n, clip in enumerate(clips):
        parts.append(tag("p", audio_player(clip.samples), " ", clip.name))
        if n < 2:
            parts.append(spectrogram(clip.samples, [(w.text, w.start, w.end) for w in clip.words]))
    return Markup("").join(parts)


def training_curves(workdir: Path, stages: Sequence[str], term: str = "loss") -> Markup:
    """Returns HTML with a chart for each stage of one logged metric, and its validation value."""
    with panels(len(stages), columns=4) as every:
        for axes, stage in zip(every, stages, strict=True):
            lines = read_metrics(workdir / stage)
            for name, style in ((term, "-"), (f"validation/{term}", "o")):
                if points := [(x["step"], x[name]) for x in lines if x.get(name) is not None]:
                    axes.plot(*zip(*points, strict=True), style, label=name, markersize=3)
            axes.set(title=stage, xlabel="Step", yscale="log")
            axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
            axes.yaxis.set_major_formatter("{x:g}")  # The usual labels are formulas, which are off.
            axes.yaxis.set_minor_formatter("")
        every[0].legend()
        return embedded(every, "Training curves")


def probe_chart(curves: Mapping[str, Mapping[str, Any]]) -> Markup:
    """Draws the layer probe's curves. Their bands are 95% confidence intervals."""
    pairs = next(iter(curves.values()))
    with panels(len(pairs), columns=4) as every:
        for axes, pair in zip(every, pairs, strict=True):
            for n, own in enumerate(curves.values()):
                layers = np.arange(len(own[pair]["mean"])) + 1
                style, label = ("--", "baseline") if n else ("-", "model")
                axes.plot(layers, own[pair]["mean"], style, label=label)
                axes.fill_between(layers, own[pair]["low"], own[pair]["high"], alpha=0.2)
            axes.set(title=pair, xlabel="Layer", ylim=(-0.1, 1))
            axes.xaxis.get_major_locator().set_params(integer=True)
        every[0].set(ylabel="Content-matched similarity (cosine)")
        every[0].legend()
        return embedded(every, "Content-matched similarity by layer")


def _rounds_chart(rounds: Sequence[Mapping[str, float]]) -> Markup:
    if not (shown := [name for name in _BY_ROUND if name in rounds[0]]):
        return Markup()
    with panels(len(shown)) as every:
        for axes, name in zip(every, shown, strict=True):
            axes.plot(range(1, len(rounds) + 1), [x.get(name, np.nan) for x in rounds], marker="o")
            axes.set(ylabel=_BY_ROUND[name], xlabel="Conversions")
            axes.xaxis.get_major_locator().set_params(integer=True)
        return embedded(every, "Scores by round")


def _rates(item: Mapping[str, Any]) -> dict[str, float]:
    rates = {"wer": 100 * item["word_errors"] / max(item["words"], 1)} if "words" in item else {}
    if "timed_words" in item:
        rates["emission_delay_seconds"] = item["delay_seconds"] / item["timed_words"]
    return rates


def _utterance(item: Mapping[str, Any], clips: Sequence[Clip], protocol: str | None) -> Markup:
    notes = [name.replace("_", " ") for name in ("missing", "cut_off") if item.get(name)]
    notes += [item["refused"]] if "refused" in item else []
    parts = [tag("p", tag("b", item["id"]), " ", tag("span", ", ".join(notes), kind="note"))]
    if names := [name for name in (*_HISTOGRAMS, *EDITS) if item.get(name) is not None]:
        header = [f"{name} ({unit_of(name)})" for name in names]
        parts.append(table(header, [[f"{round(item[name], 3):g}" for name in names]]))
    parts += [tag("p", item["text"])] if "text" in item else []
    if protocol and item.get("word_errors"):
        normalize = protocol_named(protocol).normalize
        words = (normalize(item[side], item["language"]) for side in ("text", "heard"))
        parts.append(tag("p", marked_errors(*words)))
    return tag("section", *parts, playable(clips))
