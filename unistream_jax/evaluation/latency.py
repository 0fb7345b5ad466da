"""The speed of one stream of speech alone; for FlashTTS, also with paced text, and its drafts."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.errors import UserError
from unistream_jax.flashtts.session import FlashSession, Latency
from unistream_jax.flashtts.token_stream import Drafting
from unistream_jax.serving.tts import TtsModel, TtsRequest
from unistream_jax.text.words import spaced

_TIMED_TEXTS, _PACED_TEXTS, _ENOUGH_SECONDS = 80, 20, 5.0


def timings(
    model: TtsModel, orders: Iterable[TtsRequest], seed: int, words_per_second: float
) -> dict[str, Any]:
    """After compilation. The first packet includes encoding the voice prompt anew."""
    firsts, drafts, paced, busy, spoken = list[float](), [], list[Latency](), 0.0, 0.0
    for number, (text, voice, language) in enumerate(itertools.islice(orders, _TIMED_TEXTS)):
        if not number:
            model.synthesize(text, voice, language=language, seed=seed)
        if busy > _ENOUGH_SECONDS and number > 2:
            break
        model.forget_voices()
        started = time.perf_counter()
        session = model.speak(voice, language=language, seed=seed)
        audio = itertools.chain(session.feed(text), session.close())
        spoken += len(next(audio)) / SAMPLE_RATE
        firsts.append(time.perf_counter() - started)
        spoken += sum(map(len, audio)) / SAMPLE_RATE
        busy += time.perf_counter() - started
        if isinstance(session, FlashSession):
            drafts.append(session.drafting)
            if len(paced) < _PACED_TEXTS:
                fresh: Any = model.speak(voice, language=language, seed=seed)
                paced.append(paced_latency(fresh, text, words_per_second))
    if not firsts:
        return {}
    figures: dict[str, Any] = {"real_time_factor": round(busy / spoken, 4)}
    figures["first_packet_ms"] = round(1000 * float(np.median(firsts)), 1)
    if paced:
        figures |= drafting_summary(drafts)
        figures["paced"] = {"words_per_second": words_per_second} | latency_summary(paced)
    return figures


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
