"""The texts and voices on which synthesis is scored: from a data set, or a Seed-TTS-eval list."""

import contextlib
import filecmp
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.files import read_audio
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.corpus.readers.seed_tts import Line, read_seed_list
from unistream_jax.data.shards import Split
from unistream_jax.data.utterance import Word, language_tag
from unistream_jax.errors import UserError
from unistream_jax.evaluation.fingerprints import audio_checksum
from unistream_jax.evaluation.journal import digest
from unistream_jax.evaluation.selection import choose_prompts, chosen, transcribed
from unistream_jax.serving.arguments import MAX_SECONDS
from unistream_jax.serving.tts import TtsRequest
from unistream_jax.text.casing import normal_case
from unistream_jax.text.languages import guess_language, script_language

Audio = Callable[[], Samples]
_FOREIGN_LETTERS_IN_ENGLISH = 0.01  # The most, as in "café".


@dataclass(frozen=True)
class Case:
    id: str
    text: str
    language: str = ""
    speaker: str = ""
    prompt: str = ""  # Names `voice`.
    voice: Audio | None = None
    rival: Audio | None = None  # Someone else's voice.
    recording: Audio | None = None  # Of the same text.
    words: Sequence[Word] = ()  # In the recording.

    def order(self) -> TtsRequest:
        voice = (self.voice(), SAMPLE_RATE) if self.voice else None
        return TtsRequest(self.text, voice, self.language or None)


def fingerprints_of(cases: Sequence[Case]) -> dict[str, str]:
    def sums(*sounds: Audio | None) -> list[int | None]:
        found = []
        for sound in sounds:
            with contextlib.suppress(UserError):  # Its case fails later, alone.
                found.append(audio_checksum(sound()) if sound else None)
        return found

    texts = digest([[case.id, case.text, case.language] for case in cases])
    voices = digest([sums(case.voice, case.rival) for case in cases])
    recordings = digest([sums(case.recording) for case in cases])
    return {"set of texts": texts, "voice prompt": voices, "recording": recordings}


def cases_of_split(
    split: Split, limit: int | None = None, seed: int = 0, language: str | None = None
) -> list[Case]:
    """Each text is spoken in the voice of another utterance, by its speaker if there is one.

    `language` is that of the utterances that have none.
    """

    def audio(index: int | None) -> Audio | None:
        return None if index is None else functools.partial(split.audio, index)

    indices, cases, default = transcribed(split, limit), [], language_tag(language or "")
    for index, (voice, rival) in zip(indices, choose_prompts(split, indices, seed), strict=True):
        label, prompt = split.labels[index], "" if voice is None else split.labels[voice].id
        text = " ".join(normal_case(label.text.split()))
        sounds = audio(voice), audio(rival), audio(index), label.words or ()
        cases.append(
            Case(label.id, text, label.language or default, label.speaker, prompt, *sounds)
        )
    return cases


def cases_of_list(path: Path, limit: int | None = None, language: str | None = None) -> list[Case]:
    """Without `language`, the list's text tells which it is."""

    def audio(file: Path | None) -> Audio | None:
        if file and not file.is_file():
            raise UserError(f"{path}: names {file}, which is not there")
        return functools.partial(read_audio, file, MAX_SECONDS) if file else None

    lines, cases = read_seed_list(path), []
    languages = (
        {x.id: language_tag(language) for x in lines} if language else _languages(path, lines)
    )
    for x in (lines[index] for index in chosen(range(len(lines)), limit)):
        voice, recording = audio(x.prompt), audio(x.recording)
        if x.prompt and x.recording and filecmp.cmp(x.prompt, x.recording, shallow=False):
            raise UserError(f"{path}: '{x.id}' has its own recording as its voice prompt")
        prompt = str(x.prompt or "")
        cases.append(Case(x.id, x.text, languages[x.id], "", prompt, voice, None, recording))
    return cases


def _languages(path: Path, lines: Sequence[Line]) -> dict[str, str]:
    """By id. A line is too short to tell, so those in Latin script go together, as do the rest."""
    found: dict[str, str] = {}
    for latin in (True, False):
        group = [line for line in lines if latin != bool(script_language(line.text))]
        text = " ".join(line.text for line in group)
        foreign_letters = sum(c.isalpha() and not c.isascii() for c in text)
        language = guess_language(text)
        if not language and foreign_letters > _FOREIGN_LETTERS_IN_ENGLISH * len(text):
            raise UserError(f"{path}: its text does not tell its language; name it with --language")
        found |= {line.id: language or "en" for line in group}
    return found
