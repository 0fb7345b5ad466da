"""A toy corpus that needs no download: each word is a hum with a resonance of its own."""

from collections.abc import Iterator, Sequence

import numpy as np

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.utterance import Utterance, Word

RESONANCES = {"do": 500.0, "re": 1100.0, "mi": 2000.0, "fa": 3400.0}
PITCHES = {"low": 110.0, "high": 220.0}
_BUZZ_HARMONICS = slice(20, 45)  # A band that moves with the pitch makes the voices unmistakable.


def resonances(language: str) -> dict[str, float]:
    """The toy language "down" hums the same words from the top of the scale down."""
    pitches = [*RESONANCES.values()][:: -1 if language == "down" else 1]
    return dict(zip(RESONANCES, pitches, strict=True))


def _hum(pitch: float, resonance: float, seconds: float) -> Samples:
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    harmonics = pitch * np.arange(1, 50)
    levels = np.exp(-0.5 * ((harmonics - resonance) / 200) ** 2)
    levels[0] += 0.5
    levels[_BUZZ_HARMONICS] += 0.05
    wave = levels @ np.sin(2 * np.pi * harmonics[:, None] * time + harmonics[:, None] ** 2)
    fade = np.minimum(1, np.minimum(time, time[::-1]) / 0.02)
    return (0.3 * wave * fade / np.abs(wave).max()).astype(np.float32)


def hum_words(
    identifier: str, text: Sequence[str], speaker: str, rng: np.random.Generator, language: str = ""
) -> Utterance:
    pieces, words, clock = [], [], 0.0
    for word in text:
        pause = np.zeros(round(rng.uniform(0.06, 0.14) * SAMPLE_RATE), np.float32)
        hum = _hum(PITCHES[speaker], resonances(language)[word], rng.uniform(0.3, 0.4))
        start = clock + len(pause) / SAMPLE_RATE
        clock = start + len(hum) / SAMPLE_RATE
        pieces += [pause, hum]
        words.append(Word(word, start, clock))
    samples = np.concatenate([*pieces, np.zeros(SAMPLE_RATE // 10, np.float32)])
    return Utterance(identifier, samples, speaker, " ".join(text), tuple(words), language=language)


def hum_corpus(count: int, seed: int, languages: Sequence[str] = ("",)) -> Iterator[Utterance]:
    rng = np.random.default_rng(seed)
    for index in range(count):
        text = [str(word) for word in rng.choice(list(RESONANCES), rng.integers(1, 7))]
        turn, speaker = divmod(index, len(PITCHES))
        language = languages[turn % len(languages)]
        yield hum_words(f"hum-{index:04}", text, list(PITCHES)[speaker], rng, language)
