"""The texts and voices on which synthesis is scored: from a data set, or a Seed-TTS-eval list."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unistream_jax.audio.files import read_audio
from unistream_jax.audio.timebase import Samples
from unistream_jax.corpora.seed_tts import read_seed_list
from unistream_jax.corpora.utterance import Word
from unistream_jax.data.shards import Split
from unistream_jax.errors import UserError
from unistream_jax.evaluation.selection import choose_prompts, chosen, transcribed
from unistream_jax.streaming.voice import MAX_SECONDS
from unistream_jax.text.words import UNSPACED

Audio = Callable[[], Samples]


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


def cases_of_split(split: Split, limit: int | None = None, seed: int = 0) -> list[Case]:
    """Each text is spoken in the voice of another utterance by its speaker."""

    def audio(index: int | None) -> Audio | None:
        return None if index is None else functools.partial(split.audio, index)

    indices, cases = transcribed(split, limit), []
    for index, (own, rival) in zip(indices, choose_prompts(split, indices, seed), strict=True):
        label, prompt = split.labels[index], split.labels[own].id
        sounds = audio(own), audio(rival), audio(index), label.words or ()
        cases.append(Case(label.id, label.text, label.language, label.speaker, prompt, *sounds))
    return cases


def cases_of_list(path: Path, limit: int | None = None, language: str | None = None) -> list[Case]:
    """The benchmark's lists are English or Chinese; without `language`, the script tells which."""

    def audio(file: Path | None) -> Audio | None:
        if file and not file.is_file():
            raise UserError(f"{path}: names {file}, which is not there")
        return functools.partial(read_audio, file, MAX_SECONDS) if file else None

    lines = read_seed_list(path)
    chinese = 2 * sum(bool(UNSPACED.search(line.text)) for line in lines) > len(lines)
    language = (language or ("zh" if chinese else "en")).lower()
    return [
        Case(
            x.id,
            x.text,
            language,
            "",
            str(x.prompt or ""),
            audio(x.prompt),
            None,
            audio(x.recording),
        )
        for x in (lines[index] for index in chosen(range(len(lines)), limit))
    ]
