"""Scores streaming recognition."""

import time
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.data.shards import Split
from unistream_jax.evaluation.error_rates import NORMALIZER, error_rates, matching_words
from unistream_jax.evaluation.selection import transcribed
from unistream_jax.progress import tracked
from unistream_jax.streaming.model import StreamingModel


def evaluate_asr(model: StreamingModel, split: Split, limit: int | None = None) -> dict[str, Any]:
    """A correct word's emission delay is the audio read when it came out, less its true end."""
    indices = transcribed(split, limit)
    model.transcribe(np.zeros(10 * SAMPLE_RATE), SAMPLE_RATE)  # Compiles.
    items, delays, busy, cut_offs = [], [], 0.0, 0
    for index in tracked(indices, "eval asr", len(indices)):
        label, samples = split.labels[index], split.audio(index)
        started = time.perf_counter()
        session = model.listen()
        heard = session.feed(samples, SAMPLE_RATE) + session.close()
        busy += time.perf_counter() - started
        cut_offs += bool(session.cut_offs)
        words = label.words or ()
        pairs = matching_words([word.text for word in words], [word.text for word in heard])
        delays += [heard[j].emitted - words[i].end for i, j in pairs]
        items.append({"id": label.id, "text": label.text, "heard": " ".join(w.text for w in heard)})
    return {
        "split": split.name,
        "utterances": len(items),
        "words": sum(len(item["text"].split()) for item in items),
        "normalizer": NORMALIZER,
        **error_rates([item["text"] for item in items], [item["heard"] for item in items]),
        "emission_delay_seconds": round(float(np.mean(delays)), 3) if delays else None,
        "real_time_factor": round(busy / sum(split.labels[i].seconds for i in indices), 4),
        "cut_off": cut_offs,
        "items": items,
    }
