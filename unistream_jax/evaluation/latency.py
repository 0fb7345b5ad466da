"""FlashTTS's latency, with text paced as a language model would send it, and its drafts' fate."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from unistream_jax.errors import UserError
from unistream_jax.streaming.flashtts.session import FlashSession, Latency
from unistream_jax.streaming.flashtts.token_stream import Drafting
from unistream_jax.text.words import spaced


def paced_latency(session: FlashSession, text: str, words_per_second: float) -> Latency:
    """Feeds a new session until its first audio. Word n comes after n + 1 intervals."""
    if not words_per_second >= 1:
        raise UserError(f"the pace must be at least 1 word a second, not {words_per_second}")
    started = time.perf_counter()
    for number, word in enumerate(spaced(text).split(), start=1):
        time.sleep(max(0, started + number / words_per_second - time.perf_counter()))
        if next(session.feed(word + " "), None) is not None:
            break
    else:
        next(session.close(), None)
    if session.latency is None:
        raise UserError("the text has no words")
    return session.latency


def latency_summary(latencies: Sequence[Latency]) -> dict[str, float]:
    """Medians, in milliseconds."""
    medians = {
        name: np.median([asdict(x)[name] for x in latencies]) for name in asdict(latencies[0])
    }
    return {f"{name}_ms": round(1000 * float(value), 1) for name, value in medians.items()}


def drafting_summary(counts: Sequence[Drafting]) -> dict[str, Any]:
    """A head's acceptance is among its drafts that followed only accepted ones."""
    tokens, passes, checked, accepted = (
        np.sum(column, axis=0)
        for column in zip(*(vars(each).values() for each in counts), strict=True)
    )
    return {
        "tokens_per_pass": round(float(tokens / passes), 3),
        "acceptance_by_head": np.round(accepted / np.maximum(checked, 1), 3).tolist(),
    }
