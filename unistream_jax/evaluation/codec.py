"""Evaluates resynthesis, by a codec or by a model's speech tokenizer."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.shards import Split
from unistream_jax.evaluation.models import EvaluationModels, TranscriptScorer
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.result_folder import claim_for_split
from unistream_jax.evaluation.selection import chosen, item_of, left_out
from unistream_jax.layers.quantizers import perplexity
from unistream_jax.serving.model import CodecModel, ResynthesisModel

Score = Callable[[Samples, Samples], float | None]  # Takes the original and its resynthesis.


def evaluate_codec(
    model: ResynthesisModel,
    split: Split,
    scores: Mapping[str, Score],
    models: EvaluationModels,
    limit: int | None = None,
    folder: Path | None = None,
) -> Result:
    """Returns the quality of a split's resynthesis, and a codec's use of its codebook.

    Args:
        model: A codec, or a model with a speech tokenizer.
        split: The data.
        scores: Functions of an original and its resynthesis, by name, such as `signal_scores.stoi`.
            A metric is the mean over the clips that have a score, and `unscored` counts the others.
        models: The models that give the error rates and the speaker similarity.
        limit: The number of utterances to score, if not all of them.
        folder: A folder for finished work, from which the same call resumes.
    """
    indices = chosen(range(len(split)), limit)
    journals = claim_for_split(folder, model, split, {"task": "codec", "utterances": len(indices)})
    scorer, encoder = models.asr_model and TranscriptScorer(models.asr_model), models.speaker_model
    settings = {"task": "codec", "model": model.name, "split": split.name}
    settings |= scorer.settings if scorer else {}
    if encoder:

        def similarity(original: Samples, output: Samples) -> float | None:
            cosine = float(encoder.embed(original) @ encoder.embed(output))
            return cosine if original.any() and np.isfinite(cosine) else None

        scores, settings["speaker_judge"] = {**scores, "similarity": similarity}, encoder.name

    def score(todo: list[int]) -> Iterator[dict[str, Any]]:
        _round_trip(model, split.audio(indices[0]))  # Compiles.
        for index in (indices[n] for n in todo):
            label, samples = split.labels[index], split.audio(index)
            started = time.perf_counter()
            output, counts = _round_trip(model, samples)
            item = item_of(label) | {"busy": time.perf_counter() - started, "counts": counts}
            if scorer:
                item["source"], texts = scorer.transcribe(label, samples, [output])
                item |= texts
            yield item | {name: f(samples, output) for name, f in scores.items()}

    def clips(n: int) -> list[Clip]:
        samples, words = split.audio(indices[n]), split.labels[indices[n]].words or ()
        output, _ = _round_trip(model, samples)
        return [Clip("Resynthesis", output, words), Clip("Original", samples, words)]

    journal = journals("codec", [settings | models.fingerprints(), [*scores]])
    items = journal.complete([*map(str, indices)], score)
    more: dict[str, Any] = scorer.count_errors(items) if scorer else {}
    if len(counts := np.sum([item.pop("counts") for item in items], axis=0)):
        more["codes_in_use_percent"] = round(100 * float(np.mean(counts > 0)), 1)
        more["code_perplexity"] = round(float(perplexity(counts / counts.sum())), 1)
    seconds = split.index["samples"][indices].sum(dtype=int) / SAMPLE_RATE
    more["real_time_factor"] = round(sum(item.pop("busy") for item in items) / seconds, 4)
    unscored = {name: sum(item[name] is None for item in items) for name in scores}
    more |= {"unscored": unscored, "left_out": left_out(split), "unavailable": models.unavailable}
    return Result(settings, items, more, clips)


def _round_trip(model: ResynthesisModel, samples: Samples) -> tuple[Samples, list[int]]:
    """Returns the resynthesis, and how often a codec used each of its codes."""
    if not isinstance(model, CodecModel):
        return model.resynthesize(samples, SAMPLE_RATE), []
    encoded = model.encode((samples, SAMPLE_RATE))
    return model.decode(encoded), np.bincount(encoded.codes, minlength=model.codebook_size).tolist()
