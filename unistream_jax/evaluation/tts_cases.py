"""The test cases of a TTS evaluation, and the audio file that is scored for each of them."""

import contextlib
import filecmp
import functools
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import numpy as np

from unistream_jax.audio.files import AUDIO_SUFFIXES, read_audio
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.corpus.readers.public_corpora import Line, read_seed_list
from unistream_jax.data.shards import Split
from unistream_jax.data.utterance import Word, language_tag
from unistream_jax.errors import UserError
from unistream_jax.evaluation.result_folder import (
    Journals,
    audio_checksum,
    checksum,
    is_own_audio,
    write_own_audio,
)
from unistream_jax.evaluation.selection import choose_prompts, chosen, transcribed
from unistream_jax.folders import not_ours
from unistream_jax.locations import scratch_folder
from unistream_jax.resume import Journal, digest
from unistream_jax.serving.arguments import MAX_SECONDS
from unistream_jax.serving.tts import TtsModel, TtsRequest
from unistream_jax.text.languages import guess_language, script_language
from unistream_jax.text.transcripts import normal_case

Audio = Callable[[], Samples]
_FOREIGN_LETTERS_IN_ENGLISH = 0.01  # The most, as in "café".


@dataclass(frozen=True)
class Case:
    """A text to synthesize. Its audio fields are functions, so that clips are read on demand.

    Attributes:
        prompt: The name of `voice`, by which cases are grouped for resampling.
        voice: The voice prompt.
        distractor: Another speaker's voice, from which the output should be further.
        recording: A real recording of the text.
        words: The word timestamps of that recording.
    """

    id: str
    text: str
    language: str = ""
    speaker: str = ""
    prompt: str = ""
    voice: Audio | None = None
    distractor: Audio | None = None
    recording: Audio | None = None
    words: Sequence[Word] = ()

    def request(self) -> TtsRequest:
        voice = (self.voice(), SAMPLE_RATE) if self.voice else None
        return TtsRequest(self.text, voice, self.language or None)


def fingerprints_of(cases: Sequence[Case]) -> dict[str, str]:
    """Returns digests of the cases' texts, voice prompts and recordings."""

    def sums(*sounds: Audio | None) -> list[int | None]:
        found = []
        for sound in sounds:
            with contextlib.suppress(UserError):  # Its case fails later, alone.
                found.append(audio_checksum(sound()) if sound else None)
        return found

    texts = digest([[case.id, case.text, case.language] for case in cases])
    voices = digest([sums(case.voice, case.distractor) for case in cases])
    recordings = digest([sums(case.recording) for case in cases])
    return {"set of texts": texts, "voice prompt": voices, "recording": recordings}


def cases_of_split(
    split: Split, limit: int | None = None, seed: int = 0, language: str | None = None
) -> list[Case]:
    """Returns a split's texts, each with another utterance as its prompt, by its speaker if any.

    `language` is that of the utterances that have none.
    """

    def audio(index: int | None) -> Audio | None:
        return None if index is None else functools.partial(split.audio, index)

    indices, cases, default = transcribed(split, limit), [], language_tag(language or "")
    for index, (voice, distractor) in zip(
        indices, choose_prompts(split, indices, seed), strict=True
    ):
        label, prompt = split.labels[index], "" if voice is None else split.labels[voice].id
        text = " ".join(normal_case(label.text.split()))
        sounds = audio(voice), audio(distractor), audio(index), label.words or ()
        cases.append(
            Case(label.id, text, label.language or default, label.speaker, prompt, *sounds)
        )
    return cases


def cases_of_list(path: Path, limit: int | None = None, language: str | None = None) -> list[Case]:
    """Reads a Seed-TTS-eval list. Without `language`, it is detected from the text."""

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
    """Maps ids to languages. A line is too short to tell, so lines are grouped by script."""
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


def given_outputs(outputs: Path, cases: Sequence[Case]) -> list[Path | None]:
    """Finds each `<id>.wav`. A slash in an id leads into a folder, and an id may have a suffix."""

    def find(name: str) -> Path | None:
        path, places = PurePosixPath(name.lstrip("/")), [_file_name(name)]
        if path.name and ".." not in path.parts:
            places.insert(0, f"{path}.wav")
            if path.suffix.lower() in AUDIO_SUFFIXES:
                places += [str(path), str(path.with_suffix(".wav"))]
        # Unlike `Path.is_file`, this answers False for a name that is too long.
        return next(filter(os.path.isfile, (outputs / place for place in places)), None)

    if not outputs.is_dir():
        raise UserError(f"{outputs}: no such folder")
    files = [find(case.id) for case in cases]
    if not any(files):
        raise UserError(f"{outputs}: holds none of the outputs, such as {cases[0].id}.wav")
    return files


def synthesized_outputs(
    model: TtsModel, cases: Sequence[Case], seed: int, slots: int, journals: Journals
) -> tuple[dict[str, dict[str, Any]], list[Path | None]]:
    """Returns what went wrong with each case, if anything, and its file, unless it was refused."""
    audio = (journals.folder or scratch_folder()) / "audio"
    files = [audio / _file_name(case.id) for case in cases]
    untagged = Journal(journals.folder, "speak")  # Version 1 did not tag its audio files.

    def synthesize(todo: list[int]) -> Iterator[dict[str, Any]]:
        for n in todo:
            if os.path.lexists(files[n]) and not (
                is_own_audio(files[n]) or untagged.is_finished(cases[n].id)
            ):
                raise not_ours(files[n])
        requests = (cases[n].request() for n in todo)
        for n, result in zip(todo, model.synthesize_all(requests, slots, seed), strict=True):
            if result.output and not result.error:
                write_own_audio(files[n], np.concatenate(result.output))
                note = {"checksum": checksum(files[n])}
                yield note | {"cut_off": True} if result.cut_offs else note
            else:
                yield {"refused": str(result.error or "the text has no words").partition(";")[0]}

    def intact(n: int, note: dict[str, Any]) -> bool:
        if "refused" in note or not files[n].is_file():
            return "refused" in note
        if "checksum" in note:
            return note["checksum"] == checksum(files[n])
        return not is_own_audio(files[n])

    names = [case.id for case in cases]
    found = journals("speak").complete(names, synthesize, intact)
    notes = [{key: x for key, x in note.items() if key != "checksum"} for note in found]
    outputs = [None if "refused" in note else file for note, file in zip(notes, files, strict=True)]
    return dict(zip(names, notes, strict=True)), outputs


def _file_name(name: str) -> str:
    if "/" in name or "\0" in name:
        name = quote(name, safe=" ()+,=@", errors="surrogatepass")
    if len(name.encode(errors="replace")) >= 200:
        name = f"{name[-40:]}-{zlib.crc32(ascii(name).encode())}"
    return f"{name}.wav"
