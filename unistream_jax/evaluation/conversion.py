"""Scores voice conversion, once or over and over."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.cyclecodec.session import Codec
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.evaluation import metrics
from unistream_jax.evaluation.fingerprints import model_and_data, with_judges
from unistream_jax.evaluation.journal import journalled
from unistream_jax.evaluation.listening import Listener, source_rates
from unistream_jax.evaluation.panel import Panel
from unistream_jax.evaluation.result import Clip, Result
from unistream_jax.evaluation.result_folder import claim
from unistream_jax.evaluation.scored_split import left_out
from unistream_jax.evaluation.selection import choose_targets, chosen, item_of

_MAX_ROUNDS = 100


def evaluate_conversion(
    model: Codec,
    split: Split,
    panel: Panel,
    rounds: int = 1,
    limit: int | None = None,
    seed: int = 0,
    folder: Path | None = None,
) -> Result:
    """Each utterance gets a random other speaker's voice. A round converts the one before again.

    A pair that cannot be converted counts as all wrong, and as not nearer the target.
    """
    if not 1 <= rounds <= _MAX_ROUNDS:
        raise UserError(f"rounds must lie in 1..{_MAX_ROUNDS}, not {rounds}")
    indices = chosen(range(len(split)), limit)
    targets = choose_targets(split, indices, seed)
    scope = {"task": "conversion", "utterances": len(indices), "seed": seed}
    inputs = claim(folder, lambda: model_and_data(model, split), scope | {"--rounds": rounds})
    listener, judge = panel.recognizer and Listener(panel.recognizer), panel.speaker_judge
    settings = {"task": "conversion", "model": model.name, "split": split.name, "seed": seed}
    settings |= (listener.settings if listener else {}) | (
        {"speaker_judge": judge.name} if judge else {}
    )

    def converted(n: int, count: int) -> list[Samples]:
        made = [split.audio(indices[n])]
        try:
            voice = model.speaker((split.audio(targets[n]), SAMPLE_RATE))
        except UserError:
            return []
        for _ in range(count):
            made.append(model.decode(model.encode((made[-1], SAMPLE_RATE)).with_speaker(voice)))
        return made[1:]

    def score(todo: list[int]) -> Iterator[dict[str, Any]]:
        for n in todo:
            label = split.labels[indices[n]]
            source = split.audio(indices[n])
            made = converted(n, rounds)
            item = item_of(label)
            each: list[dict[str, Any]] = [{} for _ in range(rounds)]
            if listener:
                item["source"], *heard = listener.hear(label, source, made)
                each = heard or [listener.scored(label, item["source"]["text"], "")] * rounds
            if judge and made:
                known = np.stack([judge.embed(split.audio(targets[n])), judge.embed(source)])
                for scores, audio in zip(each, made, strict=True):
                    if np.isfinite(cosines := known @ judge.embed(audio)).all():
                        scores["similarity"], scores["source_similarity"] = cosines.tolist()
            yield item | {"target": split.labels[targets[n]].id, **each[0], "rounds": each}

    def clips(n: int) -> list[Clip]:
        words = split.labels[indices[n]].words or ()
        made = [Clip("Conversion", audio, words) for audio in converted(n, 1)]
        return [
            *made,
            Clip("Source", split.audio(indices[n]), words),
            Clip("Target voice", split.audio(targets[n])),
        ]

    keys = [f"{index} {target}" for index, target in zip(indices, targets, strict=True)]
    judged = [with_judges(settings, panel), rounds]
    items = journalled(folder, "conversion", judged, keys, score, inputs)
    results = [_summary([item["rounds"][n] for item in items], bool(judge)) for n in range(rounds)]
    more = results[0] | source_rates(items) | ({"rounds": results} if rounds > 1 else {})
    gaps = {"left_out": left_out(split), "unavailable": panel.unavailable}
    return Result(settings, items, more | gaps, clips)


def _summary(outputs: list[dict[str, Any]], with_voices: bool) -> dict[str, Any]:
    result: dict[str, Any] = metrics.scores(outputs)
    if scored := [output for output in outputs if "similarity" in output]:
        result["source_similarity"] = round(
            float(np.mean([o["source_similarity"] for o in scored])), 3
        )
    if with_voices:
        nearer = sum(output["similarity"] > output["source_similarity"] for output in scored)
        result["nearer_target_percent"] = round(100 * nearer / len(outputs), 1)
        result["unscored"] = len(outputs) - len(scored)
    return result
