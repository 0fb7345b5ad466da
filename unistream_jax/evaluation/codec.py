"""Scores a codec's resynthesis."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.shards import Split
from unistream_jax.evaluation.listening import Listener
from unistream_jax.evaluation.selection import chosen
from unistream_jax.judges.choice import Recognizer
from unistream_jax.progress import tracked
from unistream_jax.streaming.codec import Codec

Score = Callable[[Samples, Samples], float | None]  # Of (original, resynthesis).


def evaluate_codec(
    model: Codec,
    split: Split,
    scores: Mapping[str, Score],
    judge: Recognizer | None = None,
    limit: int | None = None,
) -> dict[str, Any]:
    """A score is the mean over the clips that have it; `unscored` counts the others."""
    indices, listener = chosen(split, limit), Listener(judge) if judge else None
    items: list[dict[str, Any]] = []
    counts, busy = np.zeros(model.config.codes, int), 0.0
    for index in tracked(indices, "eval codec", len(indices)):
        label, samples, started = split.labels[index], split.audio(index), time.perf_counter()
        encoded = model.encode((samples, SAMPLE_RATE))
        made = model.decode(encoded)
        busy += time.perf_counter() - started
        counts += np.bincount(encoded.codes, minlength=len(counts))
        items.append({"id": label.id} | {name: f(samples, made) for name, f in scores.items()})
        if listener:
            items[-1] |= listener.original(label, samples)
            items[-1]["heard"] = listener.judge.transcribe(made, label.language)

    result: dict[str, Any] = {"split": split.name, "utterances": len(items)}
    known = {name: [item[name] for item in items if item[name] is not None] for name in scores}
    result |= {name: round(float(np.mean(x)), 3) if x else None for name, x in known.items()}
    if listener:
        result |= listener.protocol | listener.rates([item["heard"] for item in items])
        result |= listener.rates([item["heard_in_source"] for item in items], "source_")
    shares = counts[counts > 0] / counts.sum()
    return result | {
        "codes_in_use_percent": round(100 * len(shares) / len(counts), 1),
        "code_perplexity": round(float(np.exp(-shares @ np.log(shares))), 1),
        "real_time_factor": round(busy / sum(split.labels[i].seconds for i in indices), 4),
        "unscored": {name: len(items) - len(x) for name, x in known.items()},
        "items": items,
    }
