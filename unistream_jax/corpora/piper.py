"""A corpus that Piper's voices read aloud, with exact word times."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from unistream_jax.audio.resample import resample
from unistream_jax.corpora import sentences
from unistream_jax.corpora.utterance import Utterance, Word
from unistream_jax.errors import UserError, first_line, import_extra

VOICES = ("ljspeech", "john")
_REPOSITORY = "rhasspy/piper-voices"
_HELD_OUT_TEXTS = {
    "validation": sentences.training_text,
    "test-words": sentences.random_words,
    "test-sentences": sentences.natural_sentence,
}
_MIN_HELD_OUT_WORDS = 4  # Shorter texts are too few to stay unseen.


class PiperSpeaker:
    """One Piper voice, downloaded on first use."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        import_extra("onnx", "quickstart", "The Piper corpus")
        piper = import_extra("piper", "quickstart", "The Piper corpus")
        stem = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
        try:
            model, config = (hf_hub_download(_REPOSITORY, stem + end) for end in ("", ".json"))
        except Exception as error:  # Offline, refused or out of disk: each has its own type.
            raise UserError(f"{_REPOSITORY}: cannot download {name}: {first_line(error)}") from None
        self.name = name
        self._voice = piper.PiperVoice.load(model, config, include_alignments=True)

    def say(self, identifier: str, text: str, split: str | None = None) -> Utterance | None:
        """Returns nothing where Piper runs two words together, which hides their boundary."""
        (chunk,) = self._voice.synthesize(text + ".", include_alignments=True)
        spans = _word_spans(chunk.phoneme_alignments, chunk.sample_rate)
        if len(spans) != len(text.split()):
            return None
        words = tuple(Word(word, *span) for word, span in zip(text.split(), spans, strict=True))
        samples = resample(0.7 * chunk.audio_float_array, chunk.sample_rate)
        return Utterance(identifier, samples, self.name, text, words, split)


def _word_spans(phonemes: list[Any], rate: int) -> list[tuple[float, float]]:
    """Piper gives the space between two words a duration; each word gets half of it."""
    edges = [0.0, *itertools.accumulate(int(p.num_samples) / rate for p in phonemes)]
    spoken = [i for i, p in enumerate(phonemes) if p.phoneme not in "^$."]
    spaces = [(edges[i] + edges[i + 1]) / 2 for i in spoken if phonemes[i].phoneme == " "]
    return list(itertools.pairwise([edges[spoken[0]], *spaces, edges[spoken[-1] + 1]]))


def synthesize_corpus(train: int, held_out: int, seed: int) -> Iterator[Utterance]:
    """`train` utterances, and `held_out` in each of three splits whose texts training lacks."""
    import_extra("onnxruntime", "quickstart", "The Piper corpus").set_seed(seed)
    speakers = [PiperSpeaker(name) for name in VOICES]
    reserved: set[str] = set()
    for split, make_text in [*_HELD_OUT_TEXTS.items(), ("train", sentences.training_text)]:
        rng = random.Random(f"{seed} {split}")
        is_held_out, made = split != "train", 0
        while made < (held_out if is_held_out else train):
            text = make_text(rng)
            if text in reserved or (is_held_out and len(text.split()) < _MIN_HELD_OUT_WORDS):
                continue
            if is_held_out:
                reserved.add(text)
            if utterance := speakers[made % len(speakers)].say(f"{split}-{made:05}", text, split):
                made += 1
                yield utterance
