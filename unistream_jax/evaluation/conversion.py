"""Evaluates voice conversion, once or repeatedly."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.models import EvaluationModels, TranscriptScorer
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.result_folder import claim_for_split
from unistream_jax.evaluation.selection import choose_targets, chosen, item_of, left_out
from unistream_jax.serving.model import CodecModel

_MAX_ROUNDS = 100


def evaluate_conversion(
    model: CodecModel,
    split: Split,
    models: EvaluationModels,
    rounds: int = 1,
    limit: int | None = None,
    seed: int = 0,
    folder: Path | None = None,
) -> Result:
    """Returns error rates and speaker similarity after conversion to a random other speaker.

    A pair that cannot be converted counts as all wrong, and as not nearer the target.

    Args:
        model: The codec.
        split: The data, with at least two speakers.
        models: The models that give the error rates and the speaker similarity.
        rounds: The number of conversions. Each converts the one before again, to the same voice.
        limit: The number of utterances to score, if not all of them.
        seed: The seed that chooses the target voices.
        folder: A folder for finished work, from which the same call resumes.
    """
    if not 1 <= rounds <= _MAX_ROUNDS:
        raise UserError(f"rounds must lie in 1..{_MAX_ROUNDS}, not {rounds}")
    indices = chosen(range(len(split)), limit)
    targets = choose_targets(split, indices, seed)
    scope = {"task": "conversion", "utterances": len(indices), "seed": seed}
    journals = claim_for_split(folder, model, split, scope | {"--rounds": rounds})
    scorer, encoder = models.asr_model and TranscriptScorer(models.asr_model), models.speaker_model
    settings = {"task": "conversion", "model": model.name, "split": split.name, "seed": seed}
    settings |= scorer.settings if scorer else {}
    settings |= {"speaker_judge": encoder.name} if encoder else {}

    def converted(n: int, count: int) -> list[Samples]:
        outputs = [split.audio(indices[n])]
        try:
            voice = model.speaker((split.audio(targets[n]), SAMPLE_RATE))
        except UserError:
            return []
        for _ in range(count):
            outputs.append(
                model.decode(model.encode((outputs[-1], SAMPLE_RATE)).with_speaker(voice))
            )
        return outputs[1:]

    def score(todo: list[int]) -> Iterator[dict[str, Any]]:
        for n in todo:
            label, source = split.labels[indices[n]], split.audio(indices[n])
            item, outputs = item_of(label), converted(n, rounds)
            each: list[dict[str, Any]] = [{} for _ in range(rounds)]
            if scorer:
                item["source"], *texts = scorer.transcribe(label, source, outputs)
                each = texts or [item["source"] | {"heard": ""}] * rounds
            if encoder and outputs:
                known = np.stack([encoder.embed(split.audio(targets[n])), encoder.embed(source)])
                for scores, audio in zip(each, outputs, strict=True):
                    if np.isfinite(cosines := known @ encoder.embed(audio)).all():
                        scores["similarity"], scores["source_similarity"] = cosines.tolist()
            yield item | {"target": split.labels[targets[n]].id, **each[0], "rounds": each}

    def clips(n: int) -> list[Clip]:
        words = split.labels[indices[n]].words or ()
        return [
            *(Clip("Conversion", audio, words) for audio in converted(n, 1)),
            Clip("Source", split.audio(indices[n]), words),
            Clip("Target voice", split.audio(targets[n])),
        ]

    keys = [f"{index} {target}" for index, target in zip(indices, targets, strict=True)]
    items = journals("conversion", [settings | models.fingerprints(), rounds]).complete(keys, score)
    source_rates = scorer.count_errors(items) if scorer else {}
    results = [_summary([x["rounds"][n] for x in items], bool(encoder)) for n in range(rounds)]
    more = results[0] | source_rates | ({"rounds": results} if rounds > 1 else {})
    gaps = {"left_out": left_out(split), "unavailable": models.unavailable}
    return Result(settings, items, more | gaps, clips)


def _summary(outputs: list[dict[str, Any]], with_voices: bool) -> dict[str, Any]:
    result: dict[str, Any] = metrics.scores(outputs)
    if scored := [output for output in outputs if "similarity" in output]:
        mean = np.mean([output["source_similarity"] for output in scored])
        result["source_similarity"] = round(float(mean), 3)
    if with_voices:
        nearer = sum(output["similarity"] > output["source_similarity"] for output in scored)
        result["nearer_target_percent"] = round(100 * nearer / len(outputs), 1)
        result["unscored"] = len(outputs) - len(scored)
    return result
