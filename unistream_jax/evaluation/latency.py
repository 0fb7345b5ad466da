"""Measures a TTS model's real-time factor and first-packet latency, on one stream at a time."""

import itertools
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.serving.tts import TtsModel, TtsRequest

_TIMED_TEXTS, _ENOUGH_SECONDS = 80, 5.0


def timings(
    model: TtsModel, requests: Iterable[TtsRequest], seed: int, words_per_second: float
) -> dict[str, Any]:
    """Times the first requests, after compilation. The first packet includes encoding the voice.

    A model adds its own figures with a method `timing_figures(requests, seed, words_per_second)`.
    """
    timed, first_packets, busy, audio_seconds = list[TtsRequest](), [], 0.0, 0.0
    for request in itertools.islice(requests, _TIMED_TEXTS):
        text, voice, language = request
        if not timed:
            model.synthesize(text, voice, language=language, seed=seed)
        if busy > _ENOUGH_SECONDS and len(timed) > 2:
            break
        model.forget_voices()
        started = time.perf_counter()
        session = model.speak(voice, language=language, seed=seed)
        audio = itertools.chain(session.feed(text), session.close())
        audio_seconds += len(next(audio)) / SAMPLE_RATE
        first_packets.append(time.perf_counter() - started)
        audio_seconds += sum(map(len, audio)) / SAMPLE_RATE
        busy += time.perf_counter() - started
        timed.append(request)
    if not timed:
        return {}
    figures = {"real_time_factor": round(busy / audio_seconds, 4)}
    figures["first_packet_ms"] = round(1000 * float(np.median(first_packets)), 1)
    if hasattr(model, "timing_figures"):
        figures |= model.timing_figures(timed, seed, words_per_second)
    return figures
