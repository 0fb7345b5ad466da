"""Synthesizes a corpus with Piper's voices, with exact word timestamps."""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from unistream_jax.audio.resample import resample
from unistream_jax.corpus.readers import sentences
from unistream_jax.data.utterance import Utterance, Word
from unistream_jax.errors import UserError, first_line, import_extra
from unistream_jax.folders import read_json
from unistream_jax.hub_client import hub_client
from unistream_jax.threads import job_count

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

    def __init__(self, name: str, threads: int = 0) -> None:
        download = hub_client().hf_hub_download
        onnx, runtime, piper, patch = (
            import_extra(module, "quickstart", "The Piper corpus")
            for module in ("onnx", "onnxruntime", "piper", "piper.patch_voice_with_alignment")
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
        self.name, self._voice = name, piper.PiperVoice(config=settings, session=session)

    def keeps_words_apart(self, text: str) -> bool:
        """Piper runs some pairs of words together, which hides their boundary."""
        (phonemes,) = self._voice.phonemize(text + ".")
        return phonemes.count(" ") == text.count(" ")

    def say(self, identifier: str, text: str, split: str | None = None) -> Utterance:
        (chunk,) = self._voice.synthesize(text + ".", include_alignments=True)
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


def synthesize_corpus(train: int, held_out: int, seed: int) -> Iterator[Utterance]:
    """Yields `train` utterances, and `held_out` in each of three splits with unseen texts."""
    import_extra("onnxruntime", "quickstart", "The Piper corpus").set_seed(seed)
    speakers = [PiperSpeaker(name, max(1, job_count(None) // len(VOICES))) for name in VOICES]
    # A thread for each voice, so that it draws its noise in one order.
    threads = {speaker: ThreadPoolExecutor(1) for speaker in speakers}
    try:
        lines = _script(speakers, train, held_out, seed)
        spoken = deque(threads[speaker].submit(speaker.say, *line) for speaker, line in lines)
        while spoken:
            yield spoken.popleft().result()
    finally:
        for thread in threads.values():
            thread.shutdown(cancel_futures=True)


def _script(
    speakers: list[PiperSpeaker], train: int, held_out: int, seed: int
) -> Iterator[tuple[PiperSpeaker, tuple[str, str, str]]]:
    """Yields each speaker with the (id, text, split) to synthesize."""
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
            if (speaker := speakers[made % len(speakers)]).keeps_words_apart(text):
                yield speaker, (f"{split}-{made:05}", text, split)
                made += 1
