"""Scores resynthesis, by a codec or by a Uni-Stream's speech tokenizer."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.cyclecodec.session import Codec
from unistream_jax.data.shards import Split
from unistream_jax.evaluation import signal_scores
from unistream_jax.evaluation.fingerprints import model_and_data, with_judges
from unistream_jax.evaluation.journal import journalled
from unistream_jax.evaluation.listening import Listener, source_rates
from unistream_jax.evaluation.panel import Panel
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.result_folder import claim
from unistream_jax.evaluation.scored_split import left_out
from unistream_jax.evaluation.selection import chosen, item_of
from unistream_jax.layers.quantizers import perplexity
from unistream_jax.unistream.session import StreamingModel

Score = Callable[[Samples, Samples], float | None]  # Of (original, resynthesis).


def evaluate_codec(
    model: Codec | StreamingModel,
    split: Split,
    scores: Mapping[str, Score],
    panel: Panel,
    limit: int | None = None,
    folder: Path | None = None,
) -> Result:
    """A score is the mean over the clips that have it; `unscored` counts the others."""
    indices, settings = chosen(range(len(split)), limit), {"task": "codec", "model": model.name}
    scope = {"task": "codec", "utterances": len(indices)}
    inputs = claim(folder, lambda: model_and_data(model, split), scope)
    listener, judge = panel.recognizer and Listener(panel.recognizer), panel.speaker_judge
    settings |= {"split": split.name} | (listener.settings if listener else {})
    if judge:
        scores = {**scores, "similarity": lambda a, b: signal_scores.similarity(judge, a, b)}
        settings["speaker_judge"] = judge.name

    def round_trip(samples: Samples) -> tuple[Samples, list[int]]:
        if isinstance(model, StreamingModel):
            return model.resynthesize(samples, SAMPLE_RATE), []
        encoded = model.encode((samples, SAMPLE_RATE))
        return model.decode(encoded), np.bincount(
            encoded.codes, minlength=model.config.codes
        ).tolist()

    def score(todo: list[int]) -> Iterator[dict[str, Any]]:
        round_trip(split.audio(indices[0]))  # Compiles.
        for index in (indices[n] for n in todo):
            label, samples = split.labels[index], split.audio(index)
            started = time.perf_counter()
            made, counts = round_trip(samples)
            item = item_of(label) | {"busy": time.perf_counter() - started, "counts": counts}
            if listener:
                item["source"], heard = listener.hear(label, samples, [made])
                item |= heard
            yield item | {name: f(samples, made) for name, f in scores.items()}

    def clips(n: int) -> list[Clip]:
        samples, words = split.audio(indices[n]), split.labels[indices[n]].words or ()
        return [
            Clip("Resynthesis", round_trip(samples)[0], words),
            Clip("Original", samples, words),
        ]

    judged = [with_judges(settings, panel), [*scores]]
    items = journalled(folder, "codec", judged, [*map(str, indices)], score, inputs)
    counts, more = np.sum([item.pop("counts") for item in items], axis=0), dict(source_rates(items))
    if len(counts):
        more["codes_in_use_percent"] = round(100 * float(np.mean(counts > 0)), 1)
        more["code_perplexity"] = round(float(perplexity(counts / counts.sum())), 1)
    seconds = split.index["samples"][indices].sum(dtype=int) / SAMPLE_RATE
    more["real_time_factor"] = round(sum(item.pop("busy") for item in items) / seconds, 4)
    unscored = {name: sum(item[name] is None for item in items) for name in scores}
    gaps = {"unscored": unscored, "left_out": left_out(split), "unavailable": panel.unavailable}
    return Result(settings, items, {**more, **gaps}, clips)
