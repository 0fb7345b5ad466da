"""The speech that `eval tts` judges: a file for each case, spoken here or by another system."""

import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import numpy as np

from unistream_jax.audio.files import AUDIO_SUFFIXES
from unistream_jax.errors import UserError
from unistream_jax.evaluation.fingerprints import checksum
from unistream_jax.evaluation.journal import journal_file, journalled, read_journal
from unistream_jax.evaluation.own_audio import is_own_audio, write_own_audio
from unistream_jax.evaluation.tts_cases import Case
from unistream_jax.folders import not_ours
from unistream_jax.locations import scratch_folder
from unistream_jax.serving.tts import TtsModel


def given_outputs(outputs: Path, cases: Sequence[Case]) -> list[Path | None]:
    """`<id>.wav`, where a slash in an id leads into a folder. An id may have its suffix already."""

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


def spoken_outputs(
    model: TtsModel, cases: Sequence[Case], seed: int, slots: int, folder: Path | None, inputs: str
) -> tuple[dict[str, dict[str, Any]], list[Path | None]]:
    """What went wrong with each case, if anything; and its file, unless it was refused."""
    audio = (folder or scratch_folder()) / "audio"
    files = [audio / _file_name(case.id) for case in cases]
    untagged = read_journal(journal_file(folder, "speak", None)) if folder else {}  # Version 1's.

    def speak(todo: list[int]) -> Iterator[dict[str, Any]]:
        for n in todo:
            if os.path.lexists(files[n]) and not (
                is_own_audio(files[n]) or cases[n].id in untagged
            ):
                raise not_ours(files[n])
        orders = (cases[n].order() for n in todo)
        for n, served in zip(todo, model.synthesize_all(orders, slots, seed), strict=True):
            if served.output and not served.error:
                write_own_audio(files[n], np.concatenate(served.output))
                yield {"checksum": checksum(files[n])} | (
                    {"cut_off": True} if served.cut_offs else {}
                )
            else:
                yield {"refused": str(served.error or "the text has no words").partition(";")[0]}

    def intact(n: int, note: dict[str, Any]) -> bool:
        if "refused" in note or not files[n].is_file():
            return "refused" in note
        return (
            note["checksum"] == checksum(files[n])
            if "checksum" in note
            else not is_own_audio(files[n])
        )

    names = [case.id for case in cases]
    found = journalled(folder, "speak", None, names, speak, inputs, intact)
    notes = [{key: x for key, x in note.items() if key != "checksum"} for note in found]
    made = [None if "refused" in note else file for note, file in zip(notes, files, strict=True)]
    return dict(zip(names, notes, strict=True)), made


def _file_name(name: str) -> str:
    if "/" in name or "\0" in name:
        name = quote(name, safe=" ()+,=@", errors="surrogatepass")
    if len(name.encode(errors="replace")) >= 200:
        name = f"{name[-40:]}-{zlib.crc32(ascii(name).encode())}"
    return f"{name}.wav"
