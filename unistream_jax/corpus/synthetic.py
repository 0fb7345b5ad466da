"""Synthesizes corpora with exact timestamps: hummed toy words, and sentences read by Piper."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.data.utterance import Utterance, Word
from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.folders import read_json
from unistream_jax.hub_client import hub_client
from unistream_jax.threads import job_count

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


DETERMINERS = ["the", "my", "your", "every"]
ADJECTIVES = ["little", "happy", "old", "green", "yellow", "quiet"]
ACTORS = ["dog", "cat", "bird", "horse", "teacher", "doctor", "sister", "friend"]
ACTIONS = ["sleeps", "sings", "walks", "waits"]
VERBS = ["sees", "likes", "finds", "wants"]
PLACES = ["house", "garden", "river", "window", "table", "door"]
PREPOSITIONS = ["near", "under", "behind"]
TIMES = ["today", "again", "now"]
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOCABULARY = sorted(
    DETERMINERS + ADJECTIVES + ACTORS + ACTIONS + VERBS + PLACES + PREPOSITIONS + TIMES + DIGITS
)


def natural_sentence(rng: random.Random) -> str:
    def maybe(words: list[str], chance: float) -> list[str]:
        return [rng.choice(words)] if rng.random() < chance else []

    def phrase(nouns: list[str]) -> list[str]:
        return [rng.choice(DETERMINERS), *maybe(ADJECTIVES, 0.5), rng.choice(nouns)]

    if rng.random() < 0.5:
        predicate = [rng.choice(VERBS), *phrase(ACTORS + PLACES)]
    else:
        predicate = [rng.choice(ACTIONS), rng.choice(PREPOSITIONS), *phrase(PLACES)]
    return " ".join([*phrase(ACTORS), *predicate, *maybe(TIMES, 0.3)])


def digit_string(rng: random.Random) -> str:
    return " ".join(rng.choices(DIGITS, k=rng.randint(1, 9)))


def random_words(rng: random.Random) -> str:
    """Returns words in random order, so that ASR cannot guess them."""
    return " ".join(rng.choices(VOCABULARY, k=rng.randint(1, 12)))


def training_text(rng: random.Random) -> str:
    kinds: list[Callable[[random.Random], str]] = [natural_sentence, digit_string, random_words]
    return rng.choices(kinds, weights=[0.35, 0.1, 0.55])[0](rng)


VOICES = ("ljspeech", "john")
_REPOSITORY = "rhasspy/piper-voices"
_HELD_OUT_TEXTS = {
    "validation": training_text,
    "test-words": random_words,
    "test-sentences": natural_sentence,
}
_MIN_HELD_OUT_WORDS = 4  # Shorter texts are too few to stay unseen.
_MAX_PHRASE_WORDS = 20


class PiperSpeaker:
    """One Piper voice, downloaded on first use.

    Args:
        name: One of `VOICES`.
        threads: The number of threads, where 0 takes every core.
        separator: What it reads between the words.
        steady: Whether a text always gets the same timing and pitch, in place of random ones.
    """

    def __init__(
        self, name: str, threads: int = 0, separator: str = " ", steady: bool = False
    ) -> None:
        download, self._separator = hub_client().hf_hub_download, separator
        modules = "onnx", "onnxruntime", "piper_tts", "piper_tts.patch_voice_with_alignment"
        onnx, runtime, piper, patch = (
            import_extra(module, "quickstart", "The Piper corpus") for module in modules
        )
        stem = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
        try:
            model, config = (download(_REPOSITORY, stem + end) for end in ("", ".json"))
        except Exception as error:  # Offline, refused or out of disk: each has its own type.
            raise UserError(f"{_REPOSITORY}: cannot download {name}: {first_line(error)}") from None
        # Not `PiperVoice.load`, whose session takes every core.
        network, options = onnx.load(model), runtime.SessionOptions()
        patch.add_alignment_output(network)
        options.intra_op_num_threads = threads
        session = runtime.InferenceSession(
            network.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        settings = piper.PiperConfig.from_dict(read_json(Path(config)))
        if steady:
            settings.noise_scale = settings.noise_w_scale = 0.0
        self.name, self._voice = name, piper.PiperVoice(config=settings, session=session)

    def keeps_words_apart(self, text: str) -> bool:
        """Piper runs some pairs of words together, which hides their boundary."""
        sentences = self._voice.phonemize(self._sentence(text))
        return [phonemes.count(" ") for phonemes in sentences] == [text.count(" ")]

    def _sentence(self, text: str) -> str:
        return text.replace(" ", self._separator) + "."

    def say(self, identifier: str, text: str, split: str | None = None) -> Utterance:
        (chunk,) = self._voice.synthesize(self._sentence(text), include_alignments=True)
        spans = _word_spans(chunk.phoneme_alignments, chunk.sample_rate)
        words = tuple(Word(word, *span) for word, span in zip(text.split(), spans, strict=True))
        samples = resample(0.7 * chunk.audio_float_array, chunk.sample_rate)
        return Utterance(identifier, samples, self.name, text, words, split)


def _word_spans(phonemes: list[Any], rate: int) -> list[tuple[float, float]]:
    """Piper gives the space between two words a duration; each word gets half of it."""
    edges = [0.0, *itertools.accumulate(int(p.num_samples) / rate for p in phonemes)]
    spoken = [i for i, p in enumerate(phonemes) if p.phoneme not in "^$."]
    spaces = [(edges[i] + edges[i + 1]) / 2 for i in spoken if phonemes[i].phoneme == " "]
    return list(itertools.pairwise([edges[spoken[0]], *spaces, edges[spoken[-1] + 1]]))


Line = tuple[PiperSpeaker, tuple[str, str, str]]  # A speaker with an id, a text and a split.


def synthesize_corpus(train: int, held_out: int, seed: int) -> Iterator[Utterance]:
    """Yields `train` utterances, and `held_out` in each of three splits with unseen texts."""
    return _synthesize(lambda speakers: _script(speakers, train, held_out, seed), seed)


def read_aloud(
    transcripts: Mapping[str, Sequence[str]],
    counts: Mapping[str, int],
    new_words: Sequence[str],
    new_word_share: float,
    seed: int,
) -> Iterator[Utterance]:
    """Yields each split's count of phrases from its transcripts, with some words replaced."""

    def script(speakers: list[PiperSpeaker]) -> Iterator[Line]:
        for split, texts in transcripts.items():
            rng = random.Random(f"{seed} {split}")
            for index in range(counts[split]):
                speaker = speakers[index % len(speakers)]
                phrases = (_phrase(texts, new_words, new_word_share, rng) for _ in range(1000))
                if (text := next(filter(speaker.keeps_words_apart, phrases), None)) is None:
                    raise UserError(f"Piper cannot read the transcripts of the split '{split}'")
                yield speaker, (f"{split}-{index:05}", text, split)

    # A zero-width space stops the phonemizer from joining pairs such as "of the".
    return _synthesize(script, seed, separator="\u200b ", steady=True)


def _phrase(
    texts: Sequence[str], new_words: Sequence[str], share: float, rng: random.Random
) -> str:
    words, length = rng.choice(texts).lower().split(), rng.randint(1, _MAX_PHRASE_WORDS)
    kept = words[rng.randint(0, max(0, len(words) - length)) :][:length]
    return " ".join(rng.choice(new_words) if rng.random() < share else word for word in kept)


def _synthesize(
    script: Callable[[list[PiperSpeaker]], Iterable[Line]], seed: int, **manner: Any
) -> Iterator[Utterance]:
    import_extra("onnxruntime", "quickstart", "The Piper corpus").set_seed(seed)
    cores = max(1, job_count(None) // len(VOICES))
    speakers = [PiperSpeaker(name, cores, **manner) for name in VOICES]
    # A thread for each voice, so that it draws its noise in one order.
    threads = {speaker: ThreadPoolExecutor(1) for speaker in speakers}
    try:
        spoken = deque(threads[each].submit(each.say, *line) for each, line in script(speakers))
        while spoken:
            yield spoken.popleft().result()
    finally:
        for thread in threads.values():
            thread.shutdown(cancel_futures=True)


def _script(speakers: list[PiperSpeaker], train: int, held_out: int, seed: int) -> Iterator[Line]:
    reserved: set[str] = set()
    for split, make_text in [*_HELD_OUT_TEXTS.items(), ("train", training_text)]:
        rng = random.Random(f"{seed} {split}")
        is_held_out, made = split != "train", 0
        while made < (held_out if is_held_out else train):
            text = make_text(rng)
            if text in reserved or (is_held_out and len(text.split()) < _MIN_HELD_OUT_WORDS):
                continue
            if is_held_out:
                reserved.add(text)
            if (speaker := speakers[made % len(speakers)]).keeps_words_apart(text):
                yield speaker, (f"{split}-{made:05}", text, split)
                made += 1
