"""Scores voice conversion, once or over and over."""

from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError, import_extra
from unistream_jax.evaluation.listening import Listener
from unistream_jax.evaluation.selection import choose_prompts, chosen
from unistream_jax.folders import new_file
from unistream_jax.judges.choice import Recognizer, SpeakerJudge
from unistream_jax.progress import tracked
from unistream_jax.streaming.codec import Codec

_MAX_ROUNDS = 100


def evaluate_conversion(
    model: Codec,
    split: Split,
    speakers: SpeakerJudge,
    judge: Recognizer | None = None,
    rounds: int = 1,
    limit: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Each utterance gets a random other speaker's voice. A round converts the one before again.

    A pair that cannot be converted counts as all wrong, and as not nearer the target.
    """
    if not 1 <= rounds <= _MAX_ROUNDS:
        raise UserError(f"rounds must lie in 1..{_MAX_ROUNDS}, not {rounds}")
    indices, listener = chosen(split, limit), Listener(judge) if judge else None
    pairs = zip(indices, choose_prompts(split, indices, seed), strict=True)
    items: list[dict[str, Any]] = []
    for index, (_, other) in tracked(pairs, "eval conversion", len(indices)):
        if other is None:
            raise UserError(f"{split.folder}: the split '{split.name}' has only one speaker")
        label, audio, target = split.labels[index], split.audio(index), split.audio(other)
        item: dict[str, Any] = {"id": label.id, "target": split.labels[other].id, "rounds": []}
        items.append(item)
        if listener:
            item |= listener.original(label, audio)
        try:
            voice = model.speaker((target, SAMPLE_RATE))
        except UserError as error:
            item["refused"] = str(error)
            continue
        known = {"similarity": speakers.embed(target), "source_similarity": speakers.embed(audio)}
        for _ in range(rounds):
            audio = model.decode(model.encode((audio, SAMPLE_RATE)).with_speaker(voice))
            made = speakers.embed(audio)
            cosines = {name: float(made @ vector) for name, vector in known.items()}
            scores: dict[str, Any] = cosines if np.isfinite([*cosines.values()]).all() else {}
            if listener:
                scores["heard"] = listener.judge.transcribe(audio, label.language)
            item["rounds"].append(scores)

    results = [_summary(items, number, listener) for number in range(rounds)]
    result = {"split": split.name, "pairs": len(items), "seed": seed, "speakers": speakers.name}
    if listener:
        result |= listener.protocol
        result |= listener.rates([item["heard_in_source"] for item in items], "source_")
    return result | results[0] | ({"rounds": results} if rounds > 1 else {}) | {"items": items}


def _summary(items: list[dict[str, Any]], number: int, listener: Listener | None) -> dict[str, Any]:
    outputs: list[dict[str, Any]] = [
        item["rounds"][number] if item["rounds"] else {} for item in items
    ]
    result: dict[str, Any] = (
        listener.rates([o.get("heard", "") for o in outputs]) if listener else {}
    )
    scored = [output for output in outputs if "similarity" in output]
    for name in ("similarity", "source_similarity"):
        result[name] = round(float(np.mean([o[name] for o in scored])), 3) if scored else None
    nearer = sum(output["similarity"] > output["source_similarity"] for output in scored)
    result["nearer_target_percent"] = round(100 * nearer / len(items), 1)
    return result | {"unscored": len(items) - len(scored)}


def plot_drift(result: dict[str, Any], path: Path) -> None:
    """The error rate and the similarity to the target, round by round."""
    figure = import_extra("matplotlib.figure", "judges", "The plot").Figure(layout="constrained")
    rounds = result.get("rounds", [result])
    titles = {"wer": "WER, %", "cer": "CER, %", "similarity": "Similarity to the target"}
    shown = [name for name in titles if name in rounds[0]]
    figure.set_size_inches(3.2 * len(shown), 3)
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        numbers = range(1, len(rounds) + 1)
        axes.plot(numbers, np.array([each[name] for each in rounds], float), marker="o")
        axes.set(title=titles[name], xlabel="Conversions", xticks=numbers)
    with new_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
